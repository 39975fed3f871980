"""Softmax and its relatives."""

import math

import attrs
import numpy as np

from calrt_async.core.dtypes import FLOATS, widen
from calrt_async.core.tensors import TensorType
from calrt_async.ops.base import Operator, operator
from calrt_async.ops.checks import require_dtype, resolve_axis


@attrs.frozen
class SoftmaxLike(Operator):
    axis: int | None = None
    opset: int = 13

    def axes(self, rank: int) -> tuple[int, ...]:
        """The consecutive axes to normalise over: before opset 13, all from `axis` on."""
        if self.opset < 13:
            return tuple(range(resolve_axis(1 if self.axis is None else self.axis, rank), rank))
        return (resolve_axis(-1 if self.axis is None else self.axis, rank),)

    def formula(self, x: np.ndarray) -> np.ndarray:
        """The result along the middle one of three axes."""
        raise NotImplementedError

    def check(self, x: TensorType) -> None:
        require_dtype(x, FLOATS)
        self.axes(x.rank)

    def infer_types(self, x: TensorType) -> tuple[TensorType, ...]:
        return (TensorType(x.dtype, x.shape),)

    def compute(self, x: np.ndarray) -> np.ndarray:
        if x.size == 0:
            return x
        axes = self.axes(x.ndim)
        folded = x.reshape(math.prod(x.shape[: axes[0]]), -1, math.prod(x.shape[axes[-1] + 1 :]))
        return self.formula(widen(folded)).reshape(x.shape).astype(x.dtype, copy=False)


@operator("Softmax")
class Softmax(SoftmaxLike):
    def formula(self, x: np.ndarray) -> np.ndarray:
        powers = np.exp(x - x.max(1, keepdims=True))
        return powers / powers.sum(1, keepdims=True)


@operator("LogSoftmax")
class LogSoftmax(SoftmaxLike):
    def formula(self, x: np.ndarray) -> np.ndarray:
        shifted = x - x.max(1, keepdims=True)
        # The maximum's term is exactly 1. Summing without it keeps the digits of a tiny rest.
        rest = np.exp(shifted)
        np.put_along_axis(rest, x.argmax(1, keepdims=True), 0, 1)
        return shifted - np.log1p(rest.sum(1, keepdims=True))


@operator("Hardmax")
class Hardmax(SoftmaxLike):
    def formula(self, x: np.ndarray) -> np.ndarray:
        return np.arange(x.shape[1])[:, None] == x.argmax(1, keepdims=True)
