"""For each operator: the batch axis of its outputs, given the facts about its inputs.

A rule raises `Entangled` unless it can show that the rows stay apart at every batch size.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from calrt_async.compiler.row_independence.facts import BatchAxis, Entangled, Fact, NodeFacts
from calrt_async.compiler.row_independence.slopes import batch_entry
from calrt_async.core.tensors import TensorType
from calrt_async.ops import activations, elementwise
from calrt_async.ops.checks import listed, resolve_axes

Rule = Callable[[NodeFacts], BatchAxis | Sequence[BatchAxis | None]]
"""Gives one answer for all outputs, or one for each. None is for one that all rows share."""

_ACROSS = "it works across the batch axis"


def match(operands: Iterable[tuple[Fact, dict[int, int]]]) -> BatchAxis:
    """Operands that meet row by row. Each comes with its axes' places in the output."""
    operands = list(operands)
    found = set()
    for fact, places in operands:
        if fact.batch:
            if fact.batch.axis not in places:
                raise Entangled(_ACROSS)
            found.add((fact.batch.at(places[fact.batch.axis]), fact.type.shape[fact.batch.axis]))
    if len(found) != 1:
        raise Entangled("its inputs have their rows on different axes")
    batch, _ = found.pop()
    for fact, places in operands:
        shared = [axis for axis, place in places.items() if place == batch.axis and not fact.batch]
        if any(fact.type.shape[axis] != 1 for axis in shared):
            raise Entangled("an input gives each place in the batch a value of its own")
    return batch


def aligned(fact: Fact, rank: int) -> tuple[Fact, dict[int, int]]:
    return fact, {axis: axis + rank - fact.type.rank for axis in range(fact.type.rank)}


def _broadcast(node: NodeFacts) -> BatchAxis:
    return match(aligned(fact, len(node.shape)) for fact in node.inputs if fact)


def _avoiding(node: NodeFacts, batch: BatchAxis, axes: Iterable[int]) -> BatchAxis:
    if batch.axis in {axis % node[0].type.rank for axis in axes}:
        raise Entangled(_ACROSS)
    return batch


def along(axes: Callable[[Any, NodeFacts], Iterable[int]]) -> Rule:
    """An operator that keeps the rank of its first input, and works along some of its axes."""

    def rule(node: NodeFacts) -> BatchAxis:
        node.require_fixed(but=(0,))
        return _avoiding(node, node.batch(), axes(node.op, node))

    return rule


def _dropping(axes: Callable[[Any, NodeFacts], Iterable[int]]) -> Rule:
    """The same, for one that may remove those axes."""

    def rule(node: NodeFacts) -> BatchAxis:
        node.require_fixed(but=(0,))
        rank = node[0].type.rank
        dropped = [axis % rank for axis in axes(node.op, node)]
        batch = _avoiding(node, node.batch(), dropped)
        if len(node.shape) == rank:
            return batch
        return batch.at(batch.axis - sum(axis < batch.axis for axis in dropped))

    return rule


def _axes(op: Any, node: NodeFacts) -> list[int]:
    given = node.get(1)
    return listed(op.axes, given.type if given else None) or list(range(node[0].type.rank))


def _per_sample(op: Any, node: NodeFacts) -> range:
    if getattr(op, "training_mode", 0):
        raise Entangled("it takes statistics over the batch")
    if op.op_type == "MaxPool" and op.output_count > 1:
        raise Entangled("its indices count through the whole batch")
    return range(1, node[0].type.rank)


def _quantized_axes(op: Any, node: NodeFacts) -> Iterable[int]:
    if getattr(op, "block_size", 0):
        return range(node[0].type.rank)
    return [op.axis] if node[1].type.size > 1 else []


def _layer_normalization(node: NodeFacts) -> BatchAxis:
    return _avoiding(node, _broadcast(node), node.op.axes(len(node.shape)))


def _concat(node: NodeFacts) -> BatchAxis:
    for index in range(len(node.inputs)):
        node.batch(index)
    return _avoiding(node, _broadcast(node), [node.op.axis])


def _transpose(node: NodeFacts) -> BatchAxis:
    return node.batch().at(node.op.order(len(node.shape)).index(node.batch().axis))


