"""Putting ONNX nodes in running order, which files do not always keep."""

from collections.abc import Collection, Iterator, Sequence

import onnx

from calrt_async.core.limits import MAX_NESTING
from calrt_async.errors import ModelError


def describe(node: onnx.NodeProto) -> str:
    return f"{node.op_type} node {node.name or next(iter(node.output), '')!r}"


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.type == onnx.AttributeProto.GRAPH:
            yield attribute.g


def given_names(graph: onnx.GraphProto) -> set[str]:
    """The values that a graph has before any of its nodes runs."""
    names = {value.name for value in graph.input}
    names.update(tensor.name for tensor in graph.initializer)
    names.update(tensor.values.name for tensor in graph.sparse_initializer)
    return names


def running_order(nodes: Sequence[onnx.NodeProto], given: Collection[str]) -> list[onnx.NodeProto]:
    """Each node after those that it reads from, and otherwise in the order of the file."""
    nodes = list(nodes)
    producers: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in producers or name in given:
                raise ModelError(f"{describe(node)} defines {name!r}, which is already defined")
            producers[name] = index

    def needs(index: int) -> Iterator[int]:
        return (producers[name] for name in _reads(nodes[index], 0) if name in producers)

    # Depth first, with a stack of its own: a chain of nodes can be far longer than Python's.
    placed: dict[int, None] = {}
    for root in range(len(nodes)):
        path = {} if root in placed else {root: needs(root)}
        while path:
            index = next(reversed(path))
            need = next((need for need in path[index] if need not in placed), None)
            if need is None:
                placed[path.popitem()[0]] = None
            elif need in path:
                raise ModelError(f"the graph has a cycle through {describe(nodes[need])}")
            else:
                path[need] = needs(need)
    return [nodes[index] for index in placed]


def _reads(node: onnx.NodeProto, nesting: int) -> list[str]:
    names = list(node.input)
    for graph in subgraphs(node):
        if nesting >= MAX_NESTING:
            raise ModelError(f"subgraphs are nested more than {MAX_NESTING} deep")
        own = given_names(graph).union(*(inner.output for inner in graph.node))
        read = [name for inner in graph.node for name in _reads(inner, nesting + 1)]
        read += [value.name for value in graph.output]
        names += [name for name in read if name not in own]
    return names
