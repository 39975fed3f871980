"""A tensor while a plan is made: where it will be, and with what strides.

Layout is nothing more than strides. A convolution's result keeps its NCHW shape but lies channels
last, and transposes, slices and broadcasts are views that cost nothing.
"""

from collections.abc import Sequence

import attrs

from calrt_async.core.tensors import Shape, TensorType

Strides = tuple[int, ...]
Order = Sequence[int]
"""Axes from the slowest in memory to the fastest."""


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
        if shape == self.shape:
            return self
        own = [0 if n == 1 else stride for n, stride in zip(self.shape, self.strides, strict=True)]
        return self.view(shape, (0,) * (len(shape) - len(own)) + tuple(own))

    def reshaped(self, shape: Shape) -> "View | None":
        """A view with the same elements in the same order, if strides can express it."""
        runs, (run_strides,) = coalesce(self.shape, [self.strides])
        strides, stride, left = [], self.dtype.itemsize, 1
        for extent in reversed(shape):
            if extent > 1:
                if left == 1:
                    left, stride = runs.pop(), run_strides.pop()
                if left % extent:
                    return None
                left //= extent
            strides.append(stride)
            stride *= extent
        return self.view(shape, tuple(strides[::-1]))

    def is_dense(self, order: Order | None = None) -> bool:
        expected = self.dtype.itemsize
        for axis in reversed(range(len(self.shape)) if order is None else order):
            if self.shape[axis] != 1 and self.strides[axis] != expected:
                return False
            expected *= self.shape[axis]
        return True

    def has_packed(self, axis: int) -> bool:
        return self.shape[axis] == 1 or self.strides[axis] == self.dtype.itemsize

    def order(self) -> list[int]:
        """Axes of size 1 and broadcast ones say nothing about it, and keep their places."""
        order = list(range(len(self.shape)))
        telling = [i for i in order if self.shape[i] > 1 and self.strides[i]]
        by_stride = sorted(telling, key=lambda i: -abs(self.strides[i]))
        if by_stride != telling:
            for place, axis in zip(telling, by_stride, strict=True):
                order[place] = axis
        return order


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
        if extent == 1:
            continue
        if extents and all([new[-1] == old[axis] * extent for old, new in pairs]):  # noqa: C419
            extents[-1] *= extent
            for old, new in pairs:
                new[-1] = old[axis]
        else:
            extents.append(extent)
            for old, new in pairs:
                new.append(old[axis])
    return extents, merged
