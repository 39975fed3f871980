"""Comparing a device with a reference layer by layer, to find where an error comes from."""

from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import attrs

from calrt_async import Outputs, Runtime
from calrt_async.bench.deviation import Deviation, deviation
from calrt_async.bench.workload import Workload
from calrt_async.core.arguments import Precision
from calrt_async.core.graph import Graph, Node

_READS_ONLY_SHAPES = frozenset({"Shape", "Size"})


@attrs.frozen(kw_only=True)
class LayerError:
    tensor: str
    node: str
    op_type: str
    error: Deviation
    added: float | None
    """The relative error, less the largest that the layer was given. None with a mismatch."""


@attrs.frozen(kw_only=True)
class Comparison:
    device: str
    outputs: dict[str, Deviation]
    """From an ordinary run. Reading every layer prevents fusion, which can change the error."""
    layers: tuple[LayerError, ...]
    first_over_threshold: str | None
    """This and the next name a layer's tensor."""
    largest_rise: str | None


@attrs.frozen
class Observation:
    """One device's answers: of the model as it is, and with its layers as further outputs."""

    outputs: Outputs
    layers: Outputs


def select_layers(graph: Graph, patterns: Sequence[str] = ()) -> list[str]:
    """Tensors that depend on the input data, and that match a pattern if there are any."""
    # An output that nothing reads, such as MaxPool's indices, could force a node off its device.
    used = {name for node in graph.nodes for name in node.reads}
    used.update(info.name for info in graph.outputs)
    return [
        tensor
        for node in _data_nodes(graph)
        for tensor in node.outputs
        if tensor in used and (not patterns or _matches(patterns, tensor, node))
    ]


def observe(
    runtime: Runtime,
    workload: Workload,
    device: str,
    layers: Sequence[str],
    precision: Precision = "float32",
    host_nodes: Sequence[str] = (),
) -> Observation:
    def run(expose: Sequence[str]) -> Outputs:
        model = runtime.load_sync(
            workload.path,
            name=workload.name,
            device=device,
            expose=expose,
            precision=precision,
            host_nodes=host_nodes,
        )
        try:
            return model.infer_sync(workload.feed)
        finally:
            model.unload(cancel=True).result()

    return Observation(run(()), run(layers))


def compare(graph: Graph, got: Observation, expected: Observation, threshold: float) -> Comparison:
    layers = tuple(_layer_errors(graph, got.layers, expected.layers))
    over = [layer.tensor for layer in layers if layer.error.severity > threshold]
    rises = {layer.tensor: layer.added for layer in layers if layer.added and layer.added > 0}
    return Comparison(
        device=got.outputs.device,
        outputs={name: deviation(y, expected.outputs[name]) for name, y in got.outputs.items()},
        layers=layers,
        first_over_threshold=next(iter(over), None),
        largest_rise=max(rises, key=lambda tensor: rises[tensor], default=None),
    )


def _layer_errors(
    graph: Graph, got: Mapping[str, Any], expected: Mapping[str, Any]
) -> Iterator[LayerError]:
    # A tensor that was not read passes on the error of what it was computed from.
    carried: dict[str, float] = {}
    for node in _data_nodes(graph):
        given = max((carried.get(name, 0.0) for name in node.reads), default=0.0)
        for tensor in node.outputs:
            carried[tensor] = given
            if tensor not in got:
                continue
            error = deviation(got[tensor], expected[tensor])
            added = None
            if error.relative is not None:
                carried[tensor], added = error.relative, error.relative - given
            yield LayerError(
                tensor=tensor, node=node.name, op_type=node.op_type, error=error, added=added
            )


def _data_nodes(graph: Graph) -> Iterator[Node]:
    """The nodes that compute on the inputs, and not just on weights or shapes."""
    data = {info.name for info in graph.inputs}
    for node in graph.nodes:
        if node.op_type not in _READS_ONLY_SHAPES and not data.isdisjoint(node.reads):
            data.update(node.outputs)
            yield node


def _matches(patterns: Sequence[str], tensor: str, node: Node) -> bool:
    return any(
        text == pattern or fnmatchcase(text.lower(), pattern.lower())
        for pattern in patterns
        for text in (tensor, node.name, node.op_type)
    )
