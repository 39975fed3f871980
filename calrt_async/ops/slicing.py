"""Operators that cut a part out of a tensor, or put a border around it."""

from typing import Any, NamedTuple

import attrs
import numpy as np

from calrt_async.core.dtypes import INDICES, STRING
from calrt_async.core.tape import pinned
from calrt_async.core.tensors import TensorType
from calrt_async.errors import InputError, ModelError
from calrt_async.ops.base import Operator, operator
from calrt_async.ops.checks import (
    integers,
    known,
    listed,
    require_at_least,
    require_choice,
    require_dtype,
    require_same_dtype,
    require_scalar,
    resolve_axes,
    resolve_axis,
)

Widths = list[tuple[int, int]]
"""For each axis, how many elements are added before and after it. Negative ones are cut off."""


class Span(NamedTuple):
    """The positions along an axis that a slice keeps."""

    start: int
    size: int
    step: int = 1

    def as_slice(self) -> slice:
        stop = self.start + self.size * self.step
        return slice(self.start, None if stop < 0 else stop, self.step)


@operator("Slice")
@attrs.frozen
class Slice(Operator):
    """The bounds are attributes before opset 10, and inputs from then on."""

    static_inputs = (1, 2, 3, 4)
    starts: tuple[int, ...] | None = None
    ends: tuple[int, ...] | None = None
    axes: tuple[int, ...] | None = None

    def spans(
        self,
        x: TensorType,
        starts: TensorType | None = None,
        ends: TensorType | None = None,
        axes: TensorType | None = None,
        steps: TensorType | None = None,
    ) -> list[Span]:
        """One for each axis of `x`."""
        firsts, stops = listed(self.starts, starts), listed(self.ends, ends)
        if firsts is None or stops is None:
            raise ModelError("starts and ends are required")
        named = listed(self.axes, axes) or range(len(firsts))
        strides = listed(None, steps) or [1] * len(firsts)
        if not len(firsts) == len(stops) == len(named) == len(strides):
            raise ModelError("starts, ends, axes and steps must have one length")
        spans = [Span(0, extent) for extent in x.shape]
        for index, axis in enumerate(resolve_axes(named, len(spans))):
            spans[axis] = _clamped(firsts[index], stops[index], strides[index], x.shape[axis])
        return spans

    def infer_types(self, x: TensorType, *bounds: TensorType | None) -> tuple[TensorType, ...]:
        return (TensorType(x.dtype, tuple([span.size for span in self.spans(x, *bounds)])),)

    def compute(
        self,
        x: np.ndarray,
        starts: np.ndarray | None = None,
        ends: np.ndarray | None = None,
        axes: np.ndarray | None = None,
        steps: np.ndarray | None = None,
    ) -> np.ndarray:
        spans = self.spans(TensorType.of(x), *map(known, (starts, ends, axes, steps)))
        index: tuple[Any, ...] = (*[span.as_slice() for span in spans], ...)
        return x[index]


