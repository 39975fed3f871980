"""Kernels at the ends of float32's range, and beside a NaN."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from onnx import TensorProto

from tests.support.engine import random, run_native
from tests.support.models import node_model

F = np.float32
SUBNORMAL = float(np.finfo(F).smallest_subnormal)


def run(op_type, x, constants=None, **attributes):
    return run_native(node_model(op_type, {"x": x}, constants=constants, **attributes), {"x": x})


def test_small_exponentials_fade_gradually():
    x = np.linspace(-110, -80, 3001, dtype=F)
    shares = run("Softmax", np.stack([x, 0 * x], 1))[:, 0]
    for got in (run("Exp", x), run("Sigmoid", x), shares):
        assert_allclose(got, np.exp(x.astype(float)), rtol=1e-6, atol=SUBNORMAL)


def test_elu_keeps_its_digits_near_zero():
    x = -np.geomspace(1e-30, 200, 5000).astype(F)
    assert_allclose(run("Elu", x), np.expm1(x.astype(float)), rtol=1e-6)


@pytest.mark.parametrize(
    ("exponent", "want"),
    [(0.5, [0, 0, np.inf, np.inf, np.nan, 2]), (-0.5, [np.inf, np.inf, 0, 0, np.nan, 0.5])],
)
def test_half_powers_are_not_quite_roots(exponent, want):
    got = run("Pow", F([0, -0.0, np.inf, -np.inf, -1, 4]), {"exponent": F(exponent)})
    assert_array_equal(got, want)
    assert not np.signbit(got[:4]).any()


def test_bfloat16_rounds_to_even_and_keeps_nan():
    bits = random(4000, dtype=np.uint32)
    x = np.concatenate([bits, bits >> 16 << 16 | 0x8000, [0x7F800001, 0x7F7FFFFF]], dtype=np.uint32,
                       casting="unsafe").view(F)  # fmt: skip
    with np.errstate(all="ignore"):
        want = x.astype(ml_dtypes.bfloat16).astype(F)
    assert_array_equal(run("Cast", run("Cast", x, to=TensorProto.BFLOAT16), to=1), want)


@pytest.mark.parametrize("count", [3, 7, 41, 47, 55])
def test_the_mean_of_equal_whole_numbers_is_that_number(count):
    levels = np.arange(1, 40, dtype=F)
    x = np.broadcast_to(levels[:, None], (2, 39, count)).copy()
    assert_array_equal(run("AveragePool", x, kernel_shape=[count])[0, :, 0], levels)
    assert not run("LayerNormalization", x, {"scale": np.ones(count, F)}, epsilon=1e-12).any()
    x[0, :, 0] += 1
    x[1, :, 0] -= 1
    assert_array_equal(run("ReduceMean", x, {"axes": np.array([0, 2])}, keepdims=0), levels)


@given(st.lists(st.tuples(st.integers(1, 5), st.integers(1, 4)), min_size=2, max_size=2), st.data())
def test_a_nan_stays_in_its_window_of_a_transposed_convolution(axes, data):
    (sizes, strides), group = zip(*axes, strict=True), data.draw(st.sampled_from([1, 2]))
    x, w = random(1, 2, 4, 4), random(2, 1, *sizes)
    x[0, 1, 2, 1] = np.nan
    got = run("ConvTranspose", x, {"w": w}, strides=strides, group=group)
    want = np.zeros(got.shape[1:])
    for channel, i, j in np.ndindex(2, 4, 4):
        window = want[channel % group, i * strides[0] :, j * strides[1] :][: sizes[0], : sizes[1]]
        window += x[0, channel, i, j] * w[channel, 0]
    assert_allclose(got[0], want, atol=1e-5)


def test_a_flat_channel_is_normalized_to_zero():
    x = np.ones((18, 1, 3, 18), F) * F([0.7, 2.31]).reshape(2, 1, 1)
    assert not run("MeanVarianceNormalization", x, {}).any()


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_resizing_keeps_an_infinity_from_the_samples_beside_it(mode):
    x = F([[1, 2, np.inf, 4, 5]])
    settings = {"mode": mode, "coordinate_transformation_mode": "asymmetric"}
    got = run("Resize", x, {"s": F([1, 2])}, inputs=["x", "", "s"], **settings)
    assert_array_equal(got[:, ::2], x)
