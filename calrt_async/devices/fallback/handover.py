"""What a backend that refuses nodes is given: the graph to judge, and then each of its parts."""

from collections import Counter
from contextlib import suppress
from functools import partial

import attrs

from calrt_async.backend.types import LoadOptions
from calrt_async.compiler.portable import propagate_types, simplify
from calrt_async.core.graph import Graph, ModelSource, Node
from calrt_async.core.tensors import TensorInfo, TensorType
from calrt_async.devices.device_part import DevicePart
from calrt_async.devices.fallback.host_nodes import name_of
from calrt_async.devices.open_device import OpenDevice
from calrt_async.errors import CalrtError, UnsupportedError
from calrt_async.ops.registry import OperatorRegistry

_TRIAL_SIZES = (1, 64)  # the second is for models that pool or stride


def prepare(graph: Graph, operators: OperatorRegistry) -> Graph:
    """The graph that a backend is asked about, and that is then cut into parts."""
    return _with_dtypes(_without_renaming(simplify(graph, operators), operators), operators)


def configure_part(
    device: OpenDevice, source: ModelSource, graph: Graph, options: LoadOptions, *, whole: bool
) -> DevicePart:
    """A part that is the `whole` model keeps the ONNX that was saved; any other gets new ONNX."""
    piece = attrs.evolve(source, graph=graph, csrs=())
    if whole and source.original and _signature(graph) == _signature(source.graph):
        with suppress(UnsupportedError):  # it may lack a node that was folded away before it judged
            return DevicePart(device, piece, options)
    return DevicePart(device, attrs.evolve(piece, original=partial(_as_onnx, graph)), options)


def _signature(graph: Graph) -> tuple[set[str], set[str]]:
    return {x.name for x in graph.inputs}, {y.name for y in graph.outputs}


def _as_onnx(graph: Graph) -> bytes | str:
    from calrt_async.formats.onnx_writer import export_onnx  # importing onnx is slow

    return export_onnx(graph)


def _without_renaming(graph: Graph, operators: OperatorRegistry) -> Graph:
    """Drop the Identity nodes that only name an output, so that no backend has to run them."""
    read = {name for node in graph.nodes for name in node.reads}
    aliases = {
        node.outputs[0]: node.inputs[0]
        for node in graph.nodes
        if (node.domain, node.op_type) == ("", "Identity")
        and node.outputs[0] not in read
        and not operators.is_custom(node)
    }
    nodes = [node for node in graph.nodes if aliases.keys().isdisjoint(node.outputs)]
    # Where it can, the node that computes an output takes over its name.
    uses = Counter(aliases.get(y.name, y.name) for y in graph.outputs)
    free = {name for node in nodes for name in node.outputs if uses[name] == 1}
    free -= {name for node in nodes for body in node.subgraphs.values() for name in body.captures}
    new_names = {value: output for output, value in aliases.items() if value in free}
    aliases = {output: value for output, value in aliases.items() if value not in new_names}

    def renamed(names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(new_names.get(name, name) for name in names)

    def rewired(node: Node) -> Node:
        # A node without a name still goes by the output that it has in the file.
        name = node.name if new_names.keys().isdisjoint(node.outputs) else name_of(node)
        return attrs.evolve(
            node, inputs=renamed(node.inputs), outputs=renamed(node.outputs), name=name
        )

    types = dict(graph.types)
    for old, new in new_names.items():
        if old in types:
            types[new] = attrs.evolve(types.pop(old), name=new)
    return attrs.evolve(
        graph,
        nodes=tuple(map(rewired, nodes)),
        outputs=tuple(attrs.evolve(y, name=aliases.get(y.name, y.name)) for y in graph.outputs),
        types=types,
    )


def _with_dtypes(graph: Graph, operators: OperatorRegistry) -> Graph:
    """Find the dtypes that ONNX could not infer, as after a custom operator, by trying shapes."""
    declared = {**graph.types, **{y.name: y for y in graph.outputs if y.dtype is not None}}
    made = {name for node in graph.nodes for name in node.outputs if name}
    gaps = {name for name in made if name not in declared or declared[name].dtype is None}
    if not gaps or any(x.dtype is None or x.sequence or x.optional for x in graph.inputs):
        return graph
    for size in _TRIAL_SIZES:
        inputs = [
            TensorType(x.dtype, tuple(n if isinstance(n, int) else size for n in x.shape or ()))
            for x in graph.inputs
            if x.dtype is not None
        ]
        with suppress(CalrtError):
            found = propagate_types(graph, inputs, operators)
            filled = {name: TensorInfo(name, found[name].dtype, None) for name in gaps & set(found)}
            return attrs.evolve(graph, types={**graph.types, **filled})
    return graph
