"""The rewritten graph, against the last row of the original's logits, both by ONNX Runtime."""

import numpy as np
import onnx
import pytest

from calrt_async.formats.onnx_reader import read_onnx
from calrt_async.text.last_position import with_last_logits
from tests.support.models import parse_model, run_onnxruntime

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(2, 4, 4)).astype(np.float32)
CONSTANTS = {
    "w": RANDOM.normal(size=(4, 4)).astype(np.float32),
    "row": RANDOM.normal(size=4).astype(np.float32),
    "codes": RANDOM.integers(-9, 9, (4, 4), np.int8),
    "nibbles": RANDOM.integers(0, 256, (4, 1, 8), np.uint8),
    "one": np.array([1]),
    "last": np.array([-1]),
}


def rewritten(body, outputs="float[B, S, 4] logits"):
    model = parse_model(f"g (float[B, S, 4] x) => ({outputs}) {{ {body} }}", **CONSTANTS)
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    source = with_last_logits(read_onnx(model, implements=lambda *_: True), "logits")
    after = run_onnxruntime(onnx.load_from_string(source.original()), {"x": X})
    return source.graph, run_onnxruntime(model, {"x": X}), after


@pytest.mark.parametrize(
    ("body", "sliced"),
    [
        ("logits = MatMul(x, w)", ["x"]),
        ("t = Transpose(w) y = MatMul(x, t) z = Tanh(y) logits = Mul(row, z)", ["x"]),
        ("h = LayerNormalization(x, row) y = MatMul(h, w) logits = Add(y, x)", ["x"]),
        ("m = ReduceMean(x, last) h = Sub(x, m) logits = MatMul(h, w)", ["x"]),
        ("y = MatMul(x, w) logits = Add(y, w)", ["x", "w"]),
        (
            """h = com.microsoft.SkipSimplifiedLayerNormalization <epsilon = 1e-5> (x, x, row)
            logits = com.microsoft.MatMulNBits <K = 4, N = 4, bits = 4, block_size = 16>
                (h, nibbles, row)""",
            ["x"],
        ),
        # Each of these mixes positions.
        ("m = ReduceMean(x, one) logits = Sub(x, m)", ["x", "m"]),
        ("h = LayerNormalization <axis = 1> (x, w) logits = MatMul(h, w)", ["h"]),
        ("logits = Softmax <axis = 1> (x)", ["logits/last"]),
        ("h = Relu(x) logits = MatMul(h, h)", ["logits/last"]),
        ("h = Relu(x) m = Softmax <axis = 1> (h) logits = Add(h, m)", ["h", "m"]),
        (
            """q, s, z = DynamicQuantizeLinear(x) n = MatMulInteger(q, codes, z)
            y = Cast <to = 1> (n) logits = Mul(y, s)""",
            ["q"],
        ),
    ],
)
def test_the_slice_goes_back_as_far_as_positions_are_apart(body, sliced):
    graph, (whole,), (last,) = rewritten(body)
    np.testing.assert_allclose(last, whole[:, -1:], rtol=1e-5, atol=1e-6)
    assert [node.inputs[0] for node in graph.nodes if node.op_type == "Slice"] == sliced
    assert graph.outputs[0].shape == ("B", 1, 4)


@pytest.mark.parametrize(
    "body", ["h = Relu(x) logits = MatMul(h, w)", "logits = MatMul(x, w) h = Relu(logits)"]
)
def test_other_outputs_keep_all_their_positions(body):
    _, before, after = rewritten(body, "float[B, S, 4] logits, float[B, S, 4] h")
    np.testing.assert_allclose(after[0], before[0][:, -1:], rtol=1e-5, atol=1e-6)
    np.testing.assert_array_equal(after[1], before[1])


def test_halves_are_widened():
    _, (whole,), (last,) = rewritten("logits = Cast <to = 10> (x)", "float16[B, S, 4] logits")
    assert last.dtype == np.float32
    np.testing.assert_allclose(last, whole[:, -1:], rtol=1e-3)


def test_logits_without_positions_are_left_alone():
    _, before, after = rewritten(
        "logits = ReduceMean <keepdims = 0> (x, one)", "float[B, 4] logits"
    )
    np.testing.assert_array_equal(after[0], before[0])
