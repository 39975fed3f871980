"""Masks and simple matrices: triangles, identities, one-hot rows, and the determinant."""

import attrs
import numpy as np

from calrt_async.core import dtypes
from calrt_async.core.tensors import TensorType
from calrt_async.errors import ModelError
from calrt_async.ops.base import Operator, operator
from calrt_async.ops.checks import require_dtype, require_rank, resolve_axis, single


@operator("Trilu", since=14)
@attrs.frozen(kw_only=True)
class Trilu(Operator):
    upper: int = 1

    def infer_types(self, x: TensorType, k: TensorType | None = None) -> tuple[TensorType, ...]:
        require_rank(x, 2)
        return (TensorType(x.dtype, x.shape),)

    def compute(self, x: np.ndarray, k: np.ndarray | None = None) -> np.ndarray:
        rows, columns = x.shape[-2:]
        diagonal = 0 if k is None else min(max(single(k, "k"), -rows), columns)
        row, column = np.arange(rows)[:, None] + diagonal, np.arange(columns)
        blank = np.array("" if x.dtype == dtypes.STRING else 0, x.dtype)
        return np.where(column >= row if self.upper else column <= row, x, blank)


@operator("EyeLike", since=9)
@attrs.frozen(kw_only=True)
class EyeLike(Operator):
    dtype: int | None = None
    k: int = 0

    def infer_types(self, x: TensorType) -> tuple[TensorType, ...]:
        require_rank(x, 2, 2)
        dtype = x.dtype if self.dtype is None else dtypes.from_onnx(self.dtype)
        return (TensorType(dtype, x.shape),)

    def compute(self, x: np.ndarray) -> np.ndarray:
        (y,) = self.infer_types(TensorType.of(x))
        return np.eye(len(x), x.shape[1], self.k, y.dtype)


@operator("OneHot", since=9)
@attrs.frozen(kw_only=True)
class OneHot(Operator):
    """An index that is out of range selects nothing."""

    static_inputs = (1,)

    axis: int = -1

    def infer_types(
        self, indices: TensorType, depth: TensorType, values: TensorType
    ) -> tuple[TensorType, ...]:
        require_dtype(indices, dtypes.NUMBERS)
        if values.shape != (2,):
            raise ModelError(f"values have shape {list(values.shape)}; expected [2]")
        shape = list(indices.shape)
        shape.insert(resolve_axis(self.axis, indices.rank + 1), int(single(depth.value, "depth")))
        return (TensorType(values.dtype, tuple(shape)),)

    def compute(self, indices: np.ndarray, depth: np.ndarray, values: np.ndarray) -> np.ndarray:
        classes = int(single(depth, "depth"))
        chosen = indices.astype(np.int64)
        chosen = np.where(chosen < 0, chosen + classes, chosen)
        hot = np.moveaxis(chosen[..., None] == np.arange(classes), -1, self.axis)
        return np.where(hot, values[1:], values[:1])


@operator("Det", since=11)
@attrs.frozen
class Det(Operator):
    def infer_types(self, x: TensorType) -> tuple[TensorType, ...]:
        require_dtype(x, dtypes.FLOATS)
        if x.rank < 2 or x.shape[-1] != x.shape[-2]:
            raise ModelError(f"shape {list(x.shape)} does not end in square matrices")
        return (TensorType(x.dtype, x.shape[:-2]),)

    def compute(self, x: np.ndarray) -> np.ndarray:
        return np.linalg.det(dtypes.widen(x)).astype(x.dtype)
