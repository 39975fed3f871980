"""Turning a graph into fused layers, and choosing what to leave to the host."""

from collections import defaultdict
from typing import NamedTuple

from calrt_async.backend import Graph, Node
from calrt_zynqmp.lowering.constants import Constants
from calrt_zynqmp.lowering.convolutions import Convolution
from calrt_zynqmp.lowering.encodings import KEEP_CODES, Encoding, find_encodings
from calrt_zynqmp.lowering.layers import Copy, Layer
from calrt_zynqmp.lowering.quantized_rules import lower
from calrt_zynqmp.lowering.site import Refusal, Site

_NOT_WORTH_IT = "it is too little work to cross to the FPGA for, beside a node on the host"


class Lowered(NamedTuple):
    layers: list[Layer]
    """In running order."""
    refused: dict[Node, str]
    encodings: dict[str, Encoding]
    """Of the values that are codes to the host."""


def lower_part(graph: Graph, filter_cap: int) -> Lowered:
    """The layers as they will run."""
    lowered = _build_layers(graph, Constants(graph), filter_cap, is_part=True)
    _spare_lower_bounds(lowered.layers)
    _keep_codes(graph, lowered)
    results = {info.name for info in graph.outputs}
    layers = []
    sources: dict[str, str] = {}
    for layer in lowered.layers:
        layer.inputs = tuple(sources.get(name, name) for name in layer.inputs)
        if type(layer) is Copy and layer.is_linear and layer.output not in results:
            sources[layer.output] = layer.inputs[0]  # its readers can do without it
        else:
            layers.append(layer)
    return lowered._replace(layers=layers)


def _keep_codes(graph: Graph, lowered: Lowered) -> None:
    """A convolution multiplies the model's own codes, where there are any."""
    grids = dict(lowered.encodings)
    for node in graph.nodes:
        keeps = node.op_type in KEEP_CODES - {"Concat"} or node.op_type == "DequantizeLinear"
        if keeps and node.inputs[0] in grids:
            grids[node.outputs[0]] = grids[node.inputs[0]]
    for layer in lowered.layers:
        if isinstance(layer, Convolution):
            layer.keep_filter_codes()
        grid = grids.get(layer.inputs[0])
        if type(layer) is Convolution and grid is not None and isinstance(grid.zero, int):
            layer.round_input_as(grid)


def _spare_lower_bounds(layers: list[Layer]) -> None:
    """A range from zero up is the ReLU flag, and what cannot be negative needs no lower bound."""
    unsigned: set[str] = set()
    for layer in layers:
        from_zero = layer.bounds is not None and layer.bounds.low == 0
        if from_zero and layer.rectifies and layer.negative_slope is None:
            layer.negative_slope = 0.0
        kept = layer.keeps_sign and unsigned.issuperset(layer.inputs)
        if (kept or layer.negative_slope == 0) and layer.bounds is not None:
            layer.bounds = layer.bounds.from_above_only()
        if kept or layer.negative_slope == 0 or from_zero:
            unsigned.add(layer.output)


def _build_layers(graph: Graph, constants: Constants, filter_cap: int, *, is_part: bool) -> Lowered:
    types = {**graph.types, **{info.name: info for info in graph.inputs}}
    encodings = find_encodings(graph, constants, types, is_part=is_part)
    readers = _find_readers(graph)
    results = {info.name for info in graph.outputs}
    layers: list[Layer] = []
    refused = {}
    fusible: dict[str, Layer] = {}
    for node in graph.nodes:
        if any(name in constants.makers for name in node.outputs):
            continue
        try:
            layer = lower(Site(node, constants, types, filter_cap), encodings)
        except Refusal as refusal:
            refused[node] = str(refusal)
            continue
        if isinstance(layer, Convolution) and node.inputs[1] in constants.makers:
            layer.filter_steps = constants.scales_of(node.inputs[1])
        leader = fusible.pop(layer.inputs[0], None)
        if leader is not None and leader.absorb(layer):
            leader.nodes.append(node)
            layer = leader
        else:
            layers.append(layer)
        if len(readers[layer.output]) == 1 and layer.output not in results:
            fusible[layer.output] = layer
    return Lowered(layers, refused, encodings)


def refuse_nodes(graph: Graph, filter_cap: int) -> dict[Node, str]:
    """What the FPGA cannot run, and the light layers around it that would only add crossings."""
    constants = Constants(graph)
    layers, refused, _ = _build_layers(graph, constants, filter_cap, is_part=False)
    readers = _find_readers(graph)
    producers = {name: node for node in graph.nodes for name in node.outputs}
    results = {info.name for info in graph.outputs}
    layer_of = {node: layer for layer in layers for node in layer.nodes}

    def crossings(names: set[str], moved: list[Node]) -> int:
        """How many of these values would be needed on both sides, with `moved` on the host."""
        count = 0
        for name in names:
            ends = [producers.get(name), *readers[name], *([None] if name in results else [])]
            count += len({end is None or end in refused or end in moved for end in ends}) > 1
        return count

    pending = layers[::-1]
    while pending:
        layer = pending.pop()
        if not layer.light or layer.nodes[0] in refused:
            continue
        names = {*layer.inputs, layer.output}
        sources = [producers[name] for name in layer.inputs if name in producers]
        neighbours = [*sources, *(node for name in names for node in readers[name])]
        if not any(node in refused for node in neighbours):
            continue
        saved = crossings(names, []) - crossings(names, layer.nodes)
        # At a tie, finishing a run of host work there costs nothing, and may free the next layer.
        if saved > 0 or (saved == 0 and sources and all(node in refused for node in sources)):
            refused |= dict.fromkeys(layer.nodes, _NOT_WORTH_IT)
            pending += [layer_of[node] for node in neighbours if node not in refused]
    for name, node in reversed(constants.makers.items()):
        if all(reader in refused for reader in readers[name]):
            refused[node] = "only the host reads these weights"
    return refused


def _find_readers(graph: Graph) -> dict[str, list[Node]]:
    readers = defaultdict(list)
    for node in graph.nodes:
        for name in node.reads:
            readers[name].append(node)
    return readers
