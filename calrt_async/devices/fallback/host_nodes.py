"""Finding the nodes that an application wants on the host, by name or by pattern."""

import difflib
import glob
from collections.abc import Collection, Iterable, Sequence
from fnmatch import fnmatchcase

from calrt_async.core.graph import Graph, Node
from calrt_async.errors import InputError


def name_of(node: Node) -> str:
    """As a placement shows it."""
    return node.name or next(iter(node.outputs), "")


def select(graph: Graph, host_nodes: Iterable[str]) -> frozenset[str]:
    """The outputs of the nodes that are meant. A node in a subgraph stands for the one around it.

    Outputs, unlike nodes and their names, are unique and outlast a rewrite of the graph.
    """
    (texts,) = share_out([graph], host_nodes)
    if not texts:
        return frozenset()
    known = _names(graph)
    meant = {name for text in texts for name in _matching(text, known)}
    return frozenset(
        output
        for node in graph.nodes
        if name_of(node) in meant
        or any(not meant.isdisjoint(_names(body)) for body in node.subgraphs.values())
        for output in filter(None, node.outputs)
    )


def share_out(graphs: Sequence[Graph], host_nodes: Iterable[str]) -> list[list[str]]:
    """For each graph, the names and patterns that match in it. Each must match in some graph."""
    texts = _texts(host_nodes)
    names = [_names(graph) if texts else set() for graph in graphs]
    shares = [[text for text in texts if _matching(text, known)] for known in names]
    if unmatched := [text for text in texts if not any(text in share for share in shares)]:
        faults = "; nor ".join(_with_advice(text, graphs) for text in unmatched)
        raise InputError(f"host_nodes: no node matches {faults}")
    return shares


def find_again(outputs: Collection[str], graph: Graph, simplified: Graph) -> set[Node]:
    """The nodes of `simplified` that do the work of those with these `outputs` in `graph`.

    One that was merged or renamed is known by what its readers now read.
    """
    producers = {name: node for node in simplified.nodes for name in node.outputs if name}
    now = {old.name: new.name for old, new in zip(graph.outputs, simplified.outputs, strict=True)}
    found = set()
    for node in reversed(graph.nodes):
        names = [*node.outputs, *(now.get(name, "") for name in node.outputs)]
        heirs = (producers[name] for name in names if name in producers)
        heir = next((each for each in heirs if each.op_type == node.op_type), None)
        if heir is not None:
            now.update(zip(node.inputs, heir.inputs, strict=False))
            if any(name in outputs for name in node.outputs):
                found.add(heir)
        elif node.inputs and node.outputs and node.outputs[0] in now:  # it passed a value on
            now[node.inputs[0]] = now[node.outputs[0]]
    return found


def _texts(host_nodes: Iterable[str]) -> list[str]:
    if host_nodes is None:
        return []
    is_many = isinstance(host_nodes, Iterable) and not isinstance(host_nodes, str | bytes)
    given = list(host_nodes) if is_many else [host_nodes]
    texts = [text for text in given if isinstance(text, str)]
    if len(texts) < len(given):
        raise InputError(f"host_nodes must be names or patterns of nodes, not {host_nodes!r}")
    return list(dict.fromkeys(texts))


def _names(graph: Graph) -> set[str]:
    return set(map(name_of, graph.walk()))


def _matching(text: str, names: Collection[str]) -> list[str]:
    """The most literal reading that fits, since real names hold stars and brackets too."""
    if text in names:
        return [text]
    for pattern in (text.replace("[", glob.escape("[")), text):
        if found := [name for name in names if fnmatchcase(name, pattern)]:
            return found
    return []


def _with_advice(text: str, graphs: Sequence[Graph]) -> str:
    nodes = [node for graph in graphs for node in graph.walk()]
    names = {name_of(node).lower(): name_of(node) for node in nodes}
    near = [name_of(node) for node in nodes if text in node.outputs]
    near = near or [names[name] for name in difflib.get_close_matches(text.lower(), names)]
    if "," in text and all(_matching(part.strip(), names.values()) for part in text.split(",")):
        return f"{text!r} (give each name by itself, since a comma can be part of one)"
    if near:
        return f"{text!r} (did you mean {' or '.join(map(repr, near))}?)"
    return f"{text!r} (`calrt inspect MODEL --nodes` lists them)"
