"""Cutting a model into layers, each of which can be loaded and run by itself."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import attrs
import numpy as np

from calrt_async.core.graph import Graph, ModelSource, Node
from calrt_async.core.tensors import TensorInfo
from calrt_async.devices.fallback.host_nodes import name_of
from calrt_async.devices.placement import HOST, NodePlacement
from calrt_async.formats.onnx_writer import export_onnx

# What devices commonly run within the product before it, so that it has no error of its own.
_FUSIBLE = frozenset(
    {"Add", "Sub", "Mul", "Div", "BatchNormalization", "Relu", "LeakyRelu", "Clip"}
    | {"QuantizeLinear", "DequantizeLinear"}
)


@attrs.define(eq=False, kw_only=True)
class Piece:
    """A product with what is fused into it, another node of the device, or nodes of the host."""

    nodes: list[Node]
    on_device: bool
    macs: int | None
    """Of the first node."""
    setup: list[Node] = attrs.field(factory=list)
    """What computes its weights."""
    inputs: list[str] = attrs.field(factory=list)
    outputs: list[str] = attrs.field(factory=list)

    def as_model(self, graph: Graph, values: Mapping[str, Any]) -> ModelSource:
        """For inputs of the very types that they have among the `values`."""
        nodes = (*self.setup, *self.nodes)
        names = {name for node in nodes for name in (*node.reads, *node.outputs)}
        types = {name: graph.types[name] for name in names if name in graph.types}
        types |= {info.name: info for info in graph.inputs if info.name in names}

        def describe(name: str) -> TensorInfo:
            info, value = types.get(name) or TensorInfo(name, None, None), values.get(name)
            if isinstance(value, np.ndarray) and not info.optional:
                return TensorInfo(name, value.dtype, value.shape)
            return info

        piece = Graph(
            inputs=tuple(map(describe, self.inputs)),
            outputs=tuple(map(describe, self.outputs)),
            nodes=nodes,
            constants={name: graph.constants[name] for name in names if name in graph.constants},
            types=types,
            name=graph.name,
        )
        return ModelSource(name_of(self.nodes[0]), piece, original=partial(export_onnx, piece))


def cut(graph: Graph, placement: Sequence[NodePlacement]) -> list[Piece]:
    """The pieces in running order. Nodes that see no input are in each piece that needs them."""
    by_outputs = {place.outputs: place for place in placement}
    by_name = {place.name: place for place in placement}
    pieces: list[Piece] = []
    made_in = {info.name: -1 for info in graph.inputs}
    setup: dict[str, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        needs = [each for name in node.reads for each in setup[name]]
        sources = [made_in[name] for name in node.reads if name in made_in]
        if not sources:
            setup.update({name: [*dict.fromkeys(needs), node] for name in node.outputs})
            continue
        place = by_outputs.get(node.outputs) or by_name.get(name_of(node))
        on_device, macs = (place.device != HOST, place.macs) if place else (False, 0)
        index = max(sources)  # Joining any earlier piece would break the running order.
        if index < 0 or not _joins(pieces[index], node, on_device):
            index = len(pieces)
            pieces.append(Piece(nodes=[], on_device=on_device, macs=macs))
        piece = pieces[index]
        piece.nodes.append(node)
        piece.setup = list(dict.fromkeys([*piece.setup, *needs]))
        outside = (name for name in node.reads if made_in.get(name, index) != index)
        piece.inputs = list(dict.fromkeys([*piece.inputs, *outside]))
        made_in.update(dict.fromkeys(filter(None, node.outputs), index))

    wanted = [name for piece in pieces for name in piece.inputs]
    for name in dict.fromkeys([*wanted, *(info.name for info in graph.outputs)]):
        if made_in.get(name, -1) >= 0:
            pieces[made_in[name]].outputs.append(name)
    return [piece for piece in pieces if piece.outputs]


def _joins(piece: Piece, node: Node, on_device: bool) -> bool:
    if not on_device:
        return not piece.on_device
    return piece.on_device and piece.macs != 0 and node.op_type in _FUSIBLE
