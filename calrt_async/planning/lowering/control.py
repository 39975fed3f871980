"""The steps that branches and loops are made of. `planning/flow.py` puts them in order."""

import math
from typing import NamedTuple

import numpy as np

from calrt_async.core.dtypes import INDICES
from calrt_async.kernels import table
from calrt_async.kernels.records import JumpRecord
from calrt_async.ops.checks import resolve_axis
from calrt_async.ops.control import NoPlan
from calrt_async.planning.builder import Builder
from calrt_async.planning.lowering.copies import copied, copy, dense
from calrt_async.planning.lowering.sweep import sweep
from calrt_async.planning.plan import JUMP, WINDOW
from calrt_async.planning.strides import View

COPY_AT = ("control.copy_at",)


class _Index(NamedTuple):
    position: View
    origin: View
    bound: int


def jump(builder: Builder, flag: View, *counting: View, on: bool, advance: int = 0) -> None:
    """Jump if `flag and counter < limit` comes out as `on`. `counting` is those two, or nothing."""
    counter, limit = [x.address for x in counting] or (0, 0)
    record = JumpRecord(
        steps=0, words=0, on=on, flag=flag.address, counter=counter, advance=advance, limit=limit
    )
    builder.add(JUMP, table.JUMP, 1, record, 0, 0)


def own_copy(builder: Builder, x: View) -> View:
    return copied(builder, x, x.order())


def assign(builder: Builder, out: View, x: View) -> None:
    if x.dtype != out.dtype or x.shape != out.shape:
        raise NoPlan
    copy(builder, out, x)


def as_stack(builder: Builder, x: View, axis: int) -> View:
    """`x` with that axis first, and no gaps."""
    axis = resolve_axis(axis, x.rank)
    return dense(builder, x.transposed([axis, *(i for i in range(x.rank) if i != axis)]))


def take_row(builder: Builder, stack: View, trip: View, first: View, *, step: int) -> View:
    row = builder.empty(stack.dtype, stack.shape[1:])
    start = stack.address + (stack.nbytes - row.nbytes if step < 0 else 0)
    sides = (row.address, 0, 0), (start, 0, step * row.nbytes)
    _copy_at(builder, "copy", 1, row.nbytes, *sides, _Index(trip, first, stack.shape[0]))
    return row


def put_row(
    builder: Builder, row: View, trip: View, first: View, *, count: int, step: int, axis: int
) -> View:
    """A stack of `count` rows along `axis`, of which the step fills the trip's."""
    row, stack = dense(builder, row), builder.empty(row.dtype, (count, *row.shape))
    start = stack.address + (stack.nbytes - row.nbytes if step < 0 else 0)
    sides = (start, 0, step * row.nbytes), (row.address, 0, 0)
    _copy_at(builder, "copy", 1, row.nbytes, *sides, _Index(trip, first, count))
    order = list(range(1, stack.rank))
    order.insert(resolve_axis(axis, stack.rank), 0)
    return stack.transposed(order)


def window(builder: Builder, x: View, start: View, end: View, *, axis: int, length: int) -> View:
    """A Slice of a known length. The step fails where Slice would clamp or wrap its bounds."""
    axis = resolve_axis(axis, x.rank)
    if not start.shape == end.shape == (1,) or start.dtype not in INDICES or not x.size:
        raise NoPlan
    x, shape = dense(builder, x), (*x.shape[:axis], length, *x.shape[axis + 1 :])
    out, item = builder.empty(x.dtype, shape), math.prod(shape[axis + 1 :]) * x.dtype.itemsize
    index = _Index(start, builder.constant(np.zeros((), np.int64)), x.shape[axis] - length + 1)
    sides = (out.address, length * item, 0), (x.address, x.shape[axis] * item, item)
    _copy_at(builder, WINDOW, math.prod(shape[:axis]), length * item, *sides, index)
    return out


def _copy_at(
    builder: Builder,
    kind: str,
    rows: int,
    nbytes: int,
    out: tuple[int, int, int],
    x: tuple[int, int, int],
    index: _Index,
) -> None:
    """Each side is an address, the stride of its rows, and how far the index moves it."""
    position = index.position.address, index.position.dtype.itemsize
    sweep(
        builder, kind, builder.kernels[COPY_AT], (rows, nbytes), (out[0], x[0]),
        ((out[1], 1), (x[1], 1)), nbytes=2 * rows * nbytes,
        settings=(out[2], x[2], *position, index.origin.address, index.bound),
    )  # fmt: skip
