"""Pooling over any number of spatial axes."""

import math
from functools import reduce

import attrs
import numpy as np

from calrt_async.core.dtypes import FLOATS, INT64, NUMBERS, widen
from calrt_async.core.tensors import Shape, TensorType
from calrt_async.errors import ModelError, UnsupportedError
from calrt_async.ops.base import Operator, operator
from calrt_async.ops.checks import (
    integers,
    known,
    require_at_least,
    require_choice,
    require_dtype,
    require_rank,
    require_shape,
)
from calrt_async.ops.reductions import lowest
from calrt_async.ops.slicing import require_in_range
from calrt_async.ops.window import Window, Windowed

_COUNTS_AT_ONCE = 1 << 16  # their temporaries are ten times the size of the outputs that they serve


@attrs.frozen(kw_only=True)
class Pool(Windowed):
    # ONNX's shape inference rounds towards zero, so a map a little smaller than the window is
    # pooled whole. Models made for a larger input rely on that.
    first_window_may_overhang = True
    ceil_mode: int = 0

    def window(self, x: TensorType) -> Window:
        return self.slide(x.shape, self.kernel_shape, bool(self.ceil_mode))

    def check(self, x: TensorType) -> None:
        require_dtype(x, FLOATS)
        require_rank(x, 3)

    def infer_types(self, x: TensorType) -> tuple[TensorType, ...]:
        return (TensorType(x.dtype, x.shape[:2] + self.window(x).output),)


def _pool(x: np.ndarray, window: Window, combine: np.ufunc, start: float) -> np.ndarray:
    y = np.full(x.shape[:2] + window.output, start, x.dtype)
    for _, positions, pixels in window.taps(window.output, x.shape[2:]):
        combine(y[positions], x[pixels], out=y[positions])
    return y


@operator("MaxPool")
@attrs.frozen(kw_only=True)
class MaxPool(Pool):
    storage_order: int = 0
    output_count: int = 1

    def check(self, x: TensorType) -> None:
        require_dtype(x, NUMBERS)
        require_rank(x, 3)
        require_choice("storage_order", self.storage_order, (0, 1))

    def infer_types(self, x: TensorType) -> tuple[TensorType, ...]:
        shape = x.shape[:2] + self.window(x).output
        return (TensorType(x.dtype, shape), TensorType(INT64, shape))[: self.output_count]

    def compute(self, x: np.ndarray) -> tuple[np.ndarray, ...]:
        window, wide = self.window(TensorType.of(x)), widen(x)
        y = _pool(wide, window, np.maximum, lowest(wide.dtype))
        if self.output_count == 1:
            return (y.astype(x.dtype, copy=False),)
        return y.astype(x.dtype, copy=False), self._locate(y, wide, window)

    def _locate(self, maxima: np.ndarray, x: np.ndarray, window: Window) -> np.ndarray:
        """The flat index of the first tap that holds each maximum."""
        places = np.arange(x.size).reshape(x.shape)
        if self.storage_order:
            by_column = places.reshape(x.shape[:2] + x.shape[:1:-1])
            places = by_column.transpose(0, 1, *range(x.ndim - 1, 1, -1))
        found = np.full(maxima.shape, -1, INT64)
        for _, positions, pixels in window.taps(window.output, x.shape[2:]):
            is_maximum = (x[pixels] == maxima[positions]) | np.isnan(x[pixels])
            np.copyto(found[positions], places[pixels], where=is_maximum & (found[positions] < 0))
        return found


