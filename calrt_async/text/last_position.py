"""Rewrites a decoder to give the logits of its last position alone.

Nothing reads the others, and their product with the vocabulary is a model's largest. So a slice
moves back from the logits, over every node that treats positions apart, and usually ends up just
after the last attention. Positions are the second axis from the end throughout.
"""

from collections.abc import Callable, Iterable
from functools import partial

import attrs
import numpy as np

from calrt_async.core.graph import Graph, ModelSource, Node
from calrt_async.core.tensors import Dimension, TensorInfo

_FLOAT = 1  # ONNX's code for it
_CONTRIB = "com.microsoft"
_ELEMENT_WISE = {
    *("Add", "Cast", "Clip", "Div", "Erf", "Gelu", "Identity", "Mul", "Neg", "Pow", "Reciprocal"),
    *("Relu", "Sigmoid", "Sqrt", "Sub", "Tanh", "Where"),
}
_NORMALIZATIONS = {"LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"}

Shapes = Callable[[str], tuple[Dimension, ...] | None]


def with_last_logits(source: ModelSource, logits: str) -> ModelSource:
    """They also become float32, on which numpy is many times quicker than on halves."""
    graph = source.graph
    (info,) = [each for each in graph.outputs if each.name == logits]
    if info.shape is not None and len(info.shape) == 3 and info.shape[1] != 1:
        graph = _sliced(graph, logits)
    if info.dtype not in (None, np.float32):
        graph = _widened(graph, logits)
    if graph is source.graph:
        return source
    return attrs.evolve(source, graph=graph, original=partial(_as_onnx, graph))


def _as_onnx(graph: Graph) -> bytes | str:
    from calrt_async.formats.onnx_writer import export_onnx

    return export_onnx(graph)


def _sliced(graph: Graph, logits: str) -> Graph:
    types = {**graph.types, **{info.name: info for info in (*graph.inputs, *graph.outputs)}}

    def shape_of(name: str) -> tuple[Dimension, ...] | None:
        known = graph.constants.get(name, types.get(name))
        return None if known is None else known.shape

    # Backwards, so that all readers of a node's results have been seen before it.
    whole = {info.name for info in graph.outputs} - {logits}
    last = {logits}
    narrowed: dict[Node, list[int]] = {}
    for node in reversed(graph.nodes):
        is_wanted = not last.isdisjoint(node.outputs) and whole.isdisjoint(node.outputs)
        operands = _operands_by_position(node, graph, shape_of) if is_wanted else None
        if operands:
            narrowed[node] = operands
            for index, name in enumerate(node.inputs):
                (last if index in operands else whole).add(name)
            whole.discard("")
        else:
            whole.update(node.reads)

    fresh = _Names(graph)
    bounds = {fresh("start"): -1, fresh("end"): np.iinfo(np.int64).max, fresh("axis"): -2}
    short = {name: name for node in narrowed for name in node.outputs if name}
    nodes: list[Node] = []

    def cut(name: str, result: str) -> None:
        nodes.append(Node("Slice", (name, *bounds), (result,), opset=_opset(graph)))

    if logits not in short:
        graph = _renamed(graph, logits, all_logits := fresh(logits))
    for node in graph.nodes:
        inputs = list(node.inputs)
        for index in narrowed.get(node, ()):
            if (name := inputs[index]) not in short:
                cut(name, short.setdefault(name, fresh(name)))
            inputs[index] = short[name]
        nodes.append(attrs.evolve(node, inputs=tuple(inputs)))
    if logits not in short:
        cut(all_logits, short.setdefault(logits, logits))
    types = {new: _one_position(types[old], new) for old, new in short.items() if old in types}
    return attrs.evolve(
        graph,
        nodes=tuple(nodes),
        outputs=tuple(types[logits] if info.name == logits else info for info in graph.outputs),
        constants={**graph.constants, **{name: _constant(n) for name, n in bounds.items()}},
        types={**graph.types, **types},
    )


def _operands_by_position(node: Node, graph: Graph, shape_of: Shapes) -> list[int] | None:
    """The inputs to slice in the place of the node's results, if that gives the same."""
    ranks = [0 if not name else _rank(shape_of(name)) for name in node.inputs]
    others_are_rows = all(rank in (0, 1) for rank in ranks[1:])
    match node.domain, node.op_type:
        case "", "MatMul" | "MatMulInteger" if ranks[1:2] == [2] and not any(ranks[2:3]):
            return [0] if None not in ranks[2:] else None
        case domain, "MatMulNBits" | "MatMulBnb4" if domain == _CONTRIB:
            return [0]
        case "", kind if kind in _NORMALIZATIONS and node.attributes.get("axis", -1) == -1:
            return [0] if others_are_rows else None
        case domain, "SkipSimplifiedLayerNormalization" if domain == _CONTRIB:
            return [0, 1] if ranks[:2] == [3, 3] else None
        case "", "ReduceMean" if node.attributes.get("keepdims", 1):
            given = graph.constants.get(node.inputs[-1], node.attributes.get("axes", ()))
            return [0] if np.array_equal(given, [-1]) else None
        case "", kind if kind in _ELEMENT_WISE:
            # An operand that is broadcast over positions has one, which is also its last.
            wide = [index for index, rank in enumerate(ranks) if rank not in (0, 1)]
            return wide if len(wide) == 1 or None not in ranks else None
    return None


def _widened(graph: Graph, logits: str) -> Graph:
    graph = _renamed(graph, logits, narrow := _Names(graph)(logits))
    cast = Node("Cast", (narrow,), (logits,), {"to": _FLOAT}, opset=_opset(graph))
    outputs = tuple(
        attrs.evolve(info, dtype=np.dtype(np.float32)) if info.name == logits else info
        for info in graph.outputs
    )
    return attrs.evolve(graph, nodes=(*graph.nodes, cast), outputs=outputs)


def _renamed(graph: Graph, output: str, new: str) -> Graph:
    """Free an output's name, for a node that is yet to be added."""

    def rename(names: Iterable[str]) -> tuple[str, ...]:
        return tuple(new if name == output else name for name in names)

    nodes = tuple(
        attrs.evolve(node, inputs=rename(node.inputs), outputs=rename(node.outputs))
        if output in (*node.inputs, *node.outputs)
        else node
        for node in graph.nodes
    )
    types = {name: info for name, info in graph.types.items() if name != output}
    types[new] = next(attrs.evolve(x, name=new) for x in graph.outputs if x.name == output)
    return attrs.evolve(graph, nodes=nodes, types=types)


class _Names:
    """Makes names that the graph does not have yet."""

    def __init__(self, graph: Graph) -> None:
        self._taken = {name for node in graph.walk() for name in (*node.inputs, *node.outputs)}
        self._taken.update(graph.constants, (info.name for info in graph.inputs))

    def __call__(self, stem: str) -> str:
        name = f"{stem}/last"
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name


def _one_position(info: TensorInfo, name: str) -> TensorInfo:
    shape = info.shape and (*info.shape[:-2], 1, info.shape[-1])
    return attrs.evolve(info, name=name, shape=shape)


def _rank(shape: tuple[Dimension, ...] | None) -> int | None:
    return None if shape is None else len(shape)


def _opset(graph: Graph) -> int:
    return max([11, *(node.opset for node in graph.nodes if not node.domain)])


def _constant(value: int) -> np.ndarray:
    array = np.array([value], np.int64)
    array.flags.writeable = False
    return array
