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
    weights = _stored_weights(graph, on_host)
    nodes = [node for node in graph.nodes if weights.keys().isdisjoint(node.outputs)]
    producers = {name: node for node in nodes for name in node.outputs}
    before: dict[Node, list[Node]] = defaultdict(list)
    after: dict[Node, list[Node]] = defaultdict(list)
    for node in nodes:
        for producer in (producers[name] for name in node.reads if name in producers):
            before[node].append(producer)
            after[producer].append(node)
    early = _number_stages(nodes, before, on_host)
    from_end = _number_stages(reversed(nodes), after, on_host)
    late = {node: -stage for node, stage in from_end.items()}
    return min(_cut(graph, early, weights), _cut(graph, late, weights), key=count_crossings)


def _stored_weights(graph: Graph, on_host: Collection[Node]) -> dict[str, Node]:
    """Weights that are stored as codes never cross: each part that reads one gets its nodes."""
    on_device = {name for node in graph.nodes if node not in on_host for name in node.reads}
    weights: dict[str, Node] = {}
    for node in graph.nodes:
        moves = node.op_type in ("Transpose", "Reshape") and node.inputs[0] in weights
        if (
            (moves or node.op_type == "DequantizeLinear")
            and not node.domain
            and all(name in graph.constants or name in weights for name in node.reads)
            and not (node in on_host and node.outputs[0] in on_device)
        ):
            weights[node.outputs[0]] = node
    return weights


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


def _cut(graph: Graph, stages: Mapping[Node, int], weights: Mapping[str, Node]) -> list[Part]:
    members: dict[int, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if node in stages:
            members[stages[node]].append(node)
    if shown := [weights[y.name] for y in graph.outputs if y.name in weights]:
        members[min(members, default=0) // 2 * 2][:0] = shown  # on the host, first of all

    def with_weights(node: Node) -> list[Node]:
        makers = (weights[name] for name in node.reads if name in weights)
        return [*(each for maker in makers for each in with_weights(maker)), node]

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
        own = [name for node in members[stage] for name in node.outputs if name]
        nodes = dict.fromkeys(each for node in members[stage] for each in with_weights(node))
        made = dict.fromkeys(name for node in nodes for name in node.outputs if name)
        read = dict.fromkeys(name for node in nodes for name in node.reads if name not in made)
        piece = Graph(
            inputs=describe((name for name in read if name not in graph.constants), readable),
            outputs=describe(
                (name for name in dict.fromkeys(own) if name in needed_later), declared
            ),
            nodes=tuple(nodes),
            constants={name: graph.constants[name] for name in read if name in graph.constants},
            types={name: declared[name] for name in (*read, *made) if name in declared},
            name=graph.name,
        )
        parts.append(Part(piece, on_host=stage % 2 == 0))
        needed_later.update(read)
    return parts[::-1]
