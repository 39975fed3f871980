"""Matrix products."""

import attrs
import numpy as np

from calrt_async.core.dtypes import NUMBERS, widen
from calrt_async.core.tensors import Shape, TensorType
from calrt_async.errors import ModelError
from calrt_async.ops.base import Operator, operator
from calrt_async.ops.checks import (
    broadcast,
    require_broadcasts_to,
    require_dtype,
    require_rank,
    require_same_dtype,
)


def product_shape(a: Shape, b: Shape) -> Shape:
    """The shape of `a @ b`: leading axes broadcast, and a vector loses its only axis."""
    if not a or not b or a[-1] != b[-2 if len(b) > 1 else 0]:
        raise ModelError(f"matrices of shapes {list(a)} and {list(b)} cannot be multiplied")
    columns = b[-1:] if len(b) > 1 else ()
    return broadcast(a[:-2], b[:-2]) + a[-2:-1] + columns


@operator("MatMul")
class MatMul(Operator):
    __slots__ = ()

    def check(self, a: TensorType, b: TensorType) -> None:
        require_dtype(a, NUMBERS)
        require_same_dtype(a, b)

    def infer_types(self, a: TensorType, b: TensorType) -> tuple[TensorType, ...]:
        return (TensorType(a.dtype, product_shape(a.shape, b.shape)),)

    def compute(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return (widen(a) @ widen(b)).astype(a.dtype, copy=False)


@operator("Gemm", since=7)
@attrs.frozen
class Gemm(Operator):
    """From opset 29, A may have any rank above 0."""

    alpha: float = 1.0
    beta: float = 1.0
    transA: int = 0
    transB: int = 0
    opset: int = 13

    def check(self, a: TensorType, b: TensorType, c: TensorType | None = None) -> None:
        require_dtype(a, NUMBERS)
        require_same_dtype(a, b, c)
        require_rank(b, 2, 2)
        if self.opset < 29:
            require_rank(a, 2, 2)

    def infer_types(
        self, a: TensorType, b: TensorType, c: TensorType | None = None
    ) -> tuple[TensorType, ...]:
        left = a.shape[:-2] + a.shape[-2:][::-1] if self.transA else a.shape
        shape = product_shape(left, b.shape[::-1] if self.transB else b.shape)
        require_broadcasts_to(c, shape, "C")
        return (TensorType(a.dtype, shape),)

    def compute(self, a: np.ndarray, b: np.ndarray, c: np.ndarray | None = None) -> np.ndarray:
        left = a.mT if self.transA and a.ndim > 1 else a
        y = _scaled(widen(left) @ widen(b.T if self.transB else b), self.alpha)
        if c is not None and self.beta:
            y = y + _scaled(widen(c), self.beta)
        return y.astype(a.dtype, copy=False)


def _scaled(x: np.ndarray, factor: float) -> np.ndarray:
    """A factor of 1 leaves integers exact."""
    return x if factor == 1 else x * factor
