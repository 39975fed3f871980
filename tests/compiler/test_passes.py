"""Each optimisation takes effect, keeps ONNX Runtime's answer, and can be turned off."""

import numpy as np
import pytest

from calrt_async.compiler.passes import OPTIMISATIONS
from calrt_async.errors import InputError
from tests.support.closeness import KERNEL, Tolerance, assert_close
from tests.support.engine import compile_model, random, run_traced
from tests.support.models import parse_model, run_onnxruntime

F = np.float32
RESIDUAL_BLOCK = parse_model(
    """g (float[1,12,8,10] x) => (float[1,16,8,10] y) {
        a = Conv(x, w1, b)  n = BatchNormalization(a, gain, bias, mean, variance)  r = Relu(n)
        c = Conv <pads = [1,1,1,1]> (r, w3)  s = Add(c, r)  y = HardSwish(s) }""",
    w1=random(16, 12, 1, 1),
    w3=random(16, 16, 3, 3),
    b=random(16),
    gain=random(16, seed=1),
    bias=random(16, seed=2),
    mean=random(16, seed=3),
    variance=random(16, seed=4) ** 2 + 1,
)
LAYER_NORM = parse_model(
    """g (float[3,20] x) => (float[3,20] y) {
        m = ReduceMean <axes = [-1]> (x)  d = Sub(x, m)  p = Pow(d, two)
        v = ReduceMean <axes = [1]> (p)  e = Add(epsilon, v)  r = Sqrt(e)  n = Div(d, r)
        s = Mul(gain, n)  y = Add(s, bias) }""",
    opset=13,
    two=F(2),
    epsilon=F(1e-3),
    gain=random(20),
    bias=random(20, seed=1),
)
RMS_NORM = parse_model(
    """g (float[3,20] x) => (float[3,20] y) {
        p = Mul(x, x)  v = ReduceMean(p, last)  e = Add(v, epsilon)  r = Sqrt(e)
        i = Reciprocal(r)  n = Mul(x, i)  y = Mul(gain, n) }""",
    last=np.array([-1]),
    epsilon=F(1e-3),
    gain=random(20),
)
LOOP = parse_model(
    """g (float[5,20] x) => (float[5,20] y) {
        y, z = Loop (three, "", x, w) <body = b (int64 i, bool c, float[5,20] v, float[20,20] u)
            => (c, p, u) { p = MatMul(v, u) }> }""",
    three=3,
    w=random(20, 20),
)
GELU = parse_model(
    """g (float[5,20] x) => (float[5,24] y) {
        h = Gemm <transB = 1> (x, w, b)  d = Div(h, root)  e = Erf(d)  p = Add(e, one)
        m = Mul(h, p)  y = Mul(m, half) }""",
    w=random(24, 20),
    b=random(24),
    root=F(2**0.5),
    one=F(1),
    half=F(0.5),
)
QDQ = parse_model(
    """g (float[4,32] x) => (float[4,8] y) {
        q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)
        wf = DequantizeLinear(w, ws)  y = MatMul(d, wf) }""",
    s=F(0.03),
    z=np.uint8(120),
    w=random(32, 8, dtype=np.int8),
    ws=random(8) ** 2,
)
DYNAMIC = parse_model(
    """g (float[4,32] x) => (float[4,8] y) {
        q, s, z = DynamicQuantizeLinear(x)  p = MatMulInteger(q, w, z)
        f = Cast <to = 1> (p)  y = Mul(f, s) }""",
    w=random(32, 8, dtype=np.int8) // 2,
)
HALVES = parse_model(
    "g (float16[4,32] x) => (float16[4,8] y) { p = MatMul(x, w)  y = Relu(p) }",
    w=random(32, 8, dtype=np.float16),
)
TWINS = parse_model(
    """g (float[4,8] x) => (float[4,4] y) {
        a = Softmax(x)  b = Softmax(x)  dead = Sin(x)  i = Identity(b)
        t = Transpose(i)  y = MatMul(a, t) }"""
)
FOLDED = parse_model(
    "g (float[4,8] x) => (float[4,6] y) { s = Sin(w)  y = MatMul(x, s) }", w=random(8, 6)
)

# The optimisation, a model, and the kinds of step that carry its work with it and without it.
CASES = {
    "residual block": ("fuse", RESIDUAL_BLOCK, "conv winograd", None),
    "winograd": ("winograd", RESIDUAL_BLOCK, "conv winograd", "conv conv"),
    "gelu": ("fuse", GELU, "matmul", "matmul" + " elementwise" * 6),
    "packing": ("pack", GELU, "matmul", "pack matmul"),
    "layer norm": ("patterns", LAYER_NORM, "normalize", None),
    "rms norm": ("patterns", RMS_NORM, "normalize", None),
    "qdq": ("integers", QDQ, "elementwise matmul", "numpy numpy matmul"),
    "dynamic": ("fuse", DYNAMIC, "reduce elementwise matmul", None),
    "halves": ("halves", HALVES, None, "numpy numpy"),
    "twins": ("merge", TWINS, "softmax pack matmul", "softmax softmax pack matmul"),
    "hoisting": ("hoist", LOOP, "jump matmul jump", "jump pack matmul jump"),
    "folding": ("fold", FOLDED, "matmul", "elementwise pack matmul"),
}


