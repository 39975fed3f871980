"""Operators that run along one axis, from its start or from its end."""

from typing import ClassVar

import attrs
import numpy as np

from calrt_async.core import dtypes
from calrt_async.core.tensors import TensorType
from calrt_async.errors import InputError, ModelError
from calrt_async.ops.base import Operator, operator
from calrt_async.ops.checks import require_dtype, require_rank, resolve_axis, single


@attrs.frozen(kw_only=True)
class _Accumulation(Operator):
    combine: ClassVar[np.ufunc]

    exclusive: int = 0
    reverse: int = 0

    def infer_types(self, x: TensorType, axis: TensorType) -> tuple[TensorType, ...]:
        require_dtype(x, dtypes.NUMBERS)
        require_dtype(axis, dtypes.INDICES)
        return (TensorType(x.dtype, x.shape),)

    def compute(self, x: np.ndarray, axis: np.ndarray) -> np.ndarray:
        along = resolve_axis(single(axis, "axis"), x.ndim)
        step = -1 if self.reverse else 1
        terms = np.moveaxis(dtypes.widen(x), along, 0)[::step]
        totals = self.combine.accumulate(terms, dtype=terms.dtype)
        if self.exclusive:
            totals = np.roll(totals, 1, axis=0)
            totals[:1] = self.combine.identity
        return np.moveaxis(totals[::step], 0, along).astype(x.dtype, copy=False)


@operator("CumSum", since=11)
@attrs.frozen(kw_only=True)
class CumSum(_Accumulation):
    combine = np.add


@operator("CumProd", since=26)
@attrs.frozen(kw_only=True)
class CumProd(_Accumulation):
    combine = np.multiply


@operator("LogCumSumExp", since=29)
@attrs.frozen(kw_only=True)
class LogCumSumExp(Operator):
    axis: int = 0

    def check(self, x: TensorType) -> None:
        require_dtype(x, dtypes.FLOATS)
        resolve_axis(self.axis, x.rank)

    def compute(self, x: np.ndarray) -> np.ndarray:
        return np.logaddexp.accumulate(dtypes.widen(x), self.axis).astype(x.dtype, copy=False)


@operator("ReverseSequence", since=10)
@attrs.frozen(kw_only=True)
class ReverseSequence(Operator):
    batch_axis: int = 1
    time_axis: int = 0

    def check(self, x: TensorType, lengths: TensorType) -> None:
        require_rank(x, 2)
        require_dtype(lengths, dtypes.INDICES)
        if {self.batch_axis, self.time_axis} != {0, 1}:
            raise ModelError("batch_axis and time_axis must be 0 and 1, in either order")
        if lengths.shape != (x.shape[self.batch_axis],):
            raise ModelError(f"expected {x.shape[self.batch_axis]} sequence lengths")

    def compute(self, x: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        by_time = x.swapaxes(0, self.time_axis)
        if ((lengths < 0) | (lengths > len(by_time))).any():
            raise InputError(f"sequence_lens must lie between 0 and {len(by_time)}")
        time = np.arange(len(by_time))[:, None]
        source = np.where(time < lengths, lengths - 1 - time, time)
        return by_time[source, np.arange(len(lengths))].swapaxes(0, self.time_axis)
