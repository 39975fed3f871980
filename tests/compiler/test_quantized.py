import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.engine import SIZES, random, run_native, run_traced
from tests.support.models import node_model, parse_model, run_reference

BYTES = st.sampled_from([np.uint8, np.int8])


@settings(max_examples=10)
@given(SIZES, SIZES, SIZES, BYTES)
def test_codes_on_both_sides_are_multiplied_by_a_kernel(m, k, n, dtype):
    feed = {"a": random(2, m, k, dtype=np.uint8), "b": random(3, 1, k, n, dtype=dtype, seed=1)}
    a_zero, b_zero = np.uint8(119), dtype(5)
    text = f"""g (uint8[2,M,K] a, {np.dtype(dtype)}[3,1,K,N] b) => (float[3,2,M,N] y) {{
        sums = MatMulInteger(a, b, a_zero, b_zero)
        y = Cast<to = 1>(sums) }}"""
    expected = (feed["a"].astype(int) - a_zero) @ (feed["b"].astype(int) - b_zero)
    y = run_native(parse_model(text, a_zero=a_zero, b_zero=b_zero), feed)
    np.testing.assert_array_equal(y, expected)


@pytest.mark.parametrize(("a", "b"), [((2, 5, 9), (2, 9, 7)), ((9,), (9,))])
@pytest.mark.parametrize("shape", [(), (1,)])
def test_requantized_product_of_two_inputs(a, b, shape):
    feed = {"a": random(*a, dtype=np.uint8), "b": random(*b, dtype=np.uint8, seed=1)}
    constants = {"step": np.full(shape, 2**-9, np.float32), "zero": np.full(shape, 128, np.uint8)}
    inputs = ["a", *constants, "b", *constants, *constants]
    (y,), kinds = run_traced(
        node_model("QLinearMatMul", feed, constants=constants, inputs=inputs), feed
    )
    sums = (feed["a"].astype(int) - 128) @ (feed["b"].astype(int) - 128)
    np.testing.assert_array_equal(y, np.clip(np.rint(sums / 512) + 128, 0, 255), strict=False)
    assert y.shape == sums.shape
    assert "numpy" not in kinds or (len(a), shape) == (1, (1,))


@pytest.mark.parametrize("group", [1, 4])
def test_a_bias_in_int32_is_added_exactly(group):
    text = f"""g (uint8[1,4,T] x, int32[4,1] bias) => (float[1,4,U] y) {{
        sums = ConvInteger<group = {group}>(x, w)
        biased = Add(sums, bias)
        y = Cast<to = 1>(biased) }}"""
    model = parse_model(text, w=random(4, 4 // group, 3, dtype=np.uint8))
    bias = np.int32([[2**24 + 1], [-(2**26) - 3], [2**31 - 1], [7]])
    feed = {"x": random(1, 4, 40, dtype=np.uint8), "bias": bias}
    (y,), kinds = run_traced(model, feed)
    np.testing.assert_array_equal(y, run_reference(model, feed)[0])
    assert "numpy" not in kinds
    assert group > 1 or "elementwise" not in kinds


def test_products_after_a_real_signal_of_two_axes_keep_their_kernels():
    """PyTorch writes such an STFT, which onnx's inference refuses."""
    text = """g (float[1,T] x) => (float[1,F,3,U] y) {
        bins = STFT(x, step, window)
        codes, scale, zero = DynamicQuantizeLinear(bins)
        sums = MatMulInteger(codes, w, zero)
        y = Cast<to = 1>(sums) }"""
    constants = {"step": np.int64(2), "window": random(4), "w": random(2, 5, dtype=np.int8)}
    _, kinds = run_traced(parse_model(text, **constants), {"x": random(1, 20)})
    assert "matmul" in kinds
    assert kinds.count("numpy") <= 1