def feed_for(model):
    (info,) = compile_model(model).inputs
    return {"x": random(*info.shape, dtype=info.dtype)}


@pytest.mark.parametrize("case", CASES)
def test_optimisation(case):
    name, model, *expected = CASES[case]
    feed = feed_for(model)
    (want,), seen = run_onnxruntime(model, feed), []
    for disable, steps in zip(((), (name,)), expected, strict=True):
        (got,), kinds = run_traced(model, feed, disable=disable)
        assert_close(got, want, Tolerance(of_largest=2e-3) if want.dtype == np.float16 else KERNEL)
        seen.append(" ".join(kind for kind in kinds if kind != "copy"))
        assert steps in (None, seen[-1])
    assert seen[0] != seen[1]


def test_every_optimisation_has_a_case():
    assert {name for name, *_ in CASES.values()} == set(OPTIMISATIONS)


def test_an_unknown_optimisation_is_refused():
    with pytest.raises(InputError, match=r"fusion.*fold, merge"):
        compile_model(GELU, disable=["fusion"])


def test_layout_changes_only_at_the_ends_of_a_chain_of_convolutions():
    _, kinds = run_traced(RESIDUAL_BLOCK, feed_for(RESIDUAL_BLOCK))
    assert kinds == ["copy", "conv", "winograd", "copy"]


@pytest.mark.parametrize(
    ("pads", "value", "mode", "joined"),
    [
        ([0, 0, 0, 1, 0, 0, 2, 1], 0, "constant", True),
        ([0, 0, 0, 1, 0, 0, 2, 1], 1, "constant", False),
        ([0, 0, 0, 1, 0, 0, 2, 1], 0, "edge", False),
        ([0, 0, -1, 1, 0, 0, 2, 1], 0, "constant", False),
        ([1, 0, 0, 1, 0, 0, 2, 1], 0, "constant", False),
    ],
)
def test_only_a_border_of_zeros_joins_its_convolution(pads, value, mode, joined):
    model = parse_model(
        f"""g (float[1,4,6,7] x) => (float[N,4,H,W] y) {{
            p = Pad <mode = "{mode}"> (x, pads, value)
            y = Conv <group = 4, pads = [1,0,0,1], strides = [2,1]> (p, w) }}""",
        pads=np.array(pads),
        value=F(value),
        w=random(4, 1, 3, 2),
    )
    feed = feed_for(model)
    (y,), kinds = run_traced(model, feed)
    assert_close(y, run_onnxruntime(model, feed)[0])
    assert (kinds != run_traced(model, feed, disable=["patterns"])[1]) == joined


def test_views_take_no_steps():
    model = parse_model(
        """g (float[2,12] x) => (float[3,2,2] y) {
            r = Reshape(x, shape)  t = Transpose <perm = [1,0,2]> (r)
            s = Slice(t, one, three, two)  y = Neg(s) }""",
        shape=np.array([2, 3, 4]),
        **{name: np.array([n]) for name, n in (("one", 1), ("two", 2), ("three", 3))},
    )
    x = random(2, 12)
    (y,), kinds = run_traced(model, {"x": x})
    np.testing.assert_array_equal(y, -x.reshape(2, 3, 4).swapaxes(0, 1)[..., 1:3])
    assert kinds == ["elementwise", "copy"]


def attention_model(axis):
    return parse_model(
        f"""g (float[2,5,4] q, float[2,4,6] k, float[2,6,3] v, float[5,6] mask)
            => (float[2,5,3] y) {{
            a = Mul(q, half)  s = MatMul(a, k)  m = Add(mask, s)  p = Softmax <axis = {axis}> (m)
            n = IsNaN(p)  w = Where(n, zero, p)  y = MatMul(w, v) }}""",
        half=F(0.5),
        zero=F(0),
    )


@pytest.mark.parametrize(("axis", "fused"), [(-1, True), (1, False)])
def test_attention_with_a_row_masked_throughout(axis, fused):
    mask = np.triu(np.full((5, 6), -np.inf, F))
    feed = {"q": random(2, 5, 4), "k": random(2, 4, 6), "v": random(2, 6, 3), "mask": mask}
    (y,), kinds = run_traced(attention_model(axis), feed)
    assert ("attention" in kinds) == fused
    assert_close(y, run_onnxruntime(attention_model(axis), feed)[0])


def test_scales_that_would_overflow_together_stay_apart():
    model = parse_model(
        "g (float[1,1] x) => (float[1,1] y) { p = MatMul(x, w)  a = Mul(p, s)  y = Mul(a, s) }",
        w=np.ones((1, 1), F),
        s=F(1e25),
    )
    (y,), _ = run_traced(model, {"x": np.full((1, 1), 1e-30, F)})
    np.testing.assert_allclose(y, 1e20, rtol=1e-6)
