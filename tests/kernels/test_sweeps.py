"""Element-wise, row and copy kernels against plain numpy."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view

from calrt_async.errors import InputError
from calrt_async.ops.resize import Resize
from tests.support.closeness import assert_close
from tests.support.engine import (
    SIZES,
    SIZES_OR_EMPTY,
    assert_plan_is_as_if_walked,
    compile_model,
    random,
    run_guarded,
    run_native,
)
from tests.support.models import node_model, parse_model

FUNCTIONS = {
    "Exp": np.exp,
    "Tanh": np.tanh,
    "Erf": np.vectorize(math.erf),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Softplus": lambda x: np.logaddexp(x, 0),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_are_accurate_over_their_whole_range(name):
    tiny = np.geomspace(1e-30, 1, 2000)
    ends = [0, np.nan, np.inf, -np.inf, 1e30, -1e30, 88.7, 88.8]
    x = np.concatenate([np.linspace(-86, 86, 100_001), tiny, -tiny, ends]).astype(np.float32)
    with np.errstate(all="ignore"):
        want = FUNCTIONS[name](x.astype(np.float64)).astype(np.float32)
    np.testing.assert_allclose(run_native(node_model(name, {"x": x}), {"x": x}), want, rtol=1e-6)


@pytest.mark.parametrize(("name", "opset"), [("Sin", 21), ("Cos", 21), ("Log", 21), ("Log1p", 29)])
def test_functions_are_accurate_at_every_magnitude(name, opset):
    pytest.importorskip("onnx", "1.24" if opset > 21 else None)
    sizes = np.concatenate([np.geomspace(1e-45, 3e38, 20_000), np.arange(2000) * np.pi / 2])
    x = np.concatenate([sizes, -sizes, [1, -1, np.nan, np.inf, -np.inf]]).astype(np.float32)
    with np.errstate(all="ignore"):
        want = getattr(np, name.lower())(x.astype(np.float64)).astype(np.float32)
    got = run_native(node_model(name, {"x": x}, opset=opset), {"x": x})
    np.testing.assert_allclose(got, want, rtol=3e-7)
    np.testing.assert_array_equal(got[x == 0].view(np.int32), want[x == 0].view(np.int32))


@pytest.mark.parametrize("name", ["Exp", "Sigmoid"])
def test_functions_fade_through_the_subnormal_numbers(name):
    x = np.linspace(-110, -86, 2000, dtype=np.float32)
    got = run_native(node_model(name, {"x": x}), {"x": x})
    np.testing.assert_allclose(got, np.exp(x.astype(np.float64)), rtol=1e-6, atol=2**-149)


def test_gelu_is_exactly_zero_far_below_zero():
    feed = {"x": np.array([-6, -1e4, -1e30], np.float32)}
    assert not run_native(node_model("Gelu", feed), feed).any()


@given(st.lists(SIZES_OR_EMPTY, max_size=3), st.data())
def test_broadcasting(shape, data):
    def operand(seed):
        own = [data.draw(st.sampled_from([1, extent])) for extent in shape]
        return random(*own[data.draw(st.integers(0, len(own))) :], seed=seed)

    feed = {"a": operand(0), "b": operand(1)}
    got = run_native(node_model("Div", feed), feed)
    np.testing.assert_array_equal(got, feed["a"] / feed["b"], strict=True)


@given(SIZES, st.sampled_from([np.uint8, np.int8]))
def test_quantize_rounds_to_even_and_saturates(size, dtype):
    feed = {"x": np.round(random(size) * 400) / 4}
    constants = {"scale": np.float32(0.5), "zero": dtype(3)}
    want = np.clip(np.rint(feed["x"] * 2) + 3, np.iinfo(dtype).min, np.iinfo(dtype).max)
    got = run_native(node_model("QuantizeLinear", feed, constants=constants), feed)
    np.testing.assert_array_equal(got, want.astype(dtype), strict=True)


@given(SIZES_OR_EMPTY, SIZES, SIZES, st.integers(0, 2))
def test_softmax(a, b, c, axis):
    x = random(a, b, c) * 3 + 100
    powers = np.exp(x.astype(np.float64) - 100)
    got = run_native(node_model("Softmax", {"x": x}, axis=axis), {"x": x})
    assert_close(got, powers / powers.sum(axis, keepdims=True))


@given(SIZES, SIZES, st.integers(0, 1))
def test_log_softmax(a, b, axis):
    x = np.round(random(a, b) * 3) + 100  # so that there are ties
    want = x - np.logaddexp.reduce(x.astype(np.float64), axis, keepdims=True)
    assert_close(run_native(node_model("LogSoftmax", {"x": x}, axis=axis), {"x": x}), want)


@given(SIZES_OR_EMPTY, SIZES)
def test_layer_normalization(rows, size):
    x, scale, bias = random(rows, size) + 5, random(size), random(size, seed=1)
    model = node_model("LayerNormalization", {"x": x}, constants={"s": scale, "b": bias})
    wide = x.astype(np.float64)
    want = (wide - wide.mean(1, keepdims=True)) / np.sqrt(wide.var(1, keepdims=True) + 1e-5)
    assert_close(run_native(model, {"x": x}), want * scale + bias)


@given(st.integers(1, 3), st.integers(1, 5), SIZES)
def test_group_normalization(groups, each, width):
    x, scale = random(2, groups * each, 3, width), random(groups * each)
    bias = random(groups * each, seed=1)
    model = node_model(
        "GroupNormalization", {"x": x}, constants={"s": scale, "b": bias}, num_groups=groups
    )
    rows = x.reshape(2, groups, -1).astype(np.float64)
    want = (rows - rows.mean(2, keepdims=True)) / np.sqrt(rows.var(2, keepdims=True) + 1e-5)
    assert_close(
        run_native(model, {"x": x}),
        want.reshape(x.shape) * scale[:, None, None] + bias[:, None, None],
    )


@given(
    st.sampled_from([("ReduceMean", np.mean), ("ReduceMax", np.max), ("ReduceMin", np.min)]),
    st.lists(SIZES, min_size=3, max_size=3),
    st.sets(st.integers(0, 2), min_size=1),
)
def test_reductions(reduction, shape, axes):
    (name, oracle), x = reduction, random(*shape) + 1
    model = node_model(name, {"x": x}, constants={"axes": np.array(sorted(axes))})
    assert_close(
        run_native(model, {"x": x}), oracle(x.astype(np.float64), tuple(axes), keepdims=True)
    )


@given(SIZES, SIZES, st.integers(0, 1), st.sampled_from(["MaxPool", "AveragePool"]))
def test_pooling(channels, width, pad, name):
    x = random(2, channels, 5, width + 2)
    bordered = np.pad(x, ((0, 0), (0, 0), (pad, pad), (pad, pad)), constant_values=np.nan)
    windows = sliding_window_view(bordered, (2, 3), (2, 3))[:, :, ::2, ::2]
    model = node_model(name, {"x": x}, kernel_shape=[2, 3], strides=[2, 2], pads=[pad] * 4)
    oracle = np.nanmax if name == "MaxPool" else np.nanmean
    assert_close(run_native(model, {"x": x}), oracle(windows, (4, 5)))


@given(SIZES, st.integers(1, 2), st.integers(0, 1))
def test_windows_over_a_volume(channels, step, pad):
    x, w = random(2, channels + 1, 5, 4, 7), random(2 * channels + 2, 1, 3, 2, 3)
    options = {"strides": [step, 1, 1], "pads": [pad] * 6}

    def windows(fill):
        bordered = np.pad(x, [(0, 0)] * 2 + [(pad, pad)] * 3, constant_values=fill)
        return sliding_window_view(bordered, w.shape[2:], (2, 3, 4))[:, :, ::step]

    pool = node_model("MaxPool", {"x": x}, kernel_shape=w.shape[2:], **options)
    assert_close(run_native(pool, {"x": x}), windows(-np.inf).max((5, 6, 7)))
    # Each channel has two filters.
    conv = node_model("Conv", {"x": x}, constants={"w": w}, group=channels + 1, **options)
    want = np.einsum("ncdhwijk,cijk->ncdhw", windows(0).repeat(2, 1), w[:, 0].astype(np.float64))
    assert_close(run_native(conv, {"x": x}), want)


@given(
    st.lists(SIZES_OR_EMPTY, min_size=3, max_size=3),
    st.permutations(range(3)),
    st.sampled_from([np.float32, np.float32, np.uint8, np.int64]),
)
def test_transpose(shape, order, dtype):
    x = random(*shape, dtype=dtype)
    got = run_native(node_model("Transpose", {"x": x}, perm=order), {"x": x})
    np.testing.assert_array_equal(got, x.transpose(order), strict=True)


@given(st.integers(2, 4), SIZES)
def test_planes_become_pixels(planes, width):
    x = random(planes, 3, width)
    got = run_native(node_model("Transpose", {"x": x}, perm=[1, 2, 0]), {"x": x})
    np.testing.assert_array_equal(got, x.transpose(1, 2, 0))


@given(st.sampled_from(["constant", "reflect", "edge", "wrap"]), SIZES, st.data())
def test_pad(mode, size, data):
    x, pads = random(4, size + 3), data.draw(st.lists(st.integers(0, 3), min_size=4, max_size=4))
    model = node_model("Pad", {"x": x}, constants={"pads": np.array(pads)}, mode=mode)
    want = np.pad(x, np.reshape(pads, (2, 2)).T, mode)
    np.testing.assert_array_equal(run_native(model, {"x": x}), want)


@given(SIZES, SIZES, SIZES_OR_EMPTY, st.integers(0, 2), st.sampled_from([np.int32, np.int64]))
def test_gather(a, b, count, axis, dtype):
    x = random(3, a, b)
    feed = {"x": x, "i": random(count, dtype=dtype) % (2 * x.shape[axis]) - x.shape[axis]}
    got = run_native(node_model("Gather", feed, axis=axis), feed)
    np.testing.assert_array_equal(got, x.take(feed["i"], axis), strict=True)


@pytest.mark.parametrize("index", [3, -4, 2**62, -(2**63)])
def test_gather_refuses_an_index_out_of_range(index):
    feed = {"x": random(3, 4), "i": np.array([0, index])}
    with pytest.raises(InputError, match=r"Gather.*out of range"):
        run_native(node_model("Gather", feed), feed)


@given(SIZES, SIZES)
def test_linear_resize(size, channels):
    x = random(1, channels, 9)
    inputs, constants = ["x", "", "", "sizes"], {"sizes": np.array([1, channels, size + 1])}
    modes = {"mode": "linear", "coordinate_transformation_mode": "align_corners"}
    model = node_model("Resize", {"x": x}, constants=constants, inputs=inputs, **modes)
    want = [np.interp(np.linspace(0, 8, size + 1), range(9), row) for row in x[0]]
    assert_close(run_native(model, {"x": x}), np.array([want]))


@pytest.mark.parametrize("mode", ["linear", "cubic"])
@pytest.mark.parametrize("transform", ["half_pixel", "asymmetric"])
def test_a_long_signal_is_upsampled_by_a_short_table(mode, transform):
    text = f"""g (float[2, 3, N] x) => (y) {{ y = Resize
        <mode = "{mode}", coordinate_transformation_mode = "{transform}"> (x, "", scales) }}"""
    model = parse_model(text, scales=np.float32([1, 1, 256]))
    program = compile_model(model)
    for length in (270, 301):
        x = random(2, 3, length)
        (y,), kinds = run_guarded(program, {"x": x})
        assert "numpy" not in kinds
        assert_plan_is_as_if_walked(program, [x])
        resize = Resize(mode=mode, coordinate_transformation_mode=transform)
        assert_close(y, resize.compute(x, None, np.float32([1, 1, 256])))


def test_resized_bytes_are_rounded():
    x = random(1, 2, 9, dtype=np.uint8)
    inputs, constants = ["x", "", "", "sizes"], {"sizes": np.array([1, 2, 33])}
    modes = {"mode": "linear", "coordinate_transformation_mode": "align_corners"}
    model = node_model("Resize", {"x": x}, constants=constants, inputs=inputs, **modes)
    want = np.rint([[np.interp(np.linspace(0, 8, 33), range(9), row) for row in x[0]]])
    np.testing.assert_array_equal(run_native(model, {"x": x}), want.astype(np.uint8), strict=True)
