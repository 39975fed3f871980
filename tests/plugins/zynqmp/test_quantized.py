"""Quantized models on the FPGA, against ONNX Runtime."""

import numpy as np
import pytest

import calrt_async as calrt
from calrt_async.backend import hookimpl
from tests.support.models import parse_model, run_onnxruntime

RNG = np.random.default_rng(0)
X = RNG.normal(size=(2, 6, 5, 5)).astype(np.float32)


class AlsoRefusing:
    """Cuts a model at further nodes, by their outputs."""

    outputs = ()

    @hookimpl(wrapper=True)
    def calrt_refuse_nodes(self, graph):
        more = {node: "cut" for node in graph.nodes if node.outputs[0] in self.outputs}
        return {**(yield), **more}


@pytest.fixture(scope="module")
def knife():
    return AlsoRefusing()


@pytest.fixture(scope="module")
def runtime(knife):
    with calrt.Runtime(threads=2, plugins=[knife]) as runtime:
        yield runtime


def codes(*shape, dtype=np.int8):
    return RNG.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def scales(*shape):
    return RNG.uniform(0.001, 0.004, shape).astype(np.float32)


def check(runtime, model, x=X, *, on_host=(), **options):
    loaded = runtime.load_sync(model, device="zynqmp", **options)
    actual, (expected,) = loaded.infer_sync(x)["y"], run_onnxruntime(model, {"x": x})
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert np.linalg.norm(actual.astype(float) - expected) < 0.04 * np.linalg.norm(expected)
    if on_host is not None:
        assert {node.op_type for node in loaded.placement if node.device == "host"} == set(on_host)
    return loaded


STORED = {
    "per tensor": ("DequantizeLinear(c, s)", codes(4, 6, 1, 1), scales(), np.int8(0)),
    "per channel, unsigned": (
        "DequantizeLinear<axis=0>(c, s, z)",
        codes(4, 6, 1, 1, dtype=np.uint8),
        scales(4),
        np.uint8([100, 120, 128, 160]),
    ),
    "in blocks": (
        "DequantizeLinear<axis=1, block_size=4>(c, s, z)",
        codes(4, 6, 1, 1),
        scales(4, 2, 1, 1),
        codes(4, 2, 1, 1) // 8,
    ),
    "behind a pair": (
        "DequantizeLinear(q, s, z)",
        RNG.normal(size=(4, 6, 1, 1)).astype(np.float32),
        np.float32(0.01),
        np.int8(3),
    ),
}


@pytest.mark.parametrize("case", STORED)
def test_filters_and_biases_are_taken_from_their_codes(runtime, case):
    call, c, s, z = STORED[case]
    text = f"""g (float[N,6,5,5] x) => (float[N,4,5,5] y) {{
        {"q = QuantizeLinear(c, s, z)" * (c.dtype == np.float32)}
        w = {call}
        b = DequantizeLinear<axis=0>(sums, steps)
        y = Conv(x, w, b)
    }}"""
    sums = np.int32([900, -700, 0, 300])
    check(runtime, parse_model(text, c=c, s=s, z=z, sums=sums, steps=scales(4)))


@pytest.mark.parametrize("zero", [np.uint8(0), np.int8(-128), np.uint8(60), np.int8(127)])
@pytest.mark.parametrize("source", ["Conv(x, w)", "MaxPool<kernel_shape=[1,1]>(x)", "Identity(x)"])
def test_a_pair_clips_as_the_activation_that_was_folded_into_it(runtime, source, zero):
    text = f"""g (float[N,6,5,5] x) => (float[N,6,5,5] y) {{
        h = {source}
        q = QuantizeLinear(h, s, z)
        r = DequantizeLinear(q, s, z)
        y = Add(r, shift)
    }}"""
    w = RNG.normal(0, 0.4, (6, 6, 1, 1)).astype(np.float32)
    constants = {"w": w, "s": np.float32(0.005), "z": zero, "shift": np.float32(0.3)}
    assert check(runtime, parse_model(text, **constants)).placement.crossings == 2


