"""Matrix products, convolutions, attention and recurrences against plain numpy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view

from tests.support.closeness import assert_close
from tests.support.engine import SIZES, SIZES_OR_EMPTY, random, run_native, run_traced
from tests.support.models import node_model, parse_model

BYTES = st.sampled_from([np.uint8, np.int8])


def convolve(x, w, stride=1, pad=0, dilation=1, group=1):
    x = np.pad(x.astype(np.float64), ((0, 0), (0, 0), (pad, pad), (pad, pad)))
    span = [(size - 1) * dilation + 1 for size in w.shape[2:]]
    windows = sliding_window_view(x, span, (2, 3))[:, :, ::stride, ::stride, ::dilation, ::dilation]
    parts = zip(np.split(windows, group, 1), np.split(w, group), strict=True)
    return np.concatenate(
        [np.einsum("nchwij,ocij->nohw", *part, optimize=True) for part in parts], 1
    )


@given(SIZES_OR_EMPTY, SIZES_OR_EMPTY, SIZES, st.booleans())
def test_matmul(m, k, n, constant):
    a, b = random(2, m, k), random(k, n)
    feed, constants = ({"a": a}, {"b": b}) if constant else ({"a": a, "b": b}, {})
    assert_close(run_native(node_model("MatMul", feed, constants=constants), feed), a @ b)


@pytest.mark.parametrize(("m", "k", "n"), [(1, 5000, 70), (1600, 3, 5), (200, 1100, 200)])
def test_matmul_in_several_passes_and_blocks(m, k, n):
    feed, b = {"a": random(m, k)}, random(k, n)
    assert_close(run_native(node_model("MatMul", feed, constants={"b": b}), feed), feed["a"] @ b)


@given(SIZES, SIZES, SIZES, st.permutations(range(3)))
def test_stacked_matmul_reads_transposed_operands(m, k, n, order):
    a, b = random(2, 1, m, k), random(3, k, n)
    model = parse_model(
        f"""g (float[2,1,M,K] a, float[A,B,C] t) => (float[2,3,M,N] y) {{
            b = Transpose <perm = {np.argsort(order).tolist()}> (t)
            y = MatMul(a, b) }}"""
    )
    assert_close(run_native(model, {"a": a, "t": b.transpose(order)}), a @ b)


@given(SIZES, SIZES, SIZES, BYTES, BYTES, st.sampled_from(["none", "one", "each"]))
def test_integer_matmul_is_exact(m, k, n, a_type, b_type, zeros):
    a, b = random(m, k, dtype=a_type), random(k, n, dtype=b_type)
    a_zero = random(dtype=a_type)
    b_zero = random(*[n] * (zeros == "each"), dtype=b_type, seed=1) * b_type(zeros != "none")
    feed, constants = {"a": a, "za": np.asarray(a_zero)}, {"b": b, "zb": b_zero}
    model = node_model("MatMulInteger", feed, constants=constants, inputs=["a", "b", "za", "zb"])
    want = (a.astype(np.int32) - a_zero) @ (b.astype(np.int32) - b_zero)
    np.testing.assert_array_equal(run_native(model, feed), want, strict=True)


@pytest.mark.parametrize("weight", [127, -128, 64, -64])
def test_integer_pairs_do_not_saturate(weight):
    feed, b = {"a": np.full((7, 3000), 255, np.uint8)}, np.full((3000, 9), weight, np.int8)
    y = run_native(node_model("MatMulInteger", feed, constants={"b": b}), feed)
    assert (y == 255 * weight * 3000).all()


WINDOWS = st.fixed_dictionaries(
    {"stride": st.integers(1, 2), "pad": st.integers(0, 2), "dilation": st.integers(1, 2)}
)


def conv_attributes(stride, pad, dilation):
    return {"strides": [stride] * 2, "pads": [pad] * 4, "dilations": [dilation] * 2}


@given(
    st.integers(0, 2), SIZES, SIZES, st.integers(1, 3), st.integers(1, 3), WINDOWS, st.booleans()
)
def test_conv(batch, channels, filters, size, group, window, constant):
    channels += group > 1  # one channel a group would be depthwise, which has its own test
    x, w = random(batch, channels * group, 6, 9), random(filters * group, channels, size, size)
    bias = random(filters * group)
    feed, constants = (
        ({"x": x}, {"w": w, "b": bias}) if constant else ({"x": x, "w": w, "b": bias}, {})
    )
    model = node_model("Conv", feed, constants=constants, group=group, **conv_attributes(**window))
    want = convolve(x, w, group=group, **window) + bias[:, None, None]
    assert_close(run_native(model, feed, disable=["winograd"]), want)


@given(SIZES, SIZES, st.integers(1, 3), st.integers(1, 2), WINDOWS, BYTES, BYTES)
def test_integer_conv_is_exact(channels, filters, size, group, window, x_type, w_type):
    x = random(2, (channels + 1) * group, 6, 5, dtype=x_type)
    w = random(filters * group, channels + 1, size, size, dtype=w_type)
    zeros = {"zx": random(dtype=x_type), "zw": random(len(w), dtype=w_type)}
    model = node_model(
        "ConvInteger",
        {"x": x},
        constants={"w": w, **zeros},
        group=group,
        **conv_attributes(**window),
    )
    centred = x.astype(int) - zeros["zx"], w.astype(int) - zeros["zw"][:, None, None, None]
    want = convolve(*centred, group=group, **window)
    np.testing.assert_array_equal(run_native(model, {"x": x}), want)


@settings(max_examples=15)
@given(st.sampled_from([16, 17, 40, 270]), st.sampled_from([16, 33, 260]), SIZES, st.integers(0, 2))
def test_winograd(channels, filters, width, pad):
    x, w = random(2, channels, 7, width % 40 + 6), random(filters, channels, 3, 3)
    model = node_model("Conv", {"x": x}, constants={"w": w}, pads=[pad] * 4)
    (y,), kinds = run_traced(model, {"x": x})
    assert "winograd" in kinds
    assert_close(y, convolve(x, w, pad=pad))


@pytest.mark.parametrize("channels", [1600, 2048])
def test_winograd_on_the_widest_layers_stays_in_its_scratch_memory(channels):
    x, w = random(1, channels, 36, 36), random(16, channels, 3, 3)
    model = node_model("Conv", {"x": x}, constants={"w": w}, pads=[1] * 4)
    assert_close(
        run_native(model, {"x": x})[..., :8, :8], convolve(x[..., :9, :9], w, pad=1)[..., :8, :8]
    )


@given(SIZES, SIZES, st.sampled_from([(3, 1, 1), (5, 2, 1), (9, 1, 2)]), st.integers(0, 2))
def test_depthwise_conv(channels, width, geometry, pad):
    size, stride, dilation = geometry
    x, w = random(2, channels + 1, 5, width + size * dilation), random(channels + 1, 1, 2, size)
    attributes = conv_attributes(stride, pad, dilation)
    model = node_model("Conv", {"x": x}, constants={"w": w}, group=len(w), **attributes)
    (y,), kinds = run_traced(model, {"x": x})
    assert "depthwise" in kinds
    assert_close(y, convolve(x, w, stride, pad, dilation, len(w)))


@given(SIZES, st.integers(1, 4), st.integers(1, 3), st.integers(0, 1), st.integers(0, 1))
def test_transposed_conv(filters, size, stride, pad, extra):
    x, w, extra = random(2, 5, 3, 4), random(5, filters, size, size), min(extra, stride - 1)
    attributes = {"strides": [stride] * 2, "pads": [pad] * 4, "output_padding": [extra] * 2}
    want = np.zeros((2, filters, 2 * stride + size + extra, 3 * stride + size + extra))
    for i, j in np.ndindex(3, 4):
        patch = np.einsum("nc,coij->noij", x[:, :, i, j], w)
        want[:, :, i * stride : i * stride + size, j * stride : j * stride + size] += patch
    model = node_model("ConvTranspose", {"x": x}, constants={"w": w}, **attributes)
    assert_close(run_native(model, {"x": x}), want[..., pad : -pad or None, pad : -pad or None])


@given(SIZES, SIZES, SIZES, SIZES)
def test_attention(queries, keys, depth, value_depth):
    feed = {
        "q": random(2, 3, queries, depth),
        "k": random(2, 3, keys, depth, seed=1),
        "v": random(2, 1, keys, value_depth),
        "mask": random(2, 1, 1, keys) * 3,
    }
    model = parse_model(
        """g (float[2,3,Q,D] q, float[2,3,K,D] k, float[2,1,K,E] v, float[2,1,1,K] mask)
            => (float[2,3,Q,E] y) {
            kt = Transpose <perm = [0,1,3,2]> (k)
            s = MatMul(q, kt)  scaled = Div(s, root)  masked = Add(scaled, mask)
            p = Softmax(masked)  y = MatMul(p, v) }""",
        root=np.float32(4),
    )
    (y,), kinds = run_traced(model, feed)
    weights = np.exp(feed["q"].astype(float) @ feed["k"].swapaxes(2, 3) / 4 + feed["mask"])
    assert "attention" in kinds
    assert_close(y, weights / weights.sum(-1, keepdims=True) @ feed["v"])


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def lstm_cell(x, h, c):
    i, o, f, g = np.split(x + h, 4, 1)
    c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
    return sigmoid(o) * np.tanh(c), c


def gru_cell(x, h, state):
    (xz, xr, xn), (hz, hr, hn) = np.split(x, 3, 1), np.split(h, 3, 1)
    update = sigmoid(xz + hz)
    state = (1 - update) * np.tanh(xn + sigmoid(xr + hr) * hn) + update * state
    return state, state


@given(st.sampled_from(["LSTM", "GRU"]), st.integers(1, 4), SIZES, SIZES)
def test_bidirectional_recurrence(kind, steps, batch, size):
    cell, rows = (lstm_cell, 4 * size) if kind == "LSTM" else (gru_cell, 3 * size)
    x, first = random(steps, batch, 5), random(2, batch, size)
    w, r, b = random(2, rows, 5), random(2, rows, size, seed=1) / 4, random(2, 2 * rows)
    want = np.zeros((steps, 2, batch, size))
    for side, times in enumerate([range(steps), reversed(range(steps))]):
        h, kept = first[side], first[side] * (kind == "GRU")
        for t in times:
            h, kept = cell(x[t] @ w[side].T + b[side, :rows], h @ r[side].T + b[side, rows:], kept)
            want[t, side] = h
    feed = {"x": x, "h": first}
    constants, inputs = {"w": w, "r": r, "b": b}, ["x", "w", "r", "b", "", "h"]
    form = {"hidden_size": size, "direction": "bidirectional"}
    form |= {"linear_before_reset": 1} if kind == "GRU" else {}
    model = node_model(kind, feed, constants=constants, inputs=inputs, **form)
    assert_close(run_native(model, feed), want)
