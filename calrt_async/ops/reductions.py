"""Reductions over chosen axes."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import attrs
import numpy as np

from calrt_async.core.dtypes import BOOL, BOOLS, INT64, INTEGERS, NUMBERS, widen
from calrt_async.core.tensors import Shape, TensorType
from calrt_async.errors import ModelError
from calrt_async.ops.base import Operator, operator
from calrt_async.ops.checks import known, listed, require_dtype, resolve_axis

Axes = tuple[int, ...]


def lowest(dtype: np.dtype) -> Any:
    """The maximum of no values."""
    return False if dtype == BOOL else np.iinfo(dtype).min if dtype in INTEGERS else -np.inf


def highest(dtype: np.dtype) -> Any:
    """The minimum of no values."""
    return True if dtype == BOOL else np.iinfo(dtype).max if dtype in INTEGERS else np.inf


def _reduced_shape(shape: Shape, axes: Axes, keepdims: int) -> Shape:
    if keepdims:
        return tuple([1 if axis in axes else extent for axis, extent in enumerate(shape)])
    return tuple([extent for axis, extent in enumerate(shape) if axis not in axes])


@attrs.frozen
class Reduction(Operator):
    """The axes are an attribute in older opsets, and an input in newer ones."""

    static_inputs = (1,)
    accepts: ClassVar[frozenset[np.dtype]] = NUMBERS
    axes: tuple[int, ...] | None = None
    keepdims: int = 1
    noop_with_empty_axes: int = 0

    def reduced_axes(self, x: TensorType, axes: TensorType | None = None) -> Axes:
        """In rising order. With none, each element is reduced alone: ReduceL1 is then Abs."""
        given, rank = listed(self.axes, axes), x.rank
        if given:
            return tuple(sorted({resolve_axis(axis, rank) for axis in given}))
        return () if self.noop_with_empty_axes else tuple(range(rank))

    def formula(self, x: np.ndarray, axes: Axes) -> Any:
        """The result without the reduced axes."""
        raise NotImplementedError

    def check(self, x: TensorType, axes: TensorType | None = None) -> None:
        require_dtype(x, self.accepts)

    def infer_types(self, x: TensorType, axes: TensorType | None = None) -> tuple[TensorType, ...]:
        shape = _reduced_shape(x.shape, self.reduced_axes(x, axes), self.keepdims)
        return (TensorType(x.dtype, shape),)

    def compute(self, x: np.ndarray, axes: np.ndarray | None = None) -> np.ndarray:
        reduced = self.reduced_axes(TensorType.of(x), known(axes))
        y = np.asarray(self.formula(widen(x), reduced)).astype(x.dtype, copy=False)
        return y.reshape(_reduced_shape(x.shape, reduced, self.keepdims))


def _define(
    op_type: str,
    formula: Callable[[np.ndarray, Axes], Any],
    accepts: frozenset[np.dtype] = NUMBERS,
) -> type[Reduction]:
    members = {"__slots__": (), "formula": staticmethod(formula), "accepts": accepts}
    return operator(op_type)(type(op_type, (Reduction,), members))


def _sum(x: np.ndarray, axes: Axes) -> Any:
    # Along any axis but the last, numpy adds one value at a time, and float32 would drift.
    return x.sum(axes, np.float64 if x.dtype.kind == "f" else None)


def _mean(x: np.ndarray, axes: Axes) -> Any:
    total, count = _sum(x, axes), math.prod([x.shape[axis] for axis in axes])
    return (total - np.fmod(total, count)) // count if x.dtype in INTEGERS else total / count


def _log_sum_exp(x: np.ndarray, axes: Axes) -> Any:
    x = x.astype(np.float64)
    peak = x.max(axes, keepdims=True, initial=-np.inf)
    peak = np.where(np.isfinite(peak), peak, 0)
    return np.log(np.exp(x - peak).sum(axes)) + peak.squeeze(axes)


def _max(x: np.ndarray, axes: Axes) -> Any:
    return x.max(axes, initial=lowest(x.dtype))


def _min(x: np.ndarray, axes: Axes) -> Any:
    return x.min(axes, initial=highest(x.dtype))


ReduceSum = _define("ReduceSum", _sum)
ReduceMean = _define("ReduceMean", _mean)
ReduceProd = _define("ReduceProd", lambda x, axes: x.prod(axes))
ReduceMax = _define("ReduceMax", _max, NUMBERS | BOOLS)
ReduceMin = _define("ReduceMin", _min, NUMBERS | BOOLS)
ReduceL1 = _define("ReduceL1", lambda x, axes: _sum(np.abs(x), axes))
ReduceL2 = _define("ReduceL2", lambda x, axes: np.sqrt(np.square(x, dtype=np.float64).sum(axes)))
ReduceSumSquare = _define("ReduceSumSquare", lambda x, axes: _sum(x * x, axes))
ReduceLogSum = _define("ReduceLogSum", lambda x, axes: np.log(_sum(x, axes)))
ReduceLogSumExp = _define("ReduceLogSumExp", _log_sum_exp)


@attrs.frozen
class ArgReduction(Operator):
    axis: int = 0
    keepdims: int = 1
    select_last_index: int = 0

    def first_index(self, x: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def check(self, x: TensorType) -> None:
        require_dtype(x, NUMBERS)
        if x.shape[resolve_axis(self.axis, x.rank)] == 0:
            raise ModelError(f"axis {self.axis} of shape {list(x.shape)} is empty")

    def infer_types(self, x: TensorType) -> tuple[TensorType, ...]:
        axis = resolve_axis(self.axis, x.rank)
        return (TensorType(INT64, _reduced_shape(x.shape, (axis,), self.keepdims)),)

    def compute(self, x: np.ndarray) -> np.ndarray:
        if self.select_last_index:
            index = x.shape[self.axis] - 1 - self.first_index(np.flip(widen(x), self.axis))
        else:
            index = self.first_index(widen(x))
        return np.asarray(index, INT64)


@operator("ArgMax")
class ArgMax(ArgReduction):
    def first_index(self, x: np.ndarray) -> np.ndarray:
        return x.argmax(self.axis, keepdims=bool(self.keepdims))


@operator("ArgMin")
class ArgMin(ArgReduction):
    def first_index(self, x: np.ndarray) -> np.ndarray:
        return x.argmin(self.axis, keepdims=bool(self.keepdims))
