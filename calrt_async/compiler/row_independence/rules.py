"""For each operator: where the rows lie in its outputs, given where they lie in its inputs.

A rule raises `Entangled` unless it can show that the rows stay apart at every batch size.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from calrt_async.compiler.row_independence.facts import BatchAxis, Entangled, Fact, NodeFacts
from calrt_async.compiler.row_independence.slopes import batch_entry
from calrt_async.core.tensors import TensorType
from calrt_async.ops import activations, elementwise
from calrt_async.ops.checks import listed, resolve_axes

Rule = Callable[[NodeFacts], BatchAxis | list[BatchAxis]]
"""Gives one answer for all outputs, or one for each."""

_ACROSS = "it works across the batch axis"


def _match(operands: Iterable[tuple[Fact, dict[int, int]]]) -> BatchAxis:
    """Operands that meet row by row. Each comes with its axes' places in the output."""
    operands = list(operands)
    found = set()
    for fact, places in operands:
        if fact.rows:
            if fact.rows.axis not in places:
                raise Entangled(_ACROSS)
            found.add((fact.rows.at(places[fact.rows.axis]), fact.type.shape[fact.rows.axis]))
    if len(found) != 1:
        raise Entangled("its inputs have their rows on different axes")
    rows, _ = found.pop()
    for fact, places in operands:
        shared = [axis for axis, place in places.items() if place == rows.axis and not fact.rows]
        if any(fact.type.shape[axis] != 1 for axis in shared):
            raise Entangled("an input gives each place in the batch a value of its own")
    return rows


def _aligned(fact: Fact, rank: int) -> tuple[Fact, dict[int, int]]:
    return fact, {axis: axis + rank - fact.type.rank for axis in range(fact.type.rank)}


def _broadcast(call: NodeFacts) -> BatchAxis:
    return _match(_aligned(fact, len(call.shape)) for fact in call.inputs if fact)


def _avoiding(call: NodeFacts, rows: BatchAxis, axes: Iterable[int]) -> BatchAxis:
    if rows.axis in {axis % call[0].type.rank for axis in axes}:
        raise Entangled(_ACROSS)
    return rows


def _along(axes: Callable[[Any, NodeFacts], Iterable[int]]) -> Rule:
    """An operator that keeps the rank of its first input, and works along some of its axes."""

    def rule(call: NodeFacts) -> BatchAxis:
        call.require_fixed(but=(0,))
        return _avoiding(call, call.rows(), axes(call.op, call))

    return rule


def _dropping(axes: Callable[[Any, NodeFacts], Iterable[int]]) -> Rule:
    """The same, for one that may remove those axes."""

    def rule(call: NodeFacts) -> BatchAxis:
        call.require_fixed(but=(0,))
        rank = call[0].type.rank
        dropped = [axis % rank for axis in axes(call.op, call)]
        rows = _avoiding(call, call.rows(), dropped)
        if len(call.shape) == rank:
            return rows
        return rows.at(rows.axis - sum(axis < rows.axis for axis in dropped))

    return rule


def _axes(op: Any, call: NodeFacts) -> list[int]:
    given = call.get(1)
    return listed(op.axes, given.type if given else None) or list(range(call[0].type.rank))


def _per_sample(op: Any, call: NodeFacts) -> range:
    if getattr(op, "training_mode", 0):
        raise Entangled("it takes statistics over the batch")
    if op.op_type == "MaxPool" and op.output_count > 1:
        raise Entangled("its indices count through the whole batch")
    return range(1, call[0].type.rank)


def _quantized_axes(op: Any, call: NodeFacts) -> Iterable[int]:
    if getattr(op, "block_size", 0):
        return range(call[0].type.rank)
    return [op.axis] if call[1].type.size > 1 else []


def _layer_normalization(call: NodeFacts) -> BatchAxis:
    op: Any = call.op
    return _avoiding(call, _broadcast(call), op.axes(len(call.shape)))


