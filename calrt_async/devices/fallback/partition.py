"""Cutting a graph into parts that run in turn on a device and on the host."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

import attrs

from calrt_async.core.graph import Graph, Node
from calrt_async.core.tensors import TensorInfo


@attrs.frozen
class Part:
    graph: Graph
    on_host: bool


def partition(graph: Graph, on_host: Collection[Node]) -> list[Part]:
    """The fewest parts that keep `on_host` apart from the other nodes, in running order.

    Nodes are reordered, so that parallel branches share their trips to the device. Those with
    slack can go early or late; whichever moves fewer tensors is taken.
    """
    producers = {name: node for node in graph.nodes for name in node.outputs}
    before: dict[Node, list[Node]] = defaultdict(list)
    after: dict[Node, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        for producer in (producers[name] for name in node.reads if name in producers):
            before[node].append(producer)
            after[producer].append(node)
    early = _number_stages(graph.nodes, before, on_host)
    from_end = _number_stages(reversed(graph.nodes), after, on_host)
    late = {node: -stage for node, stage in from_end.items()}
    return min(_cut(graph, early), _cut(graph, late), key=count_crossings)


def count_crossings(parts: Sequence[Part]) -> int:
    on_device = [part.graph for part in parts if not part.on_host]
    return sum(len(graph.inputs) + len(graph.outputs) for graph in on_device)


def _number_stages(
    nodes: Iterable[Node], waits_for: Mapping[Node, list[Node]], on_host: Collection[Node]
) -> dict[Node, int]:
    """Give each node the first stage open to it. The host has the even stages."""
    stages: dict[Node, int] = {}
    for node in nodes:
        stage = max((stages[other] for other in waits_for[node]), default=0)
        stages[node] = stage if (stage % 2 == 0) == (node in on_host) else stage + 1
    return stages


def _cut(graph: Graph, stages: Mapping[Node, int]) -> list[Part]:
    members: dict[int, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        members[stages[node]].append(node)
    inferred = {**graph.types, **{x.name: x for x in graph.inputs}}
    outputs = {y.name: y for y in graph.outputs if y.dtype is not None}
    declared = inferred | outputs
    # An output's declared sizes may be stale, and a part that reads it would insist on them.
    readable = outputs | inferred

    def describe(names: Iterable[str], known: Mapping[str, TensorInfo]) -> tuple[TensorInfo, ...]:
        return tuple(known.get(name) or TensorInfo(name, None, None) for name in names)

    parts = []
    needed_later = {info.name for info in graph.outputs}
    for stage in sorted(members, reverse=True):
        nodes = members[stage]
        made = dict.fromkeys(name for node in nodes for name in node.outputs if name)
        read = dict.fromkeys(name for node in nodes for name in node.reads if name not in made)
        piece = Graph(
            inputs=describe((name for name in read if name not in graph.constants), readable),
            outputs=describe((name for name in made if name in needed_later), declared),
            nodes=tuple(nodes),
            constants={name: graph.constants[name] for name in read if name in graph.constants},
            types={name: declared[name] for name in (*read, *made) if name in declared},
            name=graph.name,
        )
        parts.append(Part(piece, on_host=stage % 2 == 0))
        needed_later.update(read)
    return parts[::-1]
