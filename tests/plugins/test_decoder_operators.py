"""A layer as ONNX Runtime's tools export it, on every backend and through every file format."""

import numpy as np
import onnx
import pytest

import calrt_async as calrt
from tests.support.differential import assert_same, ints, normal
from tests.support.models import parse_model, run_onnxruntime

FEED = {"x": normal(1, 3, 32), "past": normal(1, 1, 4, 16), "mask": np.ones((1, 7), np.int64)}


def layer():
    model = parse_model(
        """layer (float[N,S,32] x, float[N,1,P,D] past, int64[N,T] mask)
            => (float[N,S,32] y, float[N,1,T,D] key, float[N,1,T,D] value) {
            sums = ReduceSum<keepdims = 0>(mask, one)  less = Sub(sums, one)
            last = Cast<to = 6>(less)  width = Shape<start = 1>(mask)  total = Cast<to = 6>(width)
            a = SimplifiedLayerNormalization(x, gain)
            packed = MatMul(a, w)
            b, key, value = com.microsoft.GroupQueryAttention
                <num_heads = 2, kv_num_heads = 1, do_rotary = 1>
                (packed, , , past, past, last, total, cos, sin)
            c, , , d = com.microsoft.SkipSimplifiedLayerNormalization(b, x, gain)
            e = com.microsoft.RotaryEmbedding(c, one, cos, sin)
            y = com.microsoft.MultiHeadAttention<num_heads = 2>(e, d, d)
        }""",
        one=ints([1]), gain=normal(32), w=normal(32, 64) / 6,
        cos=np.cos(normal(9, 8)), sin=np.sin(normal(9, 8)),
    )  # fmt: skip
    model.opset_import.add(domain="com.microsoft", version=1)
    return model


@pytest.mark.parametrize("device", ["xg", "emu", "pcie_sim", "usb_sim", "zynqmp"])
def test_backends(device):
    with calrt.Runtime(threads=1) as runtime:
        outputs = runtime.load_sync(layer(), device=device).infer_sync(FEED)
    tolerance = 5e-2 if device == "zynqmp" else 1e-4  # which quantizes the product
    assert_same([*outputs.values()], run_onnxruntime(layer(), FEED), tolerance)


def test_calbin_and_the_onnx_rebuilt_from_it(tmp_path):
    bundle = calrt.Calbin.create(tmp_path / "layer.calbin", {"layer": layer()})
    expected = run_onnxruntime(layer(), FEED)
    with calrt.Runtime(threads=1) as runtime:
        assert_same([*runtime.load_sync(bundle.path).infer_sync(FEED).values()], expected)
    rebuilt = onnx.load_from_string(bundle.read("layer").original())
    assert_same(run_onnxruntime(rebuilt, FEED), expected)