def _concat(call: NodeFacts) -> BatchAxis:
    op: Any = call.op
    for index in range(len(call.inputs)):
        call.rows(index)
    return _avoiding(call, _broadcast(call), [op.axis])


def _transpose(call: NodeFacts) -> BatchAxis:
    op: Any = call.op
    return call.rows().at(op.order(len(call.shape)).index(call.rows().axis))


def _unsqueeze(call: NodeFacts) -> BatchAxis:
    call.require_fixed(but=(0,))
    added = resolve_axes(_axes(call.op, call), len(call.shape))
    if len(call.shape) == call[0].type.rank:
        return call.rows()
    kept = [axis for axis in range(len(call.shape)) if axis not in added]
    return call.rows().at(kept[call.rows().axis])


def _regrouped(call: NodeFacts, axis: int) -> BatchAxis:
    """The same elements in the same order, with `axis` as the one that grows with the batch."""
    rows = call.rows()
    run = rows.inner * math.prod(call[0].type.shape[rows.axis + 1 :])
    trailing = math.prod(call.shape[axis + 1 :])
    if 0 in call.shape or run % trailing or call.shape[axis] % (run // trailing):
        raise Entangled("it spreads the rows over several axes")
    return BatchAxis(axis, run // trailing)


def _flatten(call: NodeFacts) -> BatchAxis:
    op: Any = call.op
    return _regrouped(call, int(call.rows().axis >= len(call[0].type.shape[: op.axis])))


def _reshape(call: NodeFacts) -> BatchAxis:
    op: Any = call.op
    wanted, source = np.ravel(np.asarray(call[1].type.value)).tolist(), call.rows().axis
    growing = {batch_entry(call[1])} - {None}
    if wanted[source : source + 1] == [0] and not op.allowzero:
        growing.add(source)
    if not growing and -1 in wanted:
        growing.add(wanted.index(-1))
    axis = growing.pop() if len(growing) == 1 else None
    if axis is None:
        raise Entangled(f"its shape {wanted} fixes the batch size")
    return _regrouped(call, axis)


def _filled(sizes: Fact) -> Fact:
    """A tensor of the given shape that is alike in every row."""
    shape, axis = tuple(np.ravel(np.asarray(sizes.type.value)).tolist()), batch_entry(sizes)
    rows = None if axis is None else BatchAxis(axis, shape[axis])
    return Fact(TensorType(sizes.type.dtype, shape), rows)


def _expand(call: NodeFacts) -> BatchAxis:
    return _match(_aligned(fact, len(call.shape)) for fact in (call[0], _filled(call[1])))


def _constant_of_shape(call: NodeFacts) -> BatchAxis:
    return _match([_aligned(_filled(call[0]), len(call.shape))])


def _tile(call: NodeFacts) -> BatchAxis:
    x, repeats = call[0], _filled(call[1])
    if x.rows and repeats.rows:
        raise Entangled(_ACROSS)
    return _match(_aligned(fact, len(call.shape)) for fact in (x, repeats))


def _range(call: NodeFacts) -> BatchAxis:
    call.require_fixed(but=(1,))
    batch_entry(call[1])
    if [np.asarray(call[index].type.value).item() for index in range(3)] != [0, 1, 1]:
        raise Entangled("it counts to something other than the batch size")
    return BatchAxis(0)


def _slice(call: NodeFacts) -> BatchAxis:
    op: Any = call.op
    call.require_fixed(but=(0, 2))
    rows, x = call.rows(), call[0].type
    starts, ends, axes, steps = (call.types[1:] + [None] * 4)[:4]
    firsts, stops = listed(op.starts, starts) or [], listed(op.ends, ends) or []
    named = resolve_axes(listed(op.axes, axes) or range(len(firsts)), x.rank)
    entry = named.index(rows.axis) if rows.axis in named else None
    growing = batch_entry(call[2]) if ends else None
    if growing not in (None, entry):
        raise Entangled("where it ends depends on the batch size")
    if entry is not None:
        end = 2**31 - 1 if growing is None else x.shape[rows.axis]
        step = (listed(None, steps) or [1] * len(firsts))[entry]
        if firsts[entry] != 0 or step != 1 or stops[entry] < end:
            raise Entangled("it selects among the rows")
    return rows


def _resize(call: NodeFacts) -> BatchAxis:
    op: Any = call.op
    call.require_fixed(but=(0, 3))
    rows, sizes = call.rows(), call.get(3)
    if op.samplings(*call.types)[rows.axis] is not None:
        raise Entangled(_ACROSS)
    if sizes and sizes.type.size:
        named = resolve_axes(op.axes or range(len(call.shape)), len(call.shape))
        entry = named.index(rows.axis) if rows.axis in named else None
        coupled = entry is not None and op.keep_aspect_ratio_policy != "stretch"
        if batch_entry(sizes) != entry or coupled:
            raise Entangled("its sizes do not leave the batch axis alone")
    return rows


def _gather(call: NodeFacts) -> BatchAxis:
    op: Any = call.op
    data, indices = call[0], call[1]
    axis, rank = op.axis % data.type.rank, indices.type.rank
    if indices.rows is None:
        call.require_fixed(but=(0,))
        rows = _avoiding(call, call.rows(), [axis])
        return rows if rows.axis < axis else rows.at(rows.axis + rank - 1)
    if data.rows or indices.slope is not None:
        # Each row may look into its own part of a tensor in which the rows follow one another.
        extent, first = data.type.shape[axis], indices.type.value
        stays_inside = first is not None and np.all((first >= 0) & (first < extent))
        if (
            data.rows != BatchAxis(axis, extent)
            or not stays_inside
            or np.any(indices.slope != extent)
        ):
            raise Entangled("it may read from other rows")
    return indices.rows.at(axis + indices.rows.axis)


def _gather_nd(call: NodeFacts) -> BatchAxis:
    op: Any = call.op
    data, indices = call[0], call[1]
    rows = call.rows(1 if indices.rows else 0)
    if indices.rows is None:
        call.require_fixed(but=(0,))
        if op.batch_dims or rows.axis < indices.type.shape[-1]:
            raise Entangled("it selects among the rows")
        return rows.at(rows.axis + len(call.shape) - data.type.rank)
    if rows.axis == indices.type.rank - 1:
        raise Entangled(_ACROSS)
    if indices.slope is None:
        same_rows = rows.axis < op.batch_dims and data.rows == rows
        safe = same_rows or (data.rows is None and rows.axis >= op.batch_dims)
    else:
        # The first coordinate must be the row's own number.
        is_first = np.arange(indices.type.shape[-1]) == 0
        own = np.all(indices.slope == is_first) and not np.asarray(indices.type.value)[..., 0].any()
        safe = (
            bool(own)
            and not op.batch_dims
            and data.rows == BatchAxis(0)
            and data.type.shape[0] == 1
        )
    if not safe:
        raise Entangled("it may read from other rows")
    return rows


def _gather_elements(call: NodeFacts) -> BatchAxis:
    op: Any = call.op
    call.rows(0)
    call.rows(1)
    return _avoiding(call, _broadcast(call), [op.axis])


def _product(call: NodeFacts, left: int = 0, right: int = 1) -> BatchAxis:
    """A matrix product: every axis but the contracted ones reaches the output."""
    a, b, rank = call[left], call[right], len(call.shape)
    call.require_fixed(but=(left, right))
    a_places, b_places = {}, {}
    stacked = rank - (a.type.rank > 1) - (b.type.rank > 1)
    if a.type.rank > 1:
        a_places = {axis: axis + stacked + 2 - a.type.rank for axis in range(a.type.rank - 1)}
    if b.type.rank > 1:
        b_places = {axis: axis + stacked + 2 - b.type.rank for axis in range(b.type.rank - 2)}
        b_places[b.type.rank - 1] = rank - 1
    return _match([(a, a_places), (b, b_places)])


def _quantized_product(right: int) -> Rule:
    def rule(call: NodeFacts) -> BatchAxis:
        call.require_fixed(but=(0,))
        of_rows = (2,) if right == 1 else (1, 2, 6, 7)
        if any((fact := call.get(index)) and fact.type.size != 1 for index in of_rows):
            raise Entangled("it quantizes each place in the batch differently")
        return _product(call, 0, right)

    return rule


def _gemm(call: NodeFacts) -> BatchAxis:
    op: Any = call.op
    if len(call.shape) != 2:
        raise Entangled("it is analysed only for matrices")
    operands = [(call[0], {1 if op.transA else 0: 0}), (call[1], {0 if op.transB else 1: 1})]
    return _match(operands + [_aligned(fact, 2) for fact in call.inputs[2:] if fact])


def _einsum(call: NodeFacts) -> BatchAxis:
    op: Any = call.op
    inputs, arrow, output = op.equation.replace(" ", "").partition("->")
    terms = inputs.split(",")
    if not arrow or "." in op.equation or any(len(set(term)) != len(term) for term in terms):
        raise Entangled("it is analysed only with a spelled-out output and no ellipsis or diagonal")
    return _match(
        (call[index], {axis: output.index(c) for axis, c in enumerate(term) if c in output})
        for index, term in enumerate(terms)
    )


def _with_batch_axes(call: NodeFacts, axes: dict[int, int]) -> BatchAxis:
    """The inputs in `axes` have one entry for each row on that axis; the others are weights."""
    call.require_fixed(but=tuple(axes))
    present = {index: axis for index, axis in axes.items() if call.get(index)}
    for index in present:
        call.rows(index)
    return _match((call[index], {axis: 0}) for index, axis in present.items())


def _recurrent(call: NodeFacts) -> list[BatchAxis]:
    axis = 0 if getattr(call.op, "layout", 0) else 1
    rows = _with_batch_axes(call, {0: axis, 4: 0, 5: axis, 6: axis})
    return [rows.at(2 * axis), rows.at(axis), rows.at(axis)]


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
    (("Identity", "Dropout", "Cast", "CastLike", "BitCast", "Clip"), _along(lambda op, call: ())),
    (_PER_SAMPLE.split(), _along(_per_sample)),
    (("Softmax", "LogSoftmax", "Hardmax"), _along(lambda op, call: op.axes(len(call.shape)))),
    (("LayerNormalization", "RMSNormalization"), _layer_normalization),
    (("Split", "LpNormalization", "TopK"), _along(lambda op, call: [op.axis])),
    (("CumSum", "CumProd"), _along(lambda op, call: listed(None, call[1].type) or ())),
    (("QuantizeLinear", "DequantizeLinear"), _along(_quantized_axes)),
    (("ArgMax", "ArgMin"), _dropping(lambda op, call: [op.axis])),
    (
        [f"Reduce{name}" for name in _REDUCTIONS.split()],
        _dropping(lambda op, call: op.reduced_axes(*call.types)),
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
    "GridSample": lambda call: _with_batch_axes(call, {0: 0, 1: 0}),
    "MatMul": _product,
    "MatMulInteger": _quantized_product(right=1),
    "Pad": _along(lambda op, call: np.flatnonzero(np.any(op.widths(*call.types), axis=1))),
    "QLinearMatMul": _quantized_product(right=3),
    "Range": _range,
    "Reshape": _reshape,
    "Slice": _slice,
    "Squeeze": _dropping(_axes),
    "Tile": _tile,
    "Transpose": _transpose,
    "Trilu": _along(lambda op, call: (-2, -1)),
    "Unsqueeze": _unsqueeze,
}
