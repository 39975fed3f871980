"""Layers between codes, beside the same nodes in plain numpy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.engine import random, run_traced
from tests.support.models import parse_model, run_reference


def requantized(name, source, scale="s"):
    return f"""{name}q = QuantizeLinear({source}, {scale}, z)
        {name} = DequantizeLinear({name}q, {scale}, z)"""


LAYERS = {  # and the steps that each takes, apart from copies
    "residual": (f"""
        a = Conv(x, w11, bias)  {requantized("b", "a", "t")}
        c = Add(b, x)  e = Relu(c)""", ["conv"]),
    "two products": (f"""
        a = Conv(x, w11, bias)  {requantized("b", "a", "t")}  c = Conv(x, w11)
        {requantized("d", "c")}  e = Add(d, b)""", ["conv", "conv"]),
    "depthwise": ("""
        a = Conv <group = 84, pads = [2,1,0,1]> (x, w33, bias)
        e = Clip(a, low, high)""", ["depthwise"]),
    "inverted bottleneck": (f"""
        a = Conv(x, w11, bias)  {requantized("b", "a")}
        c = Conv <group = 84, pads = [1,1,1,1]> (b, w33)  {requantized("d", "c")}
        e = Conv(d, w11)""", ["chain"]),
    "largest": (f"""
        a = Conv(x, w11)  {requantized("b", "a", "t")}
        e = MaxPool <kernel_shape = [3,3], pads = [1,1,1,1]> (b)""", ["chain"]),
    "mean": ("""
        e = AveragePool <kernel_shape = [3,3], pads = [1,1,1,1]> (x)""", ["pool", "elementwise"]),
    "joined": (f"""
        a = Conv(x, w11, bias)  {requantized("b", "a")}  c = Conv(x, w11)
        {requantized("d", "c", "t")}  e = Concat <axis = 1> (b, d)""", ["conv", "conv"]),
}  # fmt: skip


def run_both(name, dtype, zero, scales, shape):
    """Our codes, the reference's, and the kinds of step.

    The 84 channels are a whole cache line of codes, a vector, and a rest.
    """
    text = f"""g (float[N,84,H,W] image) => (float[N,C,U,V] y) {{
        {requantized("x", "image")}  w11 = DequantizeLinear <axis = 0> (q11, steps)
        w33 = DequantizeLinear <axis = 0> (q33, steps)  {LAYERS[name][0]}
        {requantized("y", "e", "t")} }}"""
    constants = {
        "q11": random(84, 84, 1, 1, dtype=np.int8), "q33": random(84, 1, 3, 3, dtype=np.int8),
        "steps": np.float32(scales[0] / 8 * 2.0 ** -(np.arange(84) % 3)),
        "bias": np.round(random(84) * 64) / 64, "low": np.float32(0), "high": np.float32(1.5),
        "s": np.float32(scales[0]), "t": np.float32(scales[1]),
        "z": np.array(zero + np.iinfo(dtype).min, dtype),
    }  # fmt: skip
    model, feed = parse_model(text, **constants), {"image": random(shape[0], 84, *shape[1:])}
    (y,), kinds = run_traced(model, feed)
    return np.rint(y / scales[1]), np.rint(run_reference(model, feed)[0] / scales[1]), kinds


@pytest.mark.parametrize("name", LAYERS)
@settings(max_examples=4)
@given(
    dtype=st.sampled_from([np.uint8, np.int8]),
    zero=st.sampled_from([0, 101, 128, 255]),
    shape=st.tuples(st.integers(1, 2), st.integers(1, 9), st.integers(1, 19)),
)
def test_scales_that_are_powers_of_two_give_the_very_codes(name, dtype, zero, shape):
    """No step rounds then, and many values lie halfway between two codes."""
    got, expected, kinds = run_both(name, dtype, zero, (2**-5, 2**-4), shape)
    np.testing.assert_array_equal(got, expected)
    steps = [kind for kind in kinds if kind != "copy"]
    assert steps in (["elementwise", *LAYERS[name][1], *last] for last in ([], ["elementwise"]))


@pytest.mark.parametrize("name", LAYERS)
def test_other_scales_move_only_rare_codes_and_only_by_one(name):
    got, expected, _ = run_both(name, np.uint8, 117, (0.02371, 0.04153), (2, 9, 19))
    assert np.abs(got - expected).max() <= 1
    assert np.mean(got != expected) < 2e-3


def test_a_depthwise_border_is_a_zero_point_that_only_the_run_knows():
    text = """g (float[1,70,H,W] x) => (int32[1,70,H,W] y) {
        codes, scale, zero = DynamicQuantizeLinear(x)
        y = ConvInteger <group = 70, pads = [1,1,1,1]> (codes, w, zero, w_zero) }"""
    model = parse_model(text, w=random(70, 1, 3, 3, dtype=np.uint8), w_zero=np.uint8(9))
    feed = {"x": random(1, 70, 4, 11)}
    np.testing.assert_array_equal(run_traced(model, feed)[0][0], run_reference(model, feed)[0])
