"""Normalisations. Statistics are taken in at least float32, whatever `stash_type` asks for."""

import math

import attrs
import numpy as np

from calrt_async.core.dtypes import FLOATS, from_onnx, widen
from calrt_async.core.tensors import TensorType
from calrt_async.errors import ModelError, UnsupportedError
from calrt_async.ops.base import Operator, operator
from calrt_async.ops.checks import (
    require_at_least,
    require_broadcasts_to,
    require_choice,
    require_dtype,
    require_rank,
    require_same_dtype,
    require_shape,
    resolve_axes,
    resolve_axis,
)


def _mean(x: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    count = math.prod([x.shape[axis] for axis in axes])
    return (x.sum(axes, np.float64, keepdims=True) / count).astype(x.dtype)


def _moments(x: np.ndarray, axes: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    mean = _mean(x, axes)
    return mean, _mean(np.square(x - mean), axes)


def _per_channel(values: np.ndarray, rank: int) -> np.ndarray:
    return widen(values).reshape(values.size, *[1] * (rank - 2))


class _Normalization(Operator):
    __slots__ = ()

    def infer_types(self, x: TensorType, *parameters: TensorType | None) -> tuple[TensorType, ...]:
        return (TensorType(x.dtype, x.shape),)


@operator("BatchNormalization", since=7)
@attrs.frozen
class BatchNormalization(Operator):
    epsilon: float = 1e-5
    momentum: float = 0.9
    spatial: int = 1
    training_mode: int = 0
    output_count: int = 1

    def __attrs_post_init__(self) -> None:
        if self.output_count > 1 and not self.training_mode:
            raise UnsupportedError("outputs for training without the training_mode attribute")

    def check(self, x: TensorType, *parameters: TensorType) -> None:
        require_dtype(x, FLOATS)
        require_rank(x, 1)
        for name, parameter in zip(("scale", "B", "mean", "var"), parameters, strict=True):
            require_dtype(parameter, FLOATS)
            # Exporters have also written spatial=0 for statistics by channel.
            by_pixel = not self.spatial and parameters[0].rank > 1
            require_shape(parameter, x.shape[1:] if by_pixel else x.shape[1:2] or (1,), name)

    def infer_types(self, x: TensorType, *parameters: TensorType) -> tuple[TensorType, ...]:
        outputs = (x, *parameters[2:])[: self.output_count]
        return tuple([TensorType(y.dtype, y.shape) for y in outputs])

    def compute(
        self, x: np.ndarray, scale: np.ndarray, bias: np.ndarray, mean: np.ndarray, var: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        wide, running = widen(x), []
        if self.training_mode:
            current = _moments(wide, (0, *range(2, x.ndim)))
            for old, new in zip((mean, var), current, strict=True):
                blend = widen(old) * self.momentum + new.ravel() * (1 - self.momentum)
                running.append(blend.astype(old.dtype))
            mean, var = current
        spread = widen if scale.ndim > 1 else lambda p: _per_channel(p, x.ndim)
        scale, bias, mean, var = map(spread, (scale, bias, mean, var))
        y = (wide - mean) * (scale / np.sqrt(var + self.epsilon)) + bias
        return (y.astype(x.dtype, copy=False), *running)[: self.output_count]


@attrs.frozen
class _OverTrailingAxes(Operator):
    axis: int = -1
    epsilon: float = 1e-5
    stash_type: int = 1
    output_count: int = 1

    def axes(self, rank: int) -> tuple[int, ...]:
        return tuple(range(resolve_axis(self.axis, rank), rank))

    def check(self, x: TensorType, scale: TensorType, bias: TensorType | None = None) -> None:
        resolve_axis(self.axis, len(x.shape))
        require_dtype(x, FLOATS)
        require_dtype(scale, FLOATS)
        require_same_dtype(scale, bias)
        require_broadcasts_to(scale, x.shape, "the scale")
        require_broadcasts_to(bias, x.shape, "the bias")


# ONNX has it from opset 17, but graph optimisers have long written it into older models.
@operator("LayerNormalization")
class LayerNormalization(_OverTrailingAxes):
    def infer_types(
        self, x: TensorType, scale: TensorType, bias: TensorType | None = None
    ) -> tuple[TensorType, ...]:
        require_same_dtype(x, scale)
        y = TensorType(x.dtype, x.shape)
        if self.output_count == 1:
            return (y,)
        shape = x.shape[: self.axis] + (1,) * len(self.axes(x.rank))
        statistics = [TensorType(from_onnx(self.stash_type), shape) for _ in range(2)]
        return (y, *statistics)[: self.output_count]

    def compute(
        self, x: np.ndarray, scale: np.ndarray, bias: np.ndarray | None = None
    ) -> tuple[np.ndarray, ...]:
        wide = widen(x)
        mean, variance = _moments(wide, self.axes(x.ndim))
        inverse_deviation = 1 / np.sqrt(variance + self.epsilon)
        y = (wide - mean) * inverse_deviation * widen(scale)
        if bias is not None:
            y += widen(bias)
        statistics = (mean, inverse_deviation)[: self.output_count - 1]
        stashed = [values.astype(from_onnx(self.stash_type)) for values in statistics]
        return (y.astype(x.dtype, copy=False), *stashed)


@operator("RMSNormalization", since=23)
class RMSNormalization(_OverTrailingAxes):
    def infer_types(self, x: TensorType, scale: TensorType) -> tuple[TensorType, ...]:
        return (TensorType(scale.dtype, x.shape),)

    def compute(self, x: np.ndarray, scale: np.ndarray) -> np.ndarray:
        wide = widen(x)
        root = np.sqrt(_mean(np.square(wide), self.axes(x.ndim)) + self.epsilon)
        return (wide / root * widen(scale)).astype(scale.dtype, copy=False)


def _check_channel_parameters(
    x: TensorType, scale: TensorType, bias: TensorType, count: int
) -> None:
    require_dtype(x, FLOATS)
    require_same_dtype(x, scale, bias)
    require_shape(scale, (count,), "the scale")
    require_shape(bias, (count,), "the bias")


def _normalize_groups(
    x: np.ndarray, scale: np.ndarray, bias: np.ndarray, groups: int, epsilon: float
) -> np.ndarray:
    if x.size == 0:
        return x
    grouped = widen(x).reshape(len(x), groups, -1)
    mean, variance = _moments(grouped, (2,))
    # There is a scale and a bias for each channel, or else for each group.
    y = ((grouped - mean) / np.sqrt(variance + epsilon)).reshape(len(x), len(scale), -1)
    y = y * _per_channel(scale, 3) + _per_channel(bias, 3)
    return y.reshape(x.shape).astype(x.dtype, copy=False)


@operator("InstanceNormalization", since=6)
@attrs.frozen
class InstanceNormalization(_Normalization):
    epsilon: float = 1e-5

    def check(self, x: TensorType, scale: TensorType, bias: TensorType) -> None:
        require_rank(x, 2)
        _check_channel_parameters(x, scale, bias, x.shape[1])

    def compute(self, x: np.ndarray, scale: np.ndarray, bias: np.ndarray) -> np.ndarray:
        return _normalize_groups(x, scale, bias, x.shape[1], self.epsilon)


@operator("GroupNormalization", since=18)
@attrs.frozen
class GroupNormalization(_Normalization):
    """Scale and bias are for each group before opset 21, and for each channel from then on."""

    num_groups: int
    epsilon: float = 1e-5
    stash_type: int = 1
    opset: int = 21

    def check(self, x: TensorType, scale: TensorType, bias: TensorType) -> None:
        require_rank(x, 2)
        if self.num_groups < 1 or x.shape[1] % self.num_groups:
            raise ModelError(f"{x.shape[1]} channels do not divide into {self.num_groups} groups")
        _check_channel_parameters(
            x, scale, bias, self.num_groups if self.opset < 21 else x.shape[1]
        )

    def compute(self, x: np.ndarray, scale: np.ndarray, bias: np.ndarray) -> np.ndarray:
        return _normalize_groups(x, scale, bias, self.num_groups, self.epsilon)


@operator("LpNormalization")
@attrs.frozen
class LpNormalization(_Normalization):
    axis: int = -1
    p: int = 2

    def check(self, x: TensorType) -> None:
        require_dtype(x, FLOATS)
        require_choice("p", self.p, (1, 2))
        resolve_axis(self.axis, x.rank)

    def compute(self, x: np.ndarray) -> np.ndarray:
        wide = widen(x)
        norm = (np.abs(wide) ** self.p).sum(self.axis, keepdims=True) ** (1 / self.p)
        return np.where(norm == 0, 0, wide / norm).astype(x.dtype, copy=False)


@operator("MeanVarianceNormalization", since=9)
@attrs.frozen
class MeanVarianceNormalization(_Normalization):
    axes: tuple[int, ...] = (0, 2, 3)
    epsilon: float = 1e-9

    def check(self, x: TensorType) -> None:
        require_dtype(x, FLOATS)
        resolve_axes(self.axes, x.rank)

    def compute(self, x: np.ndarray) -> np.ndarray:
        wide = widen(x)
        mean, variance = _moments(wide, self.axes or tuple(range(x.ndim)))
        return ((wide - mean) / (np.sqrt(variance) + self.epsilon)).astype(x.dtype, copy=False)


@operator("LRN")
@attrs.frozen
class LRN(_Normalization):
    size: int
    alpha: float = 1e-4
    beta: float = 0.75
    bias: float = 1.0

    def check(self, x: TensorType) -> None:
        require_dtype(x, FLOATS)
        require_rank(x, 2)
        require_at_least("size", (self.size,), 1)

    def compute(self, x: np.ndarray) -> np.ndarray:
        wide = widen(x)
        squares, sums = np.square(wide), np.empty_like(wide)
        for channel in range(x.shape[1]):
            first, last = max(channel - (self.size - 1) // 2, 0), channel + self.size // 2
            sums[:, channel] = squares[:, first : last + 1].sum(1)
        divisor = (self.bias + self.alpha / self.size * sums) ** self.beta
        return (wide / divisor).astype(x.dtype, copy=False)
