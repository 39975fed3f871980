"""Reading and writing elements or slices at indices that a tensor gives."""

from typing import Final

import attrs
import numpy as np

from calrt_async.core import dtypes
from calrt_async.core.tensors import Shape, TensorType
from calrt_async.errors import InputError, ModelError
from calrt_async.ops.base import Operator, operator
from calrt_async.ops.checks import (
    require_choice,
    require_dtype,
    require_rank,
    require_same_dtype,
    require_shape,
    resolve_axis,
)
from calrt_async.ops.slicing import require_in_range

_COMBINERS: Final[dict[str, np.ufunc]] = {
    "add": np.add,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}


@operator("GatherElements", since=11)
@attrs.frozen(kw_only=True)
class GatherElements(Operator):
    axis: int = 0

    def check(self, data: TensorType, indices: TensorType) -> None:
        _check_element_indices(data, indices, self.axis)

    def infer_types(self, data: TensorType, indices: TensorType) -> tuple[TensorType, ...]:
        return (TensorType(data.dtype, indices.shape),)

    def compute(self, data: np.ndarray, indices: np.ndarray) -> np.ndarray:
        return data[_element_positions(data.shape, indices, self.axis)]


@operator("GatherND", since=11)
@attrs.frozen(kw_only=True)
class GatherND(Operator):
    batch_dims: int = 0

    def check(self, data: TensorType, indices: TensorType) -> None:
        _check_tuple_indices(data, indices, self.batch_dims)

    def infer_types(self, data: TensorType, indices: TensorType) -> tuple[TensorType, ...]:
        return (TensorType(data.dtype, _slices_shape(data.shape, indices.shape, self.batch_dims)),)

    def compute(self, data: np.ndarray, indices: np.ndarray) -> np.ndarray:
        return data[None][_tuple_positions(data.shape, indices, self.batch_dims)].reshape(
            _slices_shape(data.shape, indices.shape, self.batch_dims)
        )


@attrs.frozen(kw_only=True)
class _Scattering(Operator):
    reduction: str = "none"

    def __attrs_post_init__(self) -> None:
        require_choice("reduction", self.reduction, ("none", "mean", *_COMBINERS))

    def infer_types(self, data: TensorType, *rest: TensorType) -> tuple[TensorType, ...]:
        return (TensorType(data.dtype, data.shape),)

    def _check_updates(self, data: TensorType, updates: TensorType, shape: Shape) -> None:
        require_same_dtype(data, updates)
        if self.reduction != "none":
            require_dtype(data, dtypes.NUMBERS | dtypes.BOOLS)
        require_shape(updates, shape, "updates")

    def _scatter(
        self, data: np.ndarray, positions: tuple[np.ndarray, ...], updates: np.ndarray
    ) -> np.ndarray:
        if self.reduction == "mean":
            return _scatter_mean(data, positions, updates)
        result = data.copy()
        if self.reduction == "none":
            result[positions] = updates
        else:
            _COMBINERS[self.reduction].at(result, positions, updates)
        return result


@operator("ScatterElements", since=11)
@attrs.frozen(kw_only=True)
class ScatterElements(_Scattering):
    axis: int = 0

    def check(self, data: TensorType, indices: TensorType, updates: TensorType) -> None:
        _check_element_indices(data, indices, self.axis)
        self._check_updates(data, updates, indices.shape)

    def compute(self, data: np.ndarray, indices: np.ndarray, updates: np.ndarray) -> np.ndarray:
        return self._scatter(data, _element_positions(data.shape, indices, self.axis), updates)


@operator("Scatter", since=9)
@attrs.frozen(kw_only=True)
class Scatter(ScatterElements):
    """The name of ScatterElements before opset 11."""


@operator("ScatterND", since=11)
@attrs.frozen(kw_only=True)
class ScatterND(_Scattering):
    def check(self, data: TensorType, indices: TensorType, updates: TensorType) -> None:
        _check_tuple_indices(data, indices, 0)
        self._check_updates(data, updates, _slices_shape(data.shape, indices.shape, 0))

    def compute(self, data: np.ndarray, indices: np.ndarray, updates: np.ndarray) -> np.ndarray:
        return self._scatter(data[None], _tuple_positions(data.shape, indices, 0), updates)[0]


