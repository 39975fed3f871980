"""Operators that keep every element in its place and change at most the shape."""

import math
from typing import Any

import attrs
import numpy as np

from calrt_async.core.dtypes import BOOL
from calrt_async.core.tensors import Shape, TensorType
from calrt_async.errors import ModelError, UnsupportedError
from calrt_async.ops.base import Operator, operator
from calrt_async.ops.checks import integers, known, listed, require_scalar, resolve_axes


@operator("Identity")
class Identity(Operator):
    __slots__ = ()

    def infer_types(self, x: TensorType) -> tuple[TensorType, ...]:
        return (TensorType(x.dtype, x.shape),)

    def compute(self, x: Any) -> Any:
        return x


@operator("Dropout", since=7)
@attrs.frozen
class Dropout(Operator):
    """Outside training it drops nothing."""

    static_inputs = (1, 2)
    ratio: float = 0.5
    seed: int | None = None
    opset: int = 13
    output_count: int = 1

    def check(
        self, x: TensorType, ratio: TensorType | None = None, training: TensorType | None = None
    ) -> None:
        require_scalar(ratio, "ratio")
        require_scalar(training, "training_mode")
        if training is not None and training.value and (ratio is None or ratio.value):
            raise UnsupportedError("dropout in training mode; export the model for inference")

    def infer_types(self, x: TensorType, *settings: TensorType | None) -> tuple[TensorType, ...]:
        mask = TensorType(BOOL if self.opset >= 10 else x.dtype, x.shape)
        return (TensorType(x.dtype, x.shape), mask)[: self.output_count]

    def compute(
        self, x: np.ndarray, ratio: np.ndarray | None = None, training: np.ndarray | None = None
    ) -> tuple[np.ndarray, ...]:
        if self.output_count == 1:
            return (x,)
        return x, np.ones(x.shape, BOOL if self.opset >= 10 else x.dtype)


class Reshaping(Operator):
    """The output is the first input under the shape that `infer_types` gives."""

    __slots__ = ()

    def _reshaped(self, x: np.ndarray, *settings: np.ndarray | None) -> np.ndarray:
        (y,) = self.infer_types(TensorType(x.dtype, x.shape), *map(known, settings))
        return x.reshape(y.shape)


@operator("Reshape", since=5)
@attrs.frozen
class Reshape(Reshaping):
    static_inputs = (1,)
    allowzero: int = 0

    def infer_types(self, x: TensorType, shape: TensorType) -> tuple[TensorType, ...]:
        wanted = integers(shape.value)
        extents = self._resolve(x.shape, wanted)
        if extents is None:
            raise ModelError(f"shape {list(x.shape)} cannot be reshaped to {wanted}")
        return (TensorType(x.dtype, extents),)

    def _resolve(self, source: Shape, wanted: list[int]) -> Shape | None:
        extents, size = list(wanted), math.prod(source)
        if 0 in wanted and not self.allowzero:
            if 0 in wanted[len(source) :]:
                return None
            extents = [extent or source[axis] for axis, extent in enumerate(wanted)]
        if -1 in extents:
            rest = -math.prod(extents)
            if rest <= 0:
                return None
            extents[extents.index(-1)] = size // rest
        if math.prod(extents) != size or any(extent < 0 for extent in extents):
            return None
        return tuple(extents)

    def compute(self, x: np.ndarray, shape: np.ndarray) -> np.ndarray:
        return self._reshaped(x, shape)


@operator("Flatten")
@attrs.frozen
class Flatten(Reshaping):
    axis: int = 1

    def infer_types(self, x: TensorType) -> tuple[TensorType, ...]:
        if abs(self.axis) > x.rank:
            raise ModelError(f"axis {self.axis} is out of range for rank {x.rank}")
        shape = (math.prod(x.shape[: self.axis]), math.prod(x.shape[self.axis :]))
        return (TensorType(x.dtype, shape),)

    def compute(self, x: np.ndarray) -> np.ndarray:
        return self._reshaped(x)


@attrs.frozen
class _UnitAxes(Reshaping):
    """The axes are an attribute before opset 13, and an input from then on."""

    static_inputs = (1,)
    axes: tuple[int, ...] | None = None

    def compute(self, x: np.ndarray, axes: np.ndarray | None = None) -> np.ndarray:
        return self._reshaped(x, axes)


@operator("Squeeze")
class Squeeze(_UnitAxes):
    def infer_types(self, x: TensorType, axes: TensorType | None = None) -> tuple[TensorType, ...]:
        given = listed(self.axes, axes)
        if not given:
            return (TensorType(x.dtype, tuple([extent for extent in x.shape if extent != 1])),)
        shape = list(x.shape)
        for axis in sorted(resolve_axes(given, x.rank), reverse=True):
            if shape.pop(axis) != 1:
                raise ModelError(f"axis {axis} of shape {list(x.shape)} does not have size 1")
        return (TensorType(x.dtype, tuple(shape)),)


@operator("Unsqueeze")
class Unsqueeze(_UnitAxes):
    def infer_types(self, x: TensorType, axes: TensorType | None = None) -> tuple[TensorType, ...]:
        given = listed(self.axes, axes)
        if given is None:
            raise ModelError("the axes to insert are missing")
        shape = list(x.shape)
        for axis in sorted(resolve_axes(given, len(shape) + len(given))):
            shape.insert(axis, 1)
        return (TensorType(x.dtype, tuple(shape)),)
