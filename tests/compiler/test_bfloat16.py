"""Products in bfloat16. A CPU without the instruction runs its twin, on the same layout."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import calrt_async as calrt
from calrt_async.compiler.passes import bfloat16
from calrt_async.core.dtypes import BFLOAT16
from tests.support.closeness import KERNEL, Tolerance, assert_close
from tests.support.engine import SIZES, compile_model, random, run_native, run_traced
from tests.support.models import parse_model, run_onnxruntime

PRODUCT = "g (float[M,K] x) => (float[M,N] y) { y = MatMul(x, w) }"


@pytest.fixture(autouse=True, scope="module")
def _as_if_faster():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bfloat16, "is_faster", lambda: True)
        patch.setattr(bfloat16, "_SHALLOWEST", 32)
        yield


def rounded(x):
    return x.astype(BFLOAT16).astype(np.float32)


@settings(max_examples=15)
@given(SIZES, st.sampled_from([32, 34, 130, 2100]), SIZES)
def test_both_sides_are_rounded_and_the_sums_are_not(m, k, n):
    x, w = random(m, k), random(k, n, seed=1)
    y = run_native(parse_model(PRODUCT, w=w), {"x": x}, precision="bfloat16")
    assert_close(y, (rounded(x).astype(float) @ rounded(w)).astype(np.float32), KERNEL)


@settings(max_examples=10)
@given(
    st.sampled_from(["", "<pads = [1,2,0,1], strides = [2,1]>", "<dilations = [1,2]>"]),
    st.sampled_from([4, 6, 34]),
    SIZES,
)
def test_convolution(settings, channels, filters):
    text = f"g (float[2,C,7,9] x) => (float[2,F,U,V] y) {{ y = Conv {settings} (x, w) }}"
    x, w = random(2, channels, 7, 9), random(filters, channels, 3, 3)
    (expected,) = run_onnxruntime(parse_model(text, w=rounded(w)), {"x": rounded(x)})
    assert_close(run_native(parse_model(text, w=w), {"x": x}, precision="bfloat16"), expected)


def test_an_odd_depth_stays_in_float32_and_a_nan_in_its_row():
    x, w = random(3, 33), random(33, 5)
    x[1, 0] = np.nan
    assert_close(run_native(parse_model(PRODUCT, w=w), {"x": x}, precision="bfloat16"), x @ w)


def test_a_residual_block_needs_no_pass_for_the_rounding():
    text = """g (float[1,3,9,9] x) => (float[1,32,9,9] y) {
        a = Conv(x, stem)  b = Relu(a)  c = Conv(b, w)  d = Relu(c)
        e = Conv <group = 32, pads = [1,1,1,1]> (d, taps)  f = Conv(e, w)  y = Add(f, b) }"""
    shapes = {"stem": (32, 3, 1, 1), "w": (32, 32, 1, 1), "taps": (32, 1, 3, 3)}
    model = parse_model(text, **{name: random(*shape) / 4 for name, shape in shapes.items()})
    feed = {"x": random(1, 3, 9, 9)}
    got, kinds = run_traced(model, feed, precision="bfloat16")
    assert_close(got, run_onnxruntime(model, feed), Tolerance(of_largest=0.02))
    assert "elementwise" not in kinds


def test_weights_take_half_the_memory():
    model = parse_model(PRODUCT, w=random(64, 64))
    assert compile_model(model, precision="bfloat16").weights.size == 2 * 64 * 64


@pytest.mark.parametrize("device", ["xg", "pcie_sim"])
def test_a_load_may_use_it_only_if_allowed_and_faster(device, monkeypatch):
    x, w = random(4, 64), random(64, 8)
    with calrt.Runtime(threads=1) as runtime:

        def infer(**options):
            model = runtime.load_sync(parse_model(PRODUCT, w=w), device=device, **options)
            return model.infer_sync(x)["y"]

        assert_close(infer(), x @ w)
        assert_close(infer(precision="BFloat16"), rounded(x) @ rounded(w))
        monkeypatch.setattr(bfloat16, "is_faster", lambda: False)
        assert_close(infer(precision="bfloat16"), x @ w)
        with pytest.raises(calrt.InputError, match="float32 or bfloat16, not 'int4'"):
            infer(precision="int4")
