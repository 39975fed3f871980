"""Picking elements by value. Apart from TopK, how many are picked depends on the data."""

import attrs
import numpy as np

from calrt_async.core import dtypes
from calrt_async.core.limits import check_size
from calrt_async.core.tensors import TensorType
from calrt_async.errors import InputError, ModelError
from calrt_async.ops.base import Operator, operator
from calrt_async.ops.checks import require_dtype, resolve_axis, single


@operator("TopK")
@attrs.frozen(kw_only=True)
class TopK(Operator):
    """Of equal elements, the earlier comes first. `k` was an attribute until opset 10."""

    static_inputs = (1,)

    axis: int = -1
    k: int | None = None
    largest: int = 1
    sorted: int = 1

    def infer_types(self, x: TensorType, k: TensorType | None = None) -> tuple[TensorType, ...]:
        require_dtype(x, dtypes.NUMBERS)
        axis = resolve_axis(self.axis, x.rank)
        count = self._count(k.value if k else None, x.shape[axis])
        shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
        return TensorType(x.dtype, shape), TensorType(dtypes.INT64, shape)

    def compute(self, x: np.ndarray, k: np.ndarray | None = None) -> tuple[np.ndarray, ...]:
        keys = np.moveaxis(dtypes.widen(x), self.axis, -1)
        if self.largest:
            # Negating the lowest integer would overflow; its complement does not.
            keys = ~keys if x.dtype in dtypes.INTEGERS else -keys
        indices = np.moveaxis(_smallest(keys, self._count(k, keys.shape[-1])), -1, self.axis)
        return np.take_along_axis(x, indices, self.axis), indices.astype(np.int64, copy=False)

    def _count(self, k: np.ndarray | None, available: int) -> int:
        count = self.k if k is None else int(single(k, "K"))
        if count is None:
            raise ModelError("K is missing")
        if not 0 <= count <= available:
            raise InputError(f"K is {count}, but the axis has {available} elements")
        return count


def _smallest(keys: np.ndarray, count: int) -> np.ndarray:
    """The start of a stable argsort, without sorting a whole vocabulary for its best few."""
    if 0 < 4 * count < keys.shape[-1]:
        cutoff = np.partition(keys, count - 1)[..., count - 1 : count]
        kept = keys <= cutoff
        if (kept.sum(axis=-1) == count).all():  # no tie or NaN at the cutoff
            candidates = np.nonzero(kept)[-1].reshape(*keys.shape[:-1], count)
            order = np.argsort(np.take_along_axis(keys, candidates, -1), kind="stable")
            return np.take_along_axis(candidates, order, -1)
    return np.argsort(keys, kind="stable")[..., :count]


@operator("NonZero", since=9)
@attrs.frozen
class NonZero(Operator):
    dynamic = True

    def compute(self, x: np.ndarray) -> np.ndarray:
        present = x.astype(bool, copy=False)
        check_size((x.ndim, int(np.count_nonzero(present))), dtypes.INT64.itemsize)
        return np.argwhere(present).T.astype(np.int64, copy=False)


@operator("Compress", since=9)
@attrs.frozen(kw_only=True)
class Compress(Operator):
    dynamic = True

    axis: int | None = None

    def compute(self, x: np.ndarray, condition: np.ndarray) -> np.ndarray:
        if condition.ndim != 1:
            raise ModelError(f"the condition has rank {condition.ndim}; expected 1")
        length = x.size if self.axis is None else x.shape[resolve_axis(self.axis, x.ndim)]
        return np.compress(condition[:length], x, self.axis)


@operator("Unique", since=11)
@attrs.frozen(kw_only=True)
class Unique(Operator):
    dynamic = True

    axis: int | None = None
    sorted: int = 1

    def compute(self, x: np.ndarray) -> tuple[np.ndarray, ...]:
        axis = None if self.axis is None else resolve_axis(self.axis, x.ndim)
        keys = x.astype(str) if x.dtype == dtypes.STRING else dtypes.widen(x)
        _, first, inverse, counts = np.unique(
            keys, return_index=True, return_inverse=True, return_counts=True, axis=axis
        )
        inverse = inverse.ravel()
        if not self.sorted:
            order = np.argsort(first)
            first, inverse, counts = first[order], np.argsort(order)[inverse], counts[order]
        return x.take(first, axis), *(y.astype(np.int64) for y in (first, inverse, counts))
