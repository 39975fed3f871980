"""Counts of work, against the products that each operator stands for."""

import numpy as np
import pytest

from calrt_async.devices.placement import Placement, share_of_request
from calrt_async.formats.onnx_reader import read_onnx
from calrt_async.ops.registry import OperatorRegistry
from tests.support.models import node_model, parse_model


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


def placed(model, *on_host):
    operators = OperatorRegistry()
    for domain in ("com.microsoft", "elsewhere"):
        model.opset_import.add(domain=domain, version=1)
    graph = read_onnx(model, implements=operators.implements).graph
    refused = {node: "" for node in graph.nodes if node.op_type in on_host}
    return Placement(graph, "card:0", operators, refused=refused)


MICROSOFT = {"domain": "com.microsoft"}
HEADS = zeros(2, 4, 3, 8), zeros(2, 2, 5, 8), zeros(2, 2, 5, 6)
CASES = {
    "LSTM": (
        [zeros(5, 3, 7), zeros(2, 16, 7), zeros(2, 16, 4)],
        {"hidden_size": 4, "direction": "bidirectional"},
        5 * 3 * 2 * 16 * (7 + 4),
    ),
    "Attention": (HEADS, {"opset": 23}, 2 * 4 * 3 * 5 * (8 + 6)),
    "MultiHeadAttention": (
        [zeros(2, 3, 8), zeros(2, 5, 8), zeros(2, 5, 6)],
        {"num_heads": 2, **MICROSOFT},
        2 * 3 * 5 * (8 + 6),
    ),
    "MatMulNBits": (
        [zeros(3, 32), zeros(5, 1, 16, dtype=np.uint8), zeros(5)],
        {"K": 32, "N": 5, "block_size": 32, **MICROSOFT},
        3 * 32 * 5,
    ),
    "Einsum": (
        [zeros(2, 3), zeros(3, 5), zeros(5, 7)],
        {"equation": "ij,jk,kl->il"},
        2 * 3 * 5 + 2 * 5 * 7,
    ),
    "Mystery": ([zeros(2)], {"domain": "elsewhere"}, None),
}


@pytest.mark.parametrize("op_type", CASES)
def test_each_kind_of_product_is_counted(op_type):
    inputs, attributes, expected = CASES[op_type]
    feed = {f"x{index}": x for index, x in enumerate(inputs)}
    assert [node.macs for node in placed(node_model(op_type, feed, **attributes))] == [expected]


def test_a_share_follows_the_shapes_and_the_branch_of_a_request():
    text = """g (float[N,T,4] x, bool twice) => (float[N,T,4] y) {
        h = MatMul(x, w)
        y = If<
            then_branch = a () => (float[N,T,4] u) { t = MatMul(h, w)  u = MatMul(t, w) },
            else_branch = b () => (float[N,T,4] v) { v = Relu(h) }
        >(twice)
    }"""
    model = parse_model(text, w=zeros(4, 4))
    split = placed(model, "If")
    assert split.device_share is split.for_shapes({"x": (2, 3, 4)}).device_share is None
    for twice, share in ((True, 1 / 3), (False, 1)):
        assert share_of_request(split, {"x": zeros(2, 3, 4), "twice": np.array(twice)}) == share
    assert (placed(model).device_share, placed(model, "If", "MatMul").device_share) == (1, 0)
