"""Attention keeps rows apart, both as it is read and as it is compiled."""

import numpy as np
import pytest

from calrt_async.compiler.draft import Draft, Scope
from calrt_async.compiler.passes import optimise
from calrt_async.compiler.row_independence.facts import BatchAxis, Fact
from calrt_async.compiler.row_independence.proof import follow
from calrt_async.core.tensors import TensorType
from calrt_async.errors import UnsupportedError
from calrt_async.formats.onnx_reader import read_onnx
from calrt_async.ops.registry import OperatorRegistry
from tests.support.differential import assert_same, normal
from tests.support.models import parse_model, run_compiled

FEED = {
    "x": normal(3, 2, 32),
    "past": normal(3, 2, 4, 16),
    "last": np.int32([5, 3, 4]),
    "at": np.int64([[1, 2], [4, 3], [0, 5]]),
    "mask": normal(3, 1, 2, 6),
}
CONSTANTS = {
    "two": np.int32(2),
    "six": np.int32(6),
    "table": normal(9, 8),
    "start": np.int64([1]),
    "shared": normal(2, 6),
}
GROUP_QUERY = "y = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 2"
MULTI_HEAD = "y = com.microsoft.MultiHeadAttention<num_heads = 2"
STANDARD = "y = Attention<q_num_heads = 2, kv_num_heads = 2"


def model_of(body):
    inputs = "float[N,2,32] x, float[N,2,4,16] past, int32[N] last, int64[N,2] at"
    text = f"g ({inputs}, float[N,1,2,6] mask) => (float[N,2,32] y) {{ {body} }}"
    model = parse_model(text, opset=25, **CONSTANTS)
    model.opset_import.add(domain="com.microsoft", version=1)
    return model


def follow_rows(model, compiled):
    operators = OperatorRegistry()
    graph = read_onnx(model, implements=operators.implements).graph
    draft = Draft.of(graph, operators.create, Scope())
    if compiled:
        optimise(draft, disable=())
    rows = [Fact(TensorType(x.dtype, (1, *x.shape[1:])), BatchAxis(0)) for x in FEED.values()]
    return follow(draft, rows)[0]


@pytest.mark.parametrize(
    "body",
    [
        f"{GROUP_QUERY}, do_rotary = 1>(x, x, x, past, past, last, six, table, table, , mask)",
        f"{GROUP_QUERY}, do_rotary = 1>(x, x, x, past, past, last, six, table, table, at)",
        f"{GROUP_QUERY}, local_window_size = 3, sliding_window_cache = 1>"
        "(x, x, x, past, past, last, six)",
        f"{MULTI_HEAD}, unidirectional = 1>(x, x, x, , last, mask, past, past)",
        f"{STANDARD}, is_causal = 1>(x, x, x, shared, past, past)",
        f"{STANDARD}, right_window_size = 1>(x, x, x, mask, past, past)",
        "y = RotaryEmbedding<num_heads = 2>(x, table, table, at)",
        "angles = Gather(table, at)  y = RotaryEmbedding<num_heads = 2>(x, angles, angles)",
        "y = com.microsoft.RotaryEmbedding(x, start, table, table)",
    ],
)
def test_rows_stay_apart(body):
    model = model_of(body)
    assert all(follow_rows(model, compiled).batch == BatchAxis(0) for compiled in (False, True))
    rows = [{name: x[row, None] for name, x in FEED.items()} for row in range(3)]
    alone = np.concatenate([run_compiled(model, row)[0] for row in rows])
    assert_same(run_compiled(model, FEED), [alone])


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    "body",
    [
        f"{GROUP_QUERY}, do_rotary = 1>(x, x, x, , , last, two, table, table, at)",
        "first = Cast<to = 7>(last)  y = com.microsoft.RotaryEmbedding(x, first, table, table)",
        f"by_key = Cast<to = 1>(last)  {STANDARD}>(x, x, x, by_key)",
    ],
)
def test_rows_that_meet_are_refused(body, compiled):
    with pytest.raises(UnsupportedError, match="cannot be batched"):
        follow_rows(model_of(body), compiled)
