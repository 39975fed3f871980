"""Operators that read a tensor's shape, or make a tensor from a description."""

import math
from typing import Any

import attrs
import numpy as np

from calrt_async.core import tensors
from calrt_async.core.dtypes import FLOAT32, FLOATS, INT64, SIGNED, STRING, widen
from calrt_async.core.tensors import TensorType
from calrt_async.errors import ModelError
from calrt_async.ops.base import Operator, operator
from calrt_async.ops.checks import (
    integers,
    require_at_least,
    require_dtype,
    require_same_dtype,
    require_scalar,
)


class ShapeReader(Operator):
    """The output follows from the input's shape alone, so `infer_types` gives its value too."""

    __slots__ = ()

    def read(self, shape: tensors.Shape) -> tensors.Shape | int:
        raise NotImplementedError

    def of_shape(self, shape: tensors.Shape) -> np.ndarray:
        return np.array(self.read(shape), INT64)

    def infer_types(self, x: TensorType) -> tuple[TensorType, ...]:
        return (TensorType.of(self.of_shape(x.shape)),)

    def compute(self, x: np.ndarray) -> np.ndarray:
        return self.of_shape(x.shape)


@operator("Shape")
@attrs.frozen
class Shape(ShapeReader):
    start: int = 0
    end: int | None = None

    def read(self, shape: tensors.Shape) -> tensors.Shape:
        return shape[self.start : self.end]


@operator("Size")
class Size(ShapeReader):
    __slots__ = ()

    def read(self, shape: tensors.Shape) -> int:
        return math.prod(shape)


@operator("Constant")
@attrs.frozen(eq=False)
class Constant(Operator):
    value: np.ndarray | None = None
    sparse_value: np.ndarray | None = None
    value_float: float | None = None
    value_floats: tuple[float, ...] | None = None
    value_int: int | None = None
    value_ints: tuple[int, ...] | None = None
    value_string: str | None = None
    value_strings: tuple[str, ...] | None = None

    def infer_types(self) -> tuple[TensorType, ...]:
        return (TensorType.of(self.compute()),)

    def compute(self) -> np.ndarray:
        forms = (
            (self.value, None),
            (self.sparse_value, None),
            (self.value_float, FLOAT32),
            (self.value_floats, FLOAT32),
            (self.value_int, INT64),
            (self.value_ints, INT64),
            (self.value_string, STRING),
            (self.value_strings, STRING),
        )
        given = [np.asarray(value, dtype) for value, dtype in forms if value is not None]
        if len(given) != 1:
            raise ModelError(f"expected exactly one value attribute, but found {len(given)}")
        return given[0]


@operator("ConstantOfShape", since=9)
@attrs.frozen(eq=False)
class ConstantOfShape(Operator):
    static_inputs = (0,)
    value: np.ndarray = attrs.field(factory=lambda: np.zeros(1, FLOAT32))

    def __attrs_post_init__(self) -> None:
        require_scalar(TensorType.of(self.value), "value")

    def infer_types(self, shape: TensorType) -> tuple[TensorType, ...]:
        extents = integers(shape.value)
        require_at_least("sizes", extents, 0)
        return (TensorType(self.value.dtype, tuple(extents)),)

    def compute(self, shape: np.ndarray) -> np.ndarray:
        return np.full(integers(shape), self.value.reshape(()), self.value.dtype)


@operator("Range", since=11)
@attrs.frozen
class Range(Operator):
    static_inputs = (0, 1, 2)
    stash_type: int = 1

    def check(self, start: TensorType, limit: TensorType, delta: TensorType) -> None:
        require_dtype(start, _RANGE_DTYPES)
        require_same_dtype(start, limit, delta)
        require_scalar(start, "start")
        require_scalar(limit, "limit")
        require_scalar(delta, "delta")

    def infer_types(self, *inputs: Any) -> tuple[TensorType, ...]:
        length = _range_length(*[x.value.item() for x in inputs])
        return (TensorType(inputs[0].dtype, (length,)),)

    def compute(self, start: np.ndarray, limit: np.ndarray, delta: np.ndarray) -> np.ndarray:
        first, step = start.item(), delta.item()
        counts = np.arange(_range_length(first, limit.item(), step), dtype=widen(start).dtype)
        return (first + counts * step).astype(start.dtype, copy=False)


_RANGE_DTYPES = FLOATS | SIGNED


def _range_length(start: Any, limit: Any, delta: Any) -> int:
    is_real = isinstance(delta, float)
    if delta == 0 or (is_real and not math.isfinite((limit - start) / delta)):
        raise ModelError(f"the range from {start} to {limit} in steps of {delta} has no end")
    return max(math.ceil((limit - start) / delta) if is_real else -((start - limit) // delta), 0)