@operator("AveragePool")
@attrs.frozen(kw_only=True)
class AveragePool(Pool):
    count_include_pad: int = 0

    def window(self, x: TensorType) -> Window:
        window = super().window(x)
        if self.ceil_mode and self.count_include_pad and max(window.dilations) > 1:
            # ONNX's text leaves this divisor open. Its published test data counts the overhang,
            # while engines do not, so either answer would be wrong for someone.
            for axis, extent in enumerate(x.shape[2:]):
                start = (window.output[axis] - 1) * window.strides[axis] - window.pads_begin[axis]
                last = start + (window.kernel[axis] - 1) * window.dilations[axis]
                if last >= extent + window.pads_end[axis]:
                    raise UnsupportedError(
                        "count_include_pad is ambiguous for a dilated window that ceil_mode lets "
                        "hang over the padding; state the padding in pads instead"
                    )
        return window

    def counts(self, window: Window, extents: Shape) -> list[np.ndarray]:
        """Along each spatial axis, the taps that count at each output: the divisor's factors."""
        counts = []
        for axis, extent in enumerate(extents):
            begin, dilation = window.pads_begin[axis], window.dilations[axis]
            low, high = 0, extent
            if self.count_include_pad:
                low, high = -begin, extent + window.pads_end[axis]
            counts.append(np.empty(window.output[axis], np.int32))
            for at in range(0, window.output[axis], _COUNTS_AT_ONCE):
                part = counts[axis][at : at + _COUNTS_AT_ONCE]
                starts = np.arange(at, at + len(part)) * window.strides[axis] - begin
                first = np.maximum(-((starts - low) // dilation), 0)
                stop = np.minimum(-((starts - high) // dilation), window.kernel[axis])
                # A window that holds only padding sums to zero, and so is its average.
                part[:] = np.maximum(stop - first, 1)
        return counts

    def compute(self, x: np.ndarray) -> np.ndarray:
        window = self.window(TensorType.of(x))
        y = _pool(widen(x), window, np.add, 0)
        counts = [own.astype(y.dtype) for own in self.counts(window, x.shape[2:])]
        y /= reduce(np.multiply.outer, counts)
        return y.astype(x.dtype, copy=False)


@operator("LpPool", since=2)
@attrs.frozen(kw_only=True)
class LpPool(Pool):
    p: int = attrs.field(default=2, validator=lambda _, __, p: require_at_least("p", (p,), 1))

    def compute(self, x: np.ndarray) -> np.ndarray:
        sums = _pool(np.abs(widen(x)) ** self.p, self.window(TensorType.of(x)), np.add, 0)
        return (sums ** (1 / self.p)).astype(x.dtype, copy=False)


class GlobalPool(Operator):
    __slots__ = ()

    def window(self, x: TensorType) -> Window:
        ones, zeros = (1,) * (x.rank - 2), (0,) * (x.rank - 2)
        return Window(x.shape[2:], ones, ones, zeros, zeros, ones)

    def over(self, x: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
        raise NotImplementedError

    def check(self, x: TensorType) -> None:
        require_dtype(x, FLOATS)
        require_rank(x, 2)

    def infer_types(self, x: TensorType) -> tuple[TensorType, ...]:
        return (TensorType(x.dtype, x.shape[:2] + (1,) * (x.rank - 2)),)

    def compute(self, x: np.ndarray) -> np.ndarray:
        return self.over(widen(x), tuple(range(2, x.ndim))).astype(x.dtype, copy=False)


@operator("GlobalAveragePool")
class GlobalAveragePool(GlobalPool):
    def over(self, x: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
        return x.sum(axes, keepdims=True) / math.prod(x.shape[2:])


@operator("GlobalMaxPool")
class GlobalMaxPool(GlobalPool):
    def over(self, x: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
        return x.max(axes, keepdims=True, initial=-np.inf)


@operator("GlobalLpPool", since=2)
@attrs.frozen
class GlobalLpPool(GlobalPool):
    p: int = 2

    def __attrs_post_init__(self) -> None:
        require_at_least("p", (self.p,), 1)

    def over(self, x: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
        return (np.abs(x) ** self.p).sum(axes, keepdims=True) ** (1 / self.p)


@operator("MaxUnpool", since=9)
class MaxUnpool(Windowed):
    static_inputs = (2,)

    def check(self, x: TensorType, indices: TensorType, shape: TensorType | None = None) -> None:
        require_dtype(x, FLOATS)
        require_rank(x, 3)
        require_dtype(indices, (INT64,))
        require_shape(indices, x.shape, "the indices")

    def infer_types(
        self, x: TensorType, indices: TensorType, shape: TensorType | None = None
    ) -> tuple[TensorType, ...]:
        rank = x.rank - 2
        strides, _, pads = self.spelled_out(self.kernel_shape, rank)
        extents = list(x.shape[:2])
        for axis, extent in enumerate(x.shape[2:]):
            reach = (extent - 1) * strides[axis] + self.kernel_shape[axis]
            extents.append(reach - pads[axis] - pads[rank + axis])
        if shape is not None:
            extents = integers(shape.value)
        if len(extents) != x.rank or tuple(extents[:2]) != x.shape[:2] or min(extents) < 0:
            raise ModelError(f"shape {list(x.shape)} cannot be unpooled to {extents}")
        return (TensorType(x.dtype, tuple(extents)),)

    def compute(
        self, x: np.ndarray, indices: np.ndarray, shape: np.ndarray | None = None
    ) -> np.ndarray:
        (output,) = self.infer_types(TensorType.of(x), TensorType.of(indices), known(shape))
        require_in_range(indices, output.size)
        y = np.zeros(output.shape, x.dtype)
        y.put(indices, x)
        return y