def _unsqueeze(node: NodeFacts) -> BatchAxis:
    node.require_fixed(but=(0,))
    added = resolve_axes(_axes(node.op, node), len(node.shape))
    if len(node.shape) == node[0].type.rank:
        return node.batch()
    kept = [axis for axis in range(len(node.shape)) if axis not in added]
    return node.batch().at(kept[node.batch().axis])


def _regrouped(node: NodeFacts, axis: int) -> BatchAxis:
    """The same elements in the same order, with `axis` as the one that grows with the batch."""
    batch = node.batch()
    run = batch.inner * math.prod(node[0].type.shape[batch.axis + 1 :])
    trailing = math.prod(node.shape[axis + 1 :])
    if 0 in node.shape or run % trailing or node.shape[axis] % (run // trailing):
        raise Entangled("it spreads the rows over several axes")
    return BatchAxis(axis, run // trailing)


def _flatten(node: NodeFacts) -> BatchAxis:
    return _regrouped(node, int(node.batch().axis >= len(node[0].type.shape[: node.op.axis])))


def _reshape(node: NodeFacts) -> BatchAxis:
    wanted, source = np.ravel(np.asarray(node[1].type.value)).tolist(), node.batch().axis
    growing = {batch_entry(node[1])} - {None}
    if wanted[source : source + 1] == [0] and not node.op.allowzero:
        growing.add(source)
    if not growing and -1 in wanted:
        growing.add(wanted.index(-1))
    axis = growing.pop() if len(growing) == 1 else None
    if axis is None:
        raise Entangled(f"its shape {wanted} fixes the batch size")
    return _regrouped(node, axis)


def _filled(sizes: Fact) -> Fact:
    """A tensor of the given shape that is alike in every row."""
    shape, axis = tuple(np.ravel(np.asarray(sizes.type.value)).tolist()), batch_entry(sizes)
    batch = None if axis is None else BatchAxis(axis, shape[axis])
    return Fact(TensorType(sizes.type.dtype, shape), batch)


def _expand(node: NodeFacts) -> BatchAxis:
    return match(aligned(fact, len(node.shape)) for fact in (node[0], _filled(node[1])))


def _constant_of_shape(node: NodeFacts) -> BatchAxis:
    return match([aligned(_filled(node[0]), len(node.shape))])


def _tile(node: NodeFacts) -> BatchAxis:
    x, repeats = node[0], _filled(node[1])
    if x.batch and repeats.batch:
        raise Entangled(_ACROSS)
    if repeats.batch:  # Each row gets whole copies.
        return BatchAxis(repeats.batch.axis, node.shape[repeats.batch.axis])
    return match(aligned(fact, len(node.shape)) for fact in (x, repeats))


def _range(node: NodeFacts) -> BatchAxis:
    node.require_fixed(but=(1,))
    batch_entry(node[1])
    if [np.asarray(node[index].type.value).item() for index in range(3)] != [0, 1, 1]:
        raise Entangled("it counts to something other than the batch size")
    return BatchAxis(0)


def _slice(node: NodeFacts) -> BatchAxis:
    node.require_fixed(but=(0, 2))
    batch, x = node.batch(), node[0].type
    starts, ends, axes, steps = (node.types[1:] + [None] * 4)[:4]
    firsts, stops = listed(node.op.starts, starts) or [], listed(node.op.ends, ends) or []
    named = resolve_axes(listed(node.op.axes, axes) or range(len(firsts)), x.rank)
    entry = named.index(batch.axis) if batch.axis in named else None
    growing = batch_entry(node[2]) if ends else None
    if growing not in (None, entry):
        raise Entangled("where it ends depends on the batch size")
    if entry is not None:
        end = 2**31 - 1 if growing is None else x.shape[batch.axis]
        step = (listed(None, steps) or [1] * len(firsts))[entry]
        if firsts[entry] != 0 or step != 1 or stops[entry] < end:
            raise Entangled("it selects among the rows")
    return batch


def _resize(node: NodeFacts) -> BatchAxis:
    node.require_fixed(but=(0, 3))
    batch, sizes = node.batch(), node.get(3)
    if node.op.samplings(*node.types)[batch.axis] is not None:
        raise Entangled(_ACROSS)
    if sizes and sizes.type.size:
        named = resolve_axes(node.op.axes or range(len(node.shape)), len(node.shape))
        entry = named.index(batch.axis) if batch.axis in named else None
        coupled = entry is not None and node.op.keep_aspect_ratio_policy != "stretch"
        if batch_entry(sizes) != entry or coupled:
            raise Entangled("its sizes do not leave the batch axis alone")
    return batch


def _gather(node: NodeFacts) -> BatchAxis:
    data, indices = node[0], node[1]
    axis, rank = node.op.axis % data.type.rank, indices.type.rank
    if indices.batch is None:
        node.require_fixed(but=(0,))
        batch = _avoiding(node, node.batch(), [axis])
        return batch if batch.axis < axis else batch.at(batch.axis + rank - 1)
    if data.batch or indices.slope is not None:
        # Each row may look into its own part of a tensor in which the rows follow one another.
        extent, first = data.type.shape[axis], indices.type.value
        stays_inside = first is not None and np.all((first >= 0) & (first < extent))
        is_row_after_row = data.batch == BatchAxis(axis, extent)
        if not is_row_after_row or not stays_inside or np.any(indices.slope != extent):
            raise Entangled("it may read from other rows")
    return indices.batch.at(axis + indices.batch.axis)


def _gather_block_quantized(node: NodeFacts) -> BatchAxis:
    node.require_fixed(but=(1,))
    batch = node.batch(1)
    return batch.at(node.op.gather_axis % node[0].type.rank + batch.axis)


def _gather_nd(node: NodeFacts) -> BatchAxis:
    data, indices = node[0], node[1]
    batch = node.batch(1 if indices.batch else 0)
    if indices.batch is None:
        node.require_fixed(but=(0,))
        if node.op.batch_dims or batch.axis < indices.type.shape[-1]:
            raise Entangled("it selects among the rows")
        return batch.at(batch.axis + len(node.shape) - data.type.rank)
    if batch.axis == indices.type.rank - 1:
        raise Entangled(_ACROSS)
    if indices.slope is None:
        same_rows = batch.axis < node.op.batch_dims and data.batch == batch
        safe = same_rows or (data.batch is None and batch.axis >= node.op.batch_dims)
    else:
        # The first coordinate must be the row's own number.
        is_first = np.arange(indices.type.shape[-1]) == 0
        own = np.all(indices.slope == is_first) and not np.asarray(indices.type.value)[..., 0].any()
        is_one_entry_a_row = data.batch == BatchAxis(0) and data.type.shape[0] == 1
        safe = bool(own) and not node.op.batch_dims and is_one_entry_a_row
    if not safe:
        raise Entangled("it may read from other rows")
    return batch


def _gather_elements(node: NodeFacts) -> BatchAxis:
    node.batch(0)
    node.batch(1)
    return _avoiding(node, _broadcast(node), [node.op.axis])


def _product(node: NodeFacts, left: int = 0, right: int = 1) -> BatchAxis:
    """A matrix product: every axis but the contracted ones reaches the output."""
    a, b, rank = node[left], node[right], len(node.shape)
    node.require_fixed(but=(left, right))
    a_places, b_places = {}, {}
    stacked = rank - (a.type.rank > 1) - (b.type.rank > 1)
    if a.type.rank > 1:
        a_places = {axis: axis + stacked + 2 - a.type.rank for axis in range(a.type.rank - 1)}
    if b.type.rank > 1:
        b_places = {axis: axis + stacked + 2 - b.type.rank for axis in range(b.type.rank - 2)}
        b_places[b.type.rank - 1] = rank - 1
    return match([(a, a_places), (b, b_places)])


def _quantized_product(right: int) -> Rule:
    def rule(node: NodeFacts) -> BatchAxis:
        node.require_fixed(but=(0, right))
        of_rows: tuple[int, ...] = (2,) if right == 1 else (1, 2, 6, 7)
        if not node[right].is_fixed:  # its columns, or its stack, may be the batch
            of_rows += (3,) if right == 1 else (4, 5)
        if any((fact := node.get(index)) and fact.type.size != 1 for index in of_rows):
            raise Entangled("it quantizes each place in the batch differently")
        return _product(node, 0, right)

    return rule


def _gemm(node: NodeFacts) -> BatchAxis:
    if len(node.shape) != 2:
        raise Entangled("it is analysed only for matrices")
    a_places, b_places = {1 if node.op.transA else 0: 0}, {0 if node.op.transB else 1: 1}
    operands = [(node[0], a_places), (node[1], b_places)]
    return match(operands + [aligned(fact, 2) for fact in node.inputs[2:] if fact])


def _einsum(node: NodeFacts) -> BatchAxis:
    inputs, arrow, output = node.op.equation.replace(" ", "").partition("->")
    terms = inputs.split(",")
    if not arrow or "." in node.op.equation or any(len(set(term)) != len(term) for term in terms):
        raise Entangled("it is analysed only with a spelled-out output and no ellipsis or diagonal")
    return match(
        (node[index], {axis: output.index(c) for axis, c in enumerate(term) if c in output})
        for index, term in enumerate(terms)
    )


def with_batch_axes(node: NodeFacts, axes: dict[int, int]) -> BatchAxis:
    """The inputs in `axes` have one entry for each row on that axis; the others are weights."""
    node.require_fixed(but=tuple(axes))
    present = {index: axis for index, axis in axes.items() if node.get(index)}
    for index in present:
        node.batch(index)
    return match((node[index], {axis: 0}) for index, axis in present.items())


def _recurrent(node: NodeFacts) -> list[BatchAxis]:
    axis = 0 if getattr(node.op, "layout", 0) else 1
    batch = with_batch_axes(node, {0: axis, 4: 0, 5: axis, 6: axis})
    return [batch.at(2 * axis), batch.at(axis), batch.at(axis)]


def _classes(*modules: Any) -> list[str]:
    members = [cls for module in modules for cls in vars(module).values() if isinstance(cls, type)]
    return [cls.op_type for cls in members if issubclass(cls, elementwise.Elementwise)]


_PER_SAMPLE = """
    Conv ConvTranspose ConvInteger QLinearConv MaxPool AveragePool LpPool GlobalMaxPool
    GlobalAveragePool GlobalLpPool BatchNormalization InstanceNormalization GroupNormalization LRN
    DepthToSpace SpaceToDepth Col2Im STFT
"""
_REDUCTIONS = "Sum Mean Prod Max Min L1 L2 SumSquare LogSum LogSumExp"

_GROUPS: list[tuple[Iterable[str], Rule]] = [
    (filter(None, _classes(elementwise, activations)), _broadcast),
    (("Identity", "Dropout", "Cast", "CastLike", "BitCast", "Clip"), along(lambda op, node: ())),
    (_PER_SAMPLE.split(), along(_per_sample)),
    (("Softmax", "LogSoftmax", "Hardmax"), along(lambda op, node: op.axes(len(node.shape)))),
    (("LayerNormalization", "RMSNormalization"), _layer_normalization),
    (("Split", "LpNormalization", "TopK"), along(lambda op, node: [op.axis])),
    (("CumSum", "CumProd"), along(lambda op, node: listed(None, node[1].type) or ())),
    (("QuantizeLinear", "DequantizeLinear"), along(_quantized_axes)),
    (("ArgMax", "ArgMin"), _dropping(lambda op, node: [op.axis])),
    (
        [f"Reduce{name}" for name in _REDUCTIONS.split()],
        _dropping(lambda op, node: op.reduced_axes(*node.types)),
    ),
    (("Resize", "Upsample"), _resize),
    (("LSTM", "GRU", "RNN"), _recurrent),
]

RULES: dict[str, Rule] = {name: rule for names, rule in _GROUPS for name in names} | {
    "Concat": _concat,
    "ConstantOfShape": _constant_of_shape,
    "Einsum": _einsum,
    "Expand": _expand,
    "Flatten": _flatten,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "Gemm": _gemm,
    "GridSample": lambda node: with_batch_axes(node, {0: 0, 1: 0}),
    "MatMul": _product,
    "MatMulInteger": _quantized_product(right=1),
    "Pad": along(lambda op, node: np.flatnonzero(np.any(op.widths(*node.types), axis=1))),
    "QLinearMatMul": _quantized_product(right=3),
    "Range": _range,
    "Reshape": _reshape,
    "Slice": _slice,
    "Squeeze": _dropping(_axes),
    "Tile": _tile,
    "Transpose": _transpose,
    "Trilu": along(lambda op, node: (-2, -1)),
    "Unsqueeze": _unsqueeze,
    "com.microsoft.GatherBlockQuantized": _gather_block_quantized,
    "com.microsoft.MatMulBnb4": along(lambda op, node: [-1]),
    "com.microsoft.MatMulNBits": along(lambda op, node: [-1]),
}
