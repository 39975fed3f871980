import numpy as np
import pytest

from tests.support.differential import ints, normal
from tests.support.engine import run_traced
from tests.support.models import parse_model, run_reference

TRACED = """size = Shape(x)  depth = Gather(size, last)  middle = Div(depth, two)
    whole = Cast<to = 7>(middle)  half = Unsqueeze(whole, zero)"""


def run(x, cos, *, half=4, end=2**63 - 1, axis=-1, total="straight, crossed", outputs=""):
    """The steps that ran, once their result is found to be the reference's, bit for bit."""
    feed = {"x": normal(*x), "cos": normal(*cos, seed=1), "sin": normal(*cos, seed=2)}
    inputs = ", ".join(f"float[{','.join('?' * y.ndim)}] {name}" for name, y in feed.items())
    is_traced = isinstance(half, str)
    numbers = {"last": ints(-1), "two": ints(2)} if is_traced else {"half": ints([half])}
    model = parse_model(
        f"""g ({inputs}) => (y{outputs}) {{
            {half if is_traced else ""}
            lower = Slice(x, zero, half, axis)
            upper = Slice(x, half, end, axis)
            negated = Neg(upper)
            swapped = Concat<axis = {axis}>(negated, lower)
            straight = Mul(cos, x)
            crossed = Mul(swapped, sin)
            y = Add({total})
        }}""",
        zero=ints([0]), end=ints([end]), axis=ints([axis]), **numbers,
    )  # fmt: skip
    results, kinds = run_traced(model, feed)
    np.testing.assert_array_equal(results[0], run_reference(model, feed)[0], strict=True)
    return kinds


@pytest.mark.parametrize(
    ("x", "cos", "options"),
    [
        ((2, 3, 5, 8), (2, 1, 5, 8), {"axis": 3}),
        ((2, 5, 3, 70), (5, 1, 70), {"half": 35, "total": "crossed, straight"}),
        ((8,), (2, 3, 8), {}),
        ((3, 8), (3, 1), {}),
        ((2, 3, 5, 8), (5, 8), {"half": TRACED}),
    ],
)
def test_is_one_kernel(x, cos, options):
    assert set(run(x, cos, **options)) - {"copy"} == {"rotary"}


@pytest.mark.parametrize(
    ("x", "cos", "options"),
    [
        ((3, 7), (7,), {}),
        ((3, 1), (5,), {}),
        ((3, 7), (7,), {"half": TRACED}),
        ((3, 8), (8,), {"half": TRACED.replace("Div", "Sub")}),
        ((3, 8), (1,), {"half": TRACED.replace("(x)", "(cos)")}),
        ((2, 2, 2, 2, 8), (8,), {}),
        ((8, 3), (3,), {"axis": 0}),
        ((3, 8), (8,), {"half": -4}),
        ((3, 8), (8,), {"end": 8}),
        ((3, 8), (8,), {"outputs": ", swapped"}),
    ],
)
def test_near_misses_keep_their_meaning(x, cos, options):
    assert "rotary" not in run(x, cos, **options)
