import pytest

from tests.support.differential import assert_same, ints, normal
from tests.support.engine import run_traced
from tests.support.models import parse_model, run_onnxruntime

FEED = {"q": normal(2, 3, 32), "k": normal(2, 2, 5, 8), "v": normal(2, 2, 5, 8, seed=1)}
OPERATORS = {
    "Attention": """
        heads = Reshape(q, in_heads)  turned = Transpose<perm = [0, 2, 1, 3]>(heads)
        z = Attention(turned, k3, v3)  y = Transpose<perm = [0, 2, 1, 3]>(z)""",
    "MultiHeadAttention": """
        k4 = Transpose<perm = [0, 2, 1, 3]>(k3)  k5 = Reshape(k4, flat)
        v4 = Transpose<perm = [0, 2, 1, 3]>(v3)  v5 = Reshape(v4, flat)
        y = com.microsoft.MultiHeadAttention<num_heads = 4>(q, k5, v5)""",
}


def run(operator, feed=FEED, expanded=(2, 2, 2, 5, 8), merged=(2, 4, 5, 8), axis=2):
    repeats = "".join(
        f"{x}1 = Unsqueeze({x}, axis) {x}2 = Expand({x}1, expanded) {x}3 = Reshape({x}2, merged) "
        for x in "kv"
    )
    model = parse_model(
        f"""g (float[N,S,32] q, float[N,G,T,8] k, float[N,G,T,8] v) => (y) {{
            {repeats} {OPERATORS[operator]}
        }}""",
        opset=23, axis=ints([axis]), expanded=ints(expanded), merged=ints(merged),
        in_heads=ints([0, 0, 4, 8]), flat=ints([0, -1, 32]),
    )  # fmt: skip
    model.opset_import.add(domain="com.microsoft", version=1)
    outputs, kinds = run_traced(model, feed)
    assert_same(outputs, run_onnxruntime(model, feed))
    return kinds


@pytest.mark.parametrize("operator", OPERATORS)
def test_keys_are_read_where_they_lie(operator):
    assert set(run(operator)) == {"attention"}


@pytest.mark.parametrize("operator", OPERATORS)
@pytest.mark.parametrize(
    "options",
    [
        {"axis": 1},
        {"expanded": (2, 2, 4, 5, 8), "merged": (2, 4, 10, 8)},
        {"feed": FEED | {name: FEED[name][:1] for name in "kv"}},
    ],
)
def test_near_misses_keep_their_meaning(operator, options):
    assert set(run(operator, **options)) > {"attention"}


def test_heads_that_the_operator_splits_otherwise():
    assert "numpy" in run("MultiHeadAttention", expanded=(2, 2, 4, 5, 8), merged=(2, 8, 5, 8))
