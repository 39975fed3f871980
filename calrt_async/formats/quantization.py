"""Finding the scale and zero point of a graph's quantized inputs and outputs."""

from collections import defaultdict
from collections.abc import Mapping

import attrs
import numpy as np

from calrt_async.core.graph import Graph, Node
from calrt_async.core.tensors import Quantization, TensorInfo

# Where an operator's inputs hold the scale of what it returns, and of the inputs that it takes
# quantized. The zero point always follows the scale.
_OUTPUT_SCALE = {"QuantizeLinear": 1, "QLinearConv": 6, "QLinearMatMul": 6}
_QUANTIZED_INPUTS = {"DequantizeLinear": (0,), "QLinearConv": (0,), "QLinearMatMul": (0, 3)}

# These move the elements of their first input about, so a scale for the whole tensor still holds.
_MOVES = frozenset({"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"})


def with_quantization(graph: Graph) -> Graph:
    """The graph, with `quantization` set on the inputs and outputs that have constant scales."""
    nodes = [node for node in graph.nodes if not node.domain and node.inputs and node.outputs]
    stated: dict[str, set[Quantization | None]] = defaultdict(set)
    for node in nodes:
        if node.op_type in _OUTPUT_SCALE:
            stated[node.outputs[0]].add(_read(node, _OUTPUT_SCALE[node.op_type], graph.constants))
        for index in _QUANTIZED_INPUTS.get(node.op_type, ()):
            if index < len(node.inputs):
                stated[node.inputs[index]].add(_read(node, index + 1, graph.constants))
    if not stated:
        return graph

    moves = [(node.inputs[0], node.outputs[0]) for node in nodes if node.op_type in _MOVES]
    for source, target in [*moves, *((after, before) for before, after in reversed(moves))]:
        stated[target] |= {found for found in stated[source] if found and found.axis is None}

    def described(info: TensorInfo) -> TensorInfo:
        # Readers that disagree about a tensor leave it with no one meaning.
        found = stated[info.name]
        return attrs.evolve(info, quantization=next(iter(found))) if len(found) == 1 else info

    inputs, outputs = tuple(map(described, graph.inputs)), tuple(map(described, graph.outputs))
    return attrs.evolve(graph, inputs=inputs, outputs=outputs)


def _read(node: Node, index: int, constants: Mapping[str, np.ndarray]) -> Quantization | None:
    scale_name, zero_name, *_ = (*node.inputs[index:], "", "")
    scale = constants.get(scale_name)
    if scale is None or scale.ndim > 1 or node.attributes.get("block_size"):
        return None
    zero_point = constants.get(zero_name) if zero_name else np.zeros(scale.shape, np.int64)
    if zero_point is None or zero_point.size != scale.size:
        return None
    if "float" not in scale.dtype.name or "int" not in zero_point.dtype.name:
        return None
    axis = None
    if scale.size != 1:
        if node.op_type.startswith("QLinear"):
            return None
        axis = node.attributes.get("axis", 1)
        if not isinstance(axis, int):
            return None
    scales = tuple(scale.astype(np.float64).ravel().tolist())
    return Quantization(scales, tuple(zero_point.astype(np.int64).ravel().tolist()), axis)
