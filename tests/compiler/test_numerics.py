"""The rule in docs/numerics.md, case by case."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from calrt_async.errors import InputError
from tests.support.engine import random, run_native, run_traced
from tests.support.models import node_model, parse_model, run_compiled, run_onnxruntime

F, H = np.float32, np.float16
COUNTS = np.arange(-300, 300, dtype=F)[:, None]


def after_product(text, x, **constants):
    """Runs `text` on `p`, which is `x` but comes out of a matrix product."""
    model = parse_model(
        f"g (float[N,1] x) => (float[N,1] y) {{ p = MatMul(x, w)  {text} }}",
        w=np.ones((1, 1), F),
        **{name: F(value) for name, value in constants.items()},
    )
    return run_native(model, {"x": x})


@pytest.mark.parametrize(
    ("text", "oracle"),
    [
        ("s = Add(p, a)  y = Sub(s, a)", lambda p, a, b: p + a - a),
        ("s = Sub(p, a)  y = Mul(s, b)", lambda p, a, b: (p - a) * b),
        ("s = Mul(p, b)  y = Add(s, a)", lambda p, a, b: p * b + a),
        ("s = Mul(p, b)  y = Mul(s, a)", lambda p, a, b: p * b * a),
        ("s = Mul(p, p)  t = Mul(p, b)  y = Sub(s, t)", lambda p, a, b: p * p - p * b),
    ],
)
def test_fused_nodes_round_one_by_one(text, oracle):
    x, a, b = random(200, 1) * 1000, F(12582912), F(0.1)
    assert_array_equal(after_product(text, x, a=a, b=b), oracle(x, a, b))


@pytest.mark.parametrize("divisor", [3, 6, -41, 8, 255, 0.1, 2**0.5, 0, 1e-39, np.inf])
def test_division_by_a_constant_gives_the_quotient(divisor):
    ends = F([[np.inf], [-np.inf], [np.nan], [3e38]])
    with np.errstate(all="ignore"):
        x = np.concatenate([COUNTS * F(divisor), random(5000, 1), ends])
        assert_array_equal(after_product("y = Div(p, c)", x, c=divisor), x / F(divisor))


def test_batch_normalization_takes_a_large_mean_off_first():
    x, one = F([[1e6], [1e6 + 1]]), F([1])
    constants = {"gain": one / 10, "bias": one * 0, "mean": one * 1e6, "variance": one}
    model = node_model("BatchNormalization", {"x": x}, constants=constants, epsilon=0.0)
    assert_array_equal(run_native(model, {"x": x}), F([[0], [0.1]]))


@pytest.mark.parametrize(
    "node", ["Gemm(x, w, tall)", "BatchNormalization(x, four, four, four, four)"]
)
def test_an_open_axis_that_turns_out_to_be_one_is_not_widened(node):
    constants = {"w": random(1, 3), "tall": random(4, 3), "four": np.ones(4, F)}
    model = parse_model(f"g (float[N,C] x) => (float[A,B] y) {{ y = {node} }}", **constants)
    with pytest.raises(InputError, match="shape"):
        run_compiled(model, {"x": random(1, 1)})


BRANCH = "b () => (float[1,16,8,8] z) { z = Identity(c) }"


@pytest.mark.parametrize(
    ("text", "is_watched"),
    [
        ("y = Sigmoid(c)", False),
        ("s = Mul(c, c)  e = Add(s, one)  r = Sqrt(e)  y = Div(c, r)", False),
        ("s = Shape(c)  f = Cast <to = 1> (s)  n = ReduceMax(f)  y = Div(c, n)", False),
        ("h = Cast <to = 10> (c)  y = Cast <to = 1> (h)", True),
        ("h = Cast <to = 11> (c)  y = Cast <to = 1> (h)", False),
        ("f = Max(c, one)  y = Div(c, f)", False),
        ("f = Max(c, faint)  y = Div(c, f)", True),
        ("t = Transpose <perm = [0,1,3,2]> (c)  r = Relu(t)  y = Sign(r)", True),
        ("d = Conv <pads = [1,1,1,1]> (c, w)  y = Floor(d)", True),
        ("i = ArgMax <axis = 1> (c)  f = Cast <to = 1> (i)  y = Add(x, f)", True),
        ("b = Cast <to = 9> (c)  y = Where(b, x, one)", True),
        ("y = Sqrt(c)", True),
        ("y = Div(one, c)", True),
        ("y = Div(c, x)", True),
        ("q = QuantizeLinear(c, one)  y = DequantizeLinear(q, one)", True),
        (f"i = If <then_branch = {BRANCH}, else_branch = {BRANCH}> (flag)  y = Neg(i)", False),
        (f"i = If <then_branch = {BRANCH}, else_branch = {BRANCH}> (flag)  y = Ceil(i)", True),
    ],
)
def test_winograd_is_used_only_where_nothing_watches(text, is_watched):
    model = parse_model(
        f"""g (float[1,16,8,8] x, bool flag) => (float[1,16,8,8] y) {{
            c = Conv <pads = [1,1,1,1]> (x, w)  {text} }}""",
        w=np.ones((16, 16, 3, 3), F),
        one=F(1),
        faint=F(1e-8),
    )
    feed = {"x": (random(1, 16, 8, 8) > 2.6).astype(F), "flag": np.array(True)}
    (y,), kinds = run_traced(model, feed)
    assert ("winograd" not in kinds) == is_watched
    np.testing.assert_allclose(y, run_onnxruntime(model, feed)[0], atol=0 if is_watched else 1e-3)


def test_a_dequantized_sum_does_not_wrap_around():
    model = parse_model(
        """g (uint8[1,40000] x) => (float[1,1] y) {
            a = DequantizeLinear(x, s)  b = DequantizeLinear(w, s)  y = MatMul(a, b) }""",
        w=np.full((40000, 1), 255, np.uint8),
        s=F(1),
    )
    (y,) = run_compiled(model, {"x": np.full((1, 40000), 255, np.uint8)})
    np.testing.assert_allclose(y, 40000 * 255**2, rtol=1e-3)


def test_requantizing_keeps_the_patterns():
    text = """g (float[3,20] x, uint8[3,20] codes) => (uint8[3,20] y) {{
        a = {}  p = Mul(a, a)  v = ReduceMean(p, last)  e = Add(v, step)  r = Sqrt(e)
        n = Div(a, r)  y = QuantizeLinear(n, step) }}"""
    feed = {"x": random(3, 20), "codes": random(3, 20, dtype=np.uint8)}
    for source, is_matched in (("DequantizeLinear(codes, step)", True), ("Neg(x)", False)):
        model = parse_model(text.format(source), last=np.array([-1]), step=F(0.1))
        assert ("normalize" in run_traced(model, feed)[1]) == is_matched


HALF_BRANCH = "b () => (float16[8,32] z) { z = Abs(p) }"


@pytest.mark.parametrize(
    "other",
    [
        "y = Identity(p)",
        "t = Transpose(p)  y = Transpose(t)",
        "y = Max(p, p)",
        "y = Mul(p, one)",
        "f = Cast <to = 1> (p)  y = Cast <to = 10> (f)",
        f"y = If <then_branch = {HALF_BRANCH}, else_branch = {HALF_BRANCH}> (flag)",
    ],
)
def test_all_readers_of_a_half_see_one_value(other):
    model = parse_model(
        f"""g (float16[8,16] x, bool flag) => (float16[8,32] gap, float16[8,32] y) {{
            p = MatMul(x, w)  {other}  gap = Sub(p, y) }}""",
        w=abs(random(16, 32, dtype=H)),
        one=H(1),
    )
    gap, y = run_compiled(model, {"x": abs(random(8, 16, dtype=H)), "flag": np.array(True)})
    assert y.all()
    assert not gap.any()


@pytest.mark.parametrize("dtype", [H, ml_dtypes.bfloat16])
def test_watched_halves_round_at_each_node(dtype):
    name, x, c = np.dtype(dtype).name, (random(500) * 50).astype(dtype), np.array(0.3, dtype)
    text = f"g ({name}[N] x) => ({name}[N] y) {{ a = Mul(x, c)  b = Div(a, c)  y = Floor(b) }}"
    (y,) = run_compiled(parse_model(text, c=c), {"x": x})
    assert_array_equal(y, np.floor(x * c / c), strict=True)


def test_a_statistic_that_others_read_is_not_worked_out_twice():
    model = parse_model(
        """g (float[3,20] x) => (float[3,20] y, float[3,1] r) {
            p = Mul(x, x)  v = ReduceMean(p, last)  e = Add(v, c)  r = Sqrt(e)  y = Div(x, r) }""",
        last=np.array([-1]),
        c=F(0.1),
    )
    y, root = run_compiled(model, {"x": random(3, 20)})
    assert_array_equal(y, random(3, 20) / root)


def test_attention_keeps_a_scale_that_holds_its_scores_in_range():
    model = parse_model(
        """g (float[2,2] x) => (float[2,2] y) {
            q = Mul(x, tiny)  s = MatMul(q, x)  p = Softmax(s)  y = MatMul(p, x) }""",
        tiny=F(1e-25),
    )
    x = np.eye(2, dtype=F) * F(1e25)
    assert_array_equal(run_native(model, {"x": x}), x)


@pytest.mark.parametrize("shape", [(5, 4), (2, 4, 3, 5)])
def test_batch_normalization_of_an_open_number_of_channels_still_has_a_kernel(shape):
    constants = {name: abs(random(4, seed=seed)) for seed, name in enumerate("sbmv")}
    axes = ",".join("NCHW"[: len(shape)])
    text = f"g (float[{axes}] x) => (float[{axes}] y) {{ y = BatchNormalization(x, s, b, m, v) }}"
    model, feed = parse_model(text, **constants), {"x": random(*shape)}
    (expected,) = run_onnxruntime(model, feed)
    np.testing.assert_allclose(run_native(model, feed), expected, rtol=1e-5, atol=1e-5)
