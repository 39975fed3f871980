"""Comparing a device with a reference layer by layer, to find where an error comes from."""

from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import attrs

from calrt_async.bench.deviation import Deviation, deviation, worst
from calrt_async.bench.effects import Effect, Progress, Subject, measure_effects
from calrt_async.core.graph import Graph, Node
from calrt_async.errors import InputError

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
    device_share: float | None
    ranking: tuple[Effect, ...]
    """Empty if no output is over the threshold."""
    layers: tuple[LayerError, ...]
    """The error that has built up in each tensor, which does not show where it came from."""
    layers_device_share: float | None
    first_over_threshold: str | None
    """This and the next name a layer's tensor."""
    largest_rise: str | None


def compare(
    subjects: Sequence[Subject],
    reference: Subject,
    *,
    patterns: Sequence[str],
    host_nodes: Sequence[str],
    threshold: float,
    show: Progress,
) -> Iterator[Comparison]:
    graph = reference.source.graph
    tensors = _select_layers(graph, patterns)
    if patterns and not tensors:
        raise InputError(f"no operator, node or tensor of the model matches {list(patterns)}")

    def is_wanted(node: Node) -> bool:
        return not patterns or any(_matches(patterns, tensor, node) for tensor in node.outputs)

    expected, expected_layers = reference.run().outputs, reference.run(expose=tensors).outputs
    for subject in subjects:
        show(f"Running on {subject.device}")
        ordinary = subject.run(host_nodes)
        outputs = {name: deviation(y, expected[name]) for name, y in ordinary.outputs.items()}
        ranking = []
        if worst(outputs.values()).severity > threshold:
            ranking = measure_effects(subject, reference, ordinary.placement, show, is_wanted)
        show(f"Reading each tensor on {subject.device}")
        exposed = subject.run(host_nodes, tensors)
        layers = tuple(_layer_errors(graph, exposed.outputs, expected_layers))
        over = [layer.tensor for layer in layers if layer.error.severity > threshold]
        rises = {layer.tensor: layer.added for layer in layers if layer.added and layer.added > 0}
        yield Comparison(
            device=ordinary.outputs.device,
            outputs=outputs,
            device_share=ordinary.device_share,
            ranking=tuple(ranking),
            layers=layers,
            layers_device_share=exposed.device_share,
            first_over_threshold=next(iter(over), None),
            largest_rise=max(rises, key=rises.__getitem__, default=None),
        )


def _select_layers(graph: Graph, patterns: Sequence[str]) -> list[str]:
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