@operator("TensorScatter", since=24)
@attrs.frozen(kw_only=True)
class TensorScatter(Operator):
    """Write new positions into a key-value cache of fixed length."""

    axis: int = -2
    mode: str = "linear"

    def check(
        self, cache: TensorType, update: TensorType, starts: TensorType | None = None
    ) -> None:
        require_choice("mode", self.mode, ("linear", "circular"))
        require_same_dtype(cache, update)
        require_rank(update, cache.rank, cache.rank)
        axis = resolve_axis(self.axis, cache.rank)
        length = min(update.shape[axis], cache.shape[axis])
        if axis == 0 or update.shape != (*cache.shape[:axis], length, *cache.shape[axis + 1 :]):
            raise ModelError(
                f"an update of shape {list(update.shape)} does not fit along axis {axis} "
                f"of a cache of shape {list(cache.shape)}"
            )
        if starts is not None and (starts.dtype, starts.shape) != (dtypes.INT64, cache.shape[:1]):
            raise ModelError(f"write_indices must be int64 [{cache.shape[0]}]")

    def infer_types(self, cache: TensorType, *rest: TensorType | None) -> tuple[TensorType, ...]:
        return (TensorType(cache.dtype, cache.shape),)

    def compute(
        self, cache: np.ndarray, update: np.ndarray, starts: np.ndarray | None = None
    ) -> np.ndarray:
        batch, capacity, length = len(cache), cache.shape[self.axis], update.shape[self.axis]
        starts = np.zeros(batch, np.int64) if starts is None else starts
        if self.mode == "linear" and ((starts < 0) | (starts > capacity - length)).any():
            raise InputError(f"write_indices must lie between 0 and {capacity - length}")
        positions = (starts[:, None] % capacity + np.arange(length)) % capacity
        result = cache.copy()
        by_position = np.moveaxis(result, self.axis, 1)
        by_position[np.arange(batch)[:, None], positions] = np.moveaxis(update, self.axis, 1)
        return result


def _check_element_indices(data: TensorType, indices: TensorType, axis: int) -> None:
    require_dtype(indices, dtypes.INDICES)
    require_rank(indices, data.rank, data.rank)
    axis = resolve_axis(axis, data.rank)
    if any(indices.shape[other] > data.shape[other] for other in range(data.rank) if other != axis):
        raise ModelError(
            f"indices of shape {list(indices.shape)} reach past data of shape {list(data.shape)}"
        )


def _element_positions(shape: Shape, indices: np.ndarray, axis: int) -> tuple[np.ndarray, ...]:
    require_in_range(indices, shape[axis])
    positions: list[np.ndarray] = list(np.indices(indices.shape, sparse=True))
    positions[axis] = indices
    return tuple(positions)


def _check_tuple_indices(data: TensorType, indices: TensorType, batch_dims: int) -> None:
    require_dtype(indices, dtypes.INDICES)
    if (
        not 0 <= batch_dims < indices.rank
        or batch_dims + indices.shape[-1] > data.rank
        or data.shape[:batch_dims] != indices.shape[:batch_dims]
    ):
        raise ModelError(
            f"indices of shape {list(indices.shape)} do not fit data of shape "
            f"{list(data.shape)} with {batch_dims} batch axes"
        )


def _slices_shape(data: Shape, indices: Shape, batch_dims: int) -> Shape:
    return (*indices[:-1], *data[batch_dims + indices[-1] :])


def _tuple_positions(shape: Shape, indices: np.ndarray, batch_dims: int) -> tuple[np.ndarray, ...]:
    """An index into `data[None]`. The extra axis lets an empty tuple address the whole tensor."""
    columns = np.moveaxis(indices, -1, 0)
    for column, size in zip(columns, shape[batch_dims:], strict=False):
        require_in_range(column, size)
    batches = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    return (np.zeros(indices.shape[:-1], np.intp), *batches, *columns)


def _scatter_mean(
    data: np.ndarray, positions: tuple[np.ndarray, ...], updates: np.ndarray
) -> np.ndarray:
    # Sums must not overflow, and only Python's integers can promise that for 64-bit data.
    is_integer = data.dtype in dtypes.INTEGERS
    wide = object if is_integer else np.float64
    totals, counts = data.astype(wide), np.ones(data.shape, np.int64)
    np.add.at(totals, positions, updates.astype(wide))
    np.add.at(counts, positions, 1)
    return (totals // counts if is_integer else totals / counts).astype(data.dtype)
