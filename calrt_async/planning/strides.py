"""A tensor while a plan is made: where it will be, and with what strides.

Layout is nothing more than strides. A convolution's result keeps its NCHW shape but lies channels
last, and transposes, slices and broadcasts are views that cost nothing.

An open size counts as more than 1 here, and as unlike any other. At worst that costs a copy.
"""

from collections.abc import Sequence
from itertools import chain

import attrs

from calrt_async.core.open_sizes import nominal, same
from calrt_async.core.tensors import Shape, TensorType

Strides = tuple[int, ...]
Order = Sequence[int]
"""Axes from the slowest in memory to the fastest."""

_SHORT = 8


@attrs.define(eq=False)
class View(TensorType):
    strides: Strides = ()
    """In bytes. Those of axes of size 1 mean nothing."""
    address: int = 0
    """In the form that `kernels.table` describes; 0 for a `value` that no kernel has needed."""

    def view(self, shape: Shape, strides: Strides, offset: int = 0) -> "View":
        return View(self.dtype, shape, None, strides, self.address + offset)

    def transposed(self, order: Order) -> "View":
        shape, strides = self.shape, self.strides
        return self.view(tuple([shape[i] for i in order]), tuple([strides[i] for i in order]))

    def narrowed(self, axis: int, start: int, count: int, step: int = 1) -> "View":
        shape, strides = list(self.shape), list(self.strides)
        offset = start * strides[axis]
        shape[axis], strides[axis] = count, strides[axis] * step
        return self.view(tuple(shape), tuple(strides), offset)

    def broadcast(self, shape: Shape) -> "View":
        missing = len(shape) - len(self.shape)
        strides, is_renamed = [0] * missing, False
        for own, extent, stride in zip(self.shape, shape[missing:], self.strides, strict=True):
            if same(own, extent):
                strides.append(stride)
            elif not same(own, 1) and own == extent:
                strides.append(stride)
                is_renamed = True
            else:
                strides.append(0)
        if is_renamed and self.is_dense(order := self.order()):
            # Equal sizes were derived in different ways. In the others' terms, its axes can merge.
            sizes = list(map(_renamed, self.shape, shape[missing:]))
            renamed = dense_strides(tuple(sizes), self.dtype.itemsize, order)
            return self.view(tuple(sizes), renamed).broadcast(shape)
        return self.view(shape, tuple(strides))

    def reshaped(self, shape: Shape) -> "View | None":
        """A view with the same elements in the same order, if strides can express it."""
        runs, (run_strides,) = coalesce(self.shape, [self.strides])
        strides, stride, left = [], self.dtype.itemsize, 1
        for extent in reversed(shape):
            if not same(extent, 1) and (runs or not same(left, 1)):
                # An open size may be all that was left of a run, as a -1 among open sizes is.
                if same(left, 1) or (runs and left % extent and left == 1):
                    left, stride = runs.pop(), run_strides.pop()
                if left % extent:
                    return None
                left //= extent
            strides.append(stride)
            stride *= extent
        return self.view(shape, tuple(strides[::-1]))

    def split(self, parts: Sequence[Shape]) -> "View":
        """Each axis as several, whose sizes multiply to its own."""
        strides = [dense_strides(own, step) for own, step in zip(parts, self.strides, strict=True)]
        return self.view(tuple(chain(*parts)), tuple(chain(*strides)))

    def stored(self) -> "View":
        """Without the repeats of a broadcast."""
        pairs = zip(self.shape, self.strides, strict=True)
        return self.view(tuple([1 if same(stride, 0) else n for n, stride in pairs]), self.strides)

    def is_dense(self, order: Order | None = None) -> bool:
        expected = self.dtype.itemsize
        for axis in reversed(range(len(self.shape)) if order is None else order):
            if not (same(self.strides[axis], expected) or same(self.shape[axis], 1)):
                return False
            expected *= self.shape[axis]
        return True

    def has_packed(self, axis: int) -> bool:
        return same(self.strides[axis], self.dtype.itemsize) or same(self.shape[axis], 1)

    def order(self) -> list[int]:
        """Axes of size 1 and broadcast ones say nothing about it, and keep their places."""
        order = list(range(len(self.shape)))
        telling = [i for i in order if nominal(self.shape[i]) > 1 and not same(self.strides[i], 0)]
        by_stride = sorted(telling, key=lambda i: -abs(nominal(self.strides[i])))
        if by_stride != telling:
            for place, axis in zip(telling, by_stride, strict=True):
                order[place] = axis
        return order


def _renamed(own: int, extent: int) -> int:
    return extent if not same(own, 1) and own == extent else own


def dense_strides(shape: Shape, itemsize: int, order: Order | None = None) -> Strides:
    strides = [0] * len(shape)
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = itemsize
        itemsize *= shape[axis]
    return tuple(strides)


def channels_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def coalesce(
    shape: Sequence[int], strides: Sequence[Sequence[int]], order: Order | None = None
) -> tuple[list[int], list[list[int]]]:
    """The fewest axes that walk several tensors of one shape together, in `order`."""
    extents: list[int] = []
    merged: list[list[int]] = [[] for _ in strides]
    pairs = list(zip(strides, merged, strict=True))
    for axis in range(len(shape)) if order is None else order:
        extent = shape[axis]
        if same(extent, 1):
            continue
        if extents and all([same(new[-1], old[axis] * extent) for old, new in pairs]):  # noqa: C419
            extents[-1] *= extent
            for old, new in pairs:
                new[-1] = old[axis]
        else:
            extents.append(extent)
            for old, new in pairs:
                new.append(old[axis])
    return extents, merged


def lengthen_rows(extents: list[int], strides: list[list[int]]) -> None:
    """Put a short last axis but one further out, where the order of the walk makes no difference.

    A block function takes the last two axes, and would otherwise be called for next to nothing.
    """
    if len(extents) < 3 or not isinstance(rows := extents[-2], int) or rows > _SHORT:
        return
    if not isinstance(extents[-3], int) or extents[-3] > rows:
        for axes in (extents, *strides):
            axes[-3], axes[-2] = axes[-2], axes[-3]
