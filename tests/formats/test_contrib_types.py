import numpy as np
import pytest

from calrt_async.formats.onnx_reader import read_onnx
from tests.support.differential import normal, positional_model, whole
from tests.support.models import run_onnxruntime

LENGTHS = (np.int32([4, 4]), np.int32(5))
PAST = (normal(2, 2, 4, 8),) * 2
GROUPS = {"num_heads": 4, "kv_num_heads": 2, "outputs": 3}


def codes(*shape):
    return whole(0, 255, *shape, dtype=np.uint8)


def read_types(model):
    graph = read_onnx(model, implements=lambda *_: True).graph
    return [graph.types.get(info.name) for info in graph.outputs]


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes"),
    [
        (
            "MatMulNBits",
            (normal(2, 3, 32), codes(5, 2, 8), normal(5, 2)),
            {"K": 32, "N": 5, "block_size": 16},
        ),
        (
            "GatherBlockQuantized",
            (codes(5, 16), whole(0, 4, 2, 3), normal(5, 2).astype(np.float16)),
            {"block_size": 16},
        ),
        ("GroupQueryAttention", (normal(2, 1, 64), None, None, *PAST, *LENGTHS), GROUPS),
        (
            "GroupQueryAttention",
            (normal(2, 1, 32), normal(2, 1, 16), normal(2, 1, 16), *PAST, *LENGTHS),
            GROUPS,
        ),
        (
            "MultiHeadAttention",
            (normal(2, 3, 16), normal(2, 5, 16), normal(2, 5, 6)),
            {"num_heads": 2},
        ),
        (
            "MultiHeadAttention",
            (*(normal(2, 1, 16),) * 3, None, None, None, *PAST),
            {"num_heads": 2, "outputs": 3},
        ),
        ("RotaryEmbedding", (normal(2, 3, 16), np.int64([0]), normal(9, 4), normal(9, 4)), {}),
    ],
)
def test_all_but_the_count_of_keys_is_known(op_type, inputs, attributes):
    model, feed = positional_model(op_type, inputs, domain="com.microsoft", **attributes)
    results = zip(read_types(model), run_onnxruntime(model, feed), strict=True)
    for index, (info, y) in enumerate(results):
        assert info.dtype == y.dtype
        assert info.shape == ((*y.shape[:2], None, y.shape[3]) if index else y.shape)


@pytest.mark.parametrize("heads", [0, -2, 1.5, "four"])
def test_malformed_node_has_no_types(heads):
    attributes = GROUPS | {"num_heads": heads, "domain": "com.microsoft"}
    model, _ = positional_model("GroupQueryAttention", (normal(2, 1, 64),), **attributes)
    assert read_types(model) == [None] * 3
