"""The form of a model in which some of its initializers are inputs, for requests that feed them."""

from collections.abc import Collection
from functools import partial

import attrs

from calrt_async.core.graph import Graph, ModelSource
from calrt_async.formats.onnx_writer import export_onnx
from calrt_async.ops.registry import OperatorRegistry


def with_inputs(
    source: ModelSource, names: Collection[str], operators: OperatorRegistry
) -> ModelSource:
    """The named initializers follow the other inputs, in the order of `source.overridable`."""
    graph, fed = source.graph, [info for info in source.overridable if info.name in names]
    # The reader inferred shapes from the initializers' own shapes and values.
    stale = {info.name for info in fed if info.shape != graph.constants[info.name].shape}
    for node in graph.walk():
        cls = operators.find(node.domain, node.op_type, node.opset)
        deciding = range(len(node.inputs)) if cls is None else cls.static_inputs
        stale.update(x for i, x in enumerate(node.inputs) if i in deciding and x in names)
    graph = _without_shapes(graph, stale)
    graph = attrs.evolve(
        graph,
        inputs=(*graph.inputs, *fed),
        constants={name: x for name, x in graph.constants.items() if name not in names},
        types={**graph.types, **{info.name: info for info in fed}},
    )
    return attrs.evolve(source, graph=graph, overridable=(), original=partial(export_onnx, graph))


def _without_shapes(graph: Graph, stale: set[str]) -> Graph:
    """Forget the shapes of the `stale` values and of all that follows, which is added to them."""
    nodes = []
    for node in graph.nodes:
        if stale.isdisjoint(node.reads):
            nodes.append(node)
            continue
        bodies = {key: _without_shapes(body, stale) for key, body in node.subgraphs.items()}
        nodes.append(attrs.evolve(node, attributes={**node.attributes, **bodies}))
        stale.update(filter(None, node.outputs))
    types = {n: attrs.evolve(x, shape=None) if n in stale else x for n, x in graph.types.items()}
    outputs = tuple(attrs.evolve(y, shape=None) if y.name in stale else y for y in graph.outputs)
    return attrs.evolve(graph, nodes=tuple(nodes), types=types, outputs=outputs)