def _clamped(start: int, stop: int, step: int, extent: int) -> Span:
    if (step := pinned(step)) == 0:
        raise ModelError("a step is zero")
    start, stop = (at + extent if at < 0 else at for at in (start, stop))
    # Unlike Python, ONNX starts a backward slice at the first element if told to start before it.
    last, before = (extent, 0) if step > 0 else (extent - 1, -1)
    start, stop = min(max(start, 0), last), min(max(stop, before), last)
    size = -((start - stop) // step)
    if size <= 0:
        return Span(0, 0)
    # With one element the step no longer matters, and a huge one would overflow as a stride.
    return Span(start, size, 1 if step != 1 and size == 1 else step)


@operator("Gather")
@attrs.frozen
class Gather(Operator):
    axis: int = 0

    def check(self, x: TensorType, indices: TensorType) -> None:
        require_dtype(indices, INDICES)
        if indices.value is not None:
            require_in_range(indices.value, x.shape[resolve_axis(self.axis, len(x.shape))])

    def infer_types(self, x: TensorType, indices: TensorType) -> tuple[TensorType, ...]:
        axis = resolve_axis(self.axis, len(x.shape))
        return (TensorType(x.dtype, x.shape[:axis] + indices.shape + x.shape[axis + 1 :]),)

    def compute(self, x: np.ndarray, indices: np.ndarray) -> np.ndarray:
        require_in_range(indices, x.shape[self.axis])
        return np.asarray(x.take(indices, self.axis), x.dtype)


def require_in_range(indices: np.ndarray, extent: int) -> None:
    """Indices count from the front of an axis, or from its back if they are negative."""
    if indices.size == 0:
        return
    for index in (indices.item(),) if indices.size == 1 else (indices.min(), indices.max()):
        if not -extent <= index < extent:
            raise InputError(f"index {index} is out of range for an axis of {extent}")


@operator("Pad", since=2)
@attrs.frozen
class Pad(Operator):
    """The widths and the value are attributes before opset 11, and inputs from then on."""

    static_inputs = (1, 3)
    mode: str = "constant"
    pads: tuple[int, ...] | None = None
    value: float | None = None

    def __attrs_post_init__(self) -> None:
        require_choice("mode", self.mode, ("constant", "reflect", "edge", "wrap"))

    def widths(
        self,
        x: TensorType,
        pads: TensorType | None = None,
        value: TensorType | None = None,
        axes: TensorType | None = None,
    ) -> Widths:
        amounts = listed(self.pads, pads) or []
        named = range(x.rank) if axes is None else resolve_axes(integers(axes.value), x.rank)
        if len(amounts) != 2 * len(named):
            raise ModelError(f"there are {len(amounts)} pads for {len(named)} axes")
        widths = [(0, 0)] * x.rank
        for index, axis in enumerate(named):
            begin, end = widths[axis] = amounts[index], amounts[index + len(named)]
            kept = x.shape[axis] + min(begin, 0) + min(end, 0)
            repeats_nothing = self.mode != "constant" and kept <= 0 and max(begin, end) > 0
            if repeats_nothing or x.shape[axis] + begin + end < 0:
                raise ModelError(
                    f"an axis of {x.shape[axis]} cannot take {self.mode} pads of {begin} and {end}"
                )
        return widths

    def fill(self, value: np.ndarray | None) -> np.ndarray | float | None:
        """What constant mode pads with. None stands for zero, or the empty string."""
        return self.value if value is None or value.size == 0 else value.reshape(())

    def check(
        self,
        x: TensorType,
        pads: TensorType | None = None,
        value: TensorType | None = None,
        axes: TensorType | None = None,
    ) -> None:
        if value is not None and value.size:
            require_same_dtype(x, value)
            require_scalar(value, "constant_value")

    def infer_types(self, x: TensorType, *settings: TensorType | None) -> tuple[TensorType, ...]:
        return (_padded_type(x, self.widths(x, *settings)),)

    def compute(
        self,
        x: np.ndarray,
        pads: np.ndarray | None = None,
        value: np.ndarray | None = None,
        axes: np.ndarray | None = None,
    ) -> np.ndarray:
        widths = self.widths(TensorType.of(x), known(pads), None, known(axes))
        if self.mode == "constant":
            return _pad_constant(x, widths, self.fill(value))
        cuts = [(min(begin, 0), min(end, 0)) for begin, end in widths]
        kept = _pad_constant(x, cuts, None) if np.any(cuts) else x
        borders = [(max(begin, 0), max(end, 0)) for begin, end in widths]
        return np.pad(kept, borders, self.mode) if np.any(borders) else kept  # type: ignore[call-overload]


@operator("CenterCropPad", since=18)
@attrs.frozen
class CenterCropPad(Operator):
    static_inputs = (1,)
    axes: tuple[int, ...] | None = None

    def widths(self, x: TensorType, shape: TensorType) -> Widths:
        targets = integers(shape.value)
        require_at_least("sizes", targets, 0)
        named = range(x.rank) if self.axes is None else resolve_axes(self.axes, x.rank)
        if len(targets) != len(named):
            raise ModelError(f"there are {len(targets)} sizes for {len(named)} axes")
        widths = [(0, 0)] * x.rank
        for axis, target in zip(named, targets, strict=True):
            change = target - x.shape[axis]
            begin = change // 2 if change > 0 else -(-change // 2)
            widths[axis] = (begin, change - begin)
        return widths

    def infer_types(self, x: TensorType, shape: TensorType) -> tuple[TensorType, ...]:
        return (_padded_type(x, self.widths(x, shape)),)

    def compute(self, x: np.ndarray, shape: np.ndarray) -> np.ndarray:
        return _pad_constant(x, self.widths(TensorType.of(x), TensorType.of(shape)), None)


def _padded_type(x: TensorType, widths: Widths) -> TensorType:
    shape = [extent + begin + end for extent, (begin, end) in zip(x.shape, widths, strict=True)]
    return TensorType(x.dtype, tuple(shape))


def _pad_constant(x: np.ndarray, widths: Widths, fill: np.ndarray | float | None) -> np.ndarray:
    zero = "" if x.dtype == STRING else 0
    shape = _padded_type(TensorType.of(x), widths).shape
    y = np.full(shape, zero if fill is None else fill, x.dtype)
    source, target = [], []
    for extent, (begin, end) in zip(x.shape, widths, strict=True):
        kept = max(extent + min(begin, 0) + min(end, 0), 0)
        source.append(slice(max(-begin, 0), max(-begin, 0) + kept))
        target.append(slice(max(begin, 0), max(begin, 0) + kept))
    y[tuple(target)] = x[tuple(source)]
    return y
