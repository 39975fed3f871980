"""The types that cross into and out of the subgraphs of If, Loop, Scan and SequenceMap."""

from collections.abc import Sequence

import attrs
import numpy as np

from calrt_async.core.graph import Node
from calrt_async.core.tensors import TensorInfo

_ITERATION = TensorInfo("", np.dtype(np.int64), ())
_CONDITION = TensorInfo("", np.dtype(np.bool_), None)


def body_input_types(
    op_type: str, opset: int, inputs: Sequence[TensorInfo | None]
) -> list[TensorInfo | None]:
    """What a node passes to its body, leaving out the shapes that may change between calls."""
    shapeless = [info and attrs.evolve(info, shape=None, quantization=None) for info in inputs]
    if op_type == "Loop":
        return [_ITERATION, _CONDITION, *shapeless[2:]]
    if op_type == "Scan":
        return shapeless[1:] if opset < 9 else shapeless
    if op_type == "SequenceMap":
        return [info and attrs.evolve(info, sequence=False) for info in shapeless]
    return []


def output_types(node: Node) -> list[TensorInfo | None]:
    """What a node returns, from what was inferred inside its subgraphs."""
    results = [
        [graph.types.get(info.name) for info in graph.outputs] for graph in node.subgraphs.values()
    ]
    if node.op_type == "If" and len(results) == 2:
        return [_either(first, second) for first, second in zip(*results, strict=False)]
    shapeless = [info and attrs.evolve(info, shape=None) for info in results[0]]
    if node.op_type == "Loop":
        return shapeless[1:]
    if node.op_type == "Scan":
        return shapeless
    if node.op_type == "SequenceMap":
        return [info and attrs.evolve(info, sequence=True) for info in shapeless]
    return []


def _either(first: TensorInfo | None, second: TensorInfo | None) -> TensorInfo | None:
    if first is None or second is None:
        return None
    if (first.dtype, first.sequence) != (second.dtype, second.sequence):
        return None
    shape = None
    if first.shape is not None and second.shape is not None:
        pairs = zip(first.shape, second.shape, strict=False)
        if len(first.shape) == len(second.shape):
            shape = tuple(a if a == b else None for a, b in pairs)
    return attrs.evolve(first, shape=shape, optional=first.optional or second.optional)