NETWORK = parse_model(
    """g (float[N,6,5,5] x) => (float[N,3] y) {
        a = QuantizeLinear(x, wide, middle)
        b = QLinearConv(a, wide, middle, filters, steps, zeros, narrow, nought, bias)
        c = MaxPool<kernel_shape=[2,2]>(b)
        d = DequantizeLinear(c, narrow, nought)
        taps = DequantizeLinear<axis=0>(tap_codes, steps)
        e = Conv<group=6>(d, taps)
        f = Add(e, d)
        g = QuantizeLinear(f, wide, middle)
        h = Flatten(g)
        i = QLinearMatMul(h, wide, middle, matrix, step, zero, wide, middle)
        j = DequantizeLinear(i, wide, middle)
        rows = DequantizeLinear<axis=0>(row_codes, row_steps)
        columns = Transpose(rows)
        y = MatMul(j, columns)
    }""",
    wide=np.float32(0.025),
    middle=np.uint8(128),
    narrow=np.float32(0.003),
    nought=np.uint8(0),
    filters=codes(6, 6, 1, 1),
    steps=scales(6),
    zeros=np.zeros(6, np.int8),
    bias=RNG.integers(-4000, 4000, 6, np.int32),
    tap_codes=codes(6, 1, 1, 1),
    matrix=codes(96, 16),
    step=scales(),
    zero=np.int8(0),
    row_codes=codes(3, 16),
    row_steps=scales(3),
)


def test_both_forms_run_whole_and_show_their_codes(runtime):
    assert check(runtime, NETWORK, strict=True).placement.crossings == 2
    fpga = check(runtime, NETWORK, expose=True).infer_sync(X)
    exact = runtime.load_sync(NETWORK, device="xg", expose=True).infer_sync(X)
    np.testing.assert_array_equal(fpga["columns"], exact["columns"], strict=True)
    for name in "abcghi":
        assert fpga[name].dtype == np.uint8
        assert np.abs(fpga[name].astype(int) - exact[name]).max() <= 8


@pytest.mark.parametrize("cuts", ["a", "bd", "c", "e", "gi", "fj", "hy"])
def test_codes_and_weights_survive_any_cut(runtime, knife, monkeypatch, cuts):
    monkeypatch.setattr(knife, "outputs", tuple(cuts))
    placement = check(runtime, NETWORK, on_host=None).placement
    assert {node.outputs[0] for node in placement if node.device == "host"} == set(cuts)


@pytest.mark.parametrize(
    ("op_type", "weights"), [("ConvInteger", (4, 6, 1, 1)), ("MatMulInteger", (5, 4))]
)
def test_dynamically_quantized_products_run_on_the_fpga(runtime, op_type, weights):
    text = f"""g (float[N,6,5,5] x) => (int32[A,B,C,D] y) {{
        q, s, z = DynamicQuantizeLinear(x)
        y = {op_type}(q, w, z, middle)
    }}"""
    model = parse_model(text, w=codes(*weights, dtype=np.uint8), middle=np.uint8(120))
    assert check(runtime, model, on_host=["DynamicQuantizeLinear"]).placement.device_share == 1


@pytest.mark.parametrize(
    ("written", "read"), [(np.float32(0.02), np.float32(0.05)), (scales(6) * 9,) * 2]
)
def test_other_pairs_are_left_to_the_host(runtime, written, read):
    text = """g (float[N,6,5,5] x) => (float[N,6,5,5] y) {
        h = MaxPool<kernel_shape=[1,1]>(x)
        q = QuantizeLinear(h, written)
        y = DequantizeLinear(q, read)
    }"""
    loaded = check(runtime, parse_model(text, written=written, read=read), on_host=None)
    assert loaded.placement[-1].device == "host"


@pytest.mark.parametrize("zero", [np.uint8(0), np.uint8(128), np.int8(-19)])
@pytest.mark.parametrize("pads", [[0, 0, 0, 0], [1, 1, 1, 1], [0, 0, 1, 1]])
def test_a_convolution_multiplies_the_models_own_codes(runtime, zero, pads):
    """The steps are coarse, so rounding either factor in any other way would show."""
    text = f"""g (float[N,6,5,5] x) => (float[N,4,H,W] y) {{
        q = QuantizeLinear(x, s, z)
        r = DequantizeLinear(q, s, z)
        w = DequantizeLinear<axis=0>(c, steps)
        y = Conv<pads={pads}, strides=[2,2]>(r, w)
    }}"""
    constants = {"c": codes(4, 6, 3, 3) // 8, "steps": scales(4), "s": np.float32(0.5), "z": zero}
    model, x = parse_model(text, **constants), (np.round(X * 60) + 0.3) / 2
    actual = runtime.load_sync(model, device="zynqmp", strict=True).infer_sync(x)["y"]
    np.testing.assert_allclose(actual, *run_onnxruntime(model, {"x": x}), rtol=1e-3, atol=1e-4)
