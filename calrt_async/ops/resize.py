"""Resizing. Every mode is separable: each axis in turn is a weighted sum of a few inputs."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import attrs
import numpy as np

from calrt_async.core.dtypes import FLOATS, INTEGERS, NUMBERS
from calrt_async.core.limits import check_size
from calrt_async.core.tensors import Shape, TensorType
from calrt_async.errors import ModelError
from calrt_async.ops.base import Operator, operator
from calrt_async.ops.checks import (
    integers,
    known,
    require_at_least,
    require_choice,
    require_dtype,
    require_rank,
    resolve_axes,
)

_TRANSFORMS = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
)
_TIE = 1e-6  # how far float32 arithmetic may move a coordinate that lies exactly between two pixels
_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5 - _TIE),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5 + _TIE),
    "floor": np.floor,
    "ceil": np.ceil,
}


_TABLE_TAPS = 1 << 16  # in one table, so that a long axis needs little memory beside its result


class Table(NamedTuple):
    """Output `o` of `outputs` is the sum of `weights[o] * x[indices[o]]`."""

    outputs: slice
    indices: np.ndarray  # int64 [outputs, taps], all inside the axis
    weights: np.ndarray  # float64 [outputs, taps]
    outside: np.ndarray | None  # bool [outputs]: these take `extrapolation_value` instead


class Sampling(NamedTuple):
    """How one axis is resampled."""

    size: int
    taps: int
    table: Callable[[int, int], Table]
    """For the outputs from the first number up to the second."""

    def tables(self) -> Iterator[Table]:
        step = max(_TABLE_TAPS // self.taps, 1)
        for start in range(0, self.size, step):
            yield self.table(start, min(start + step, self.size))


class _Axis(NamedTuple):
    extent: int
    size: int
    scale: float
    region: tuple[float, float] = (0.0, 1.0)


@operator("Resize", since=10)
@attrs.frozen
class Resize(Operator):
    """Opset 10 takes only the scales, and samples as Upsample does."""

    static_inputs = (1, 2, 3)
    mode: str = "nearest"
    coordinate_transformation_mode: str = "half_pixel"
    nearest_mode: str = "round_prefer_floor"
    keep_aspect_ratio_policy: str = "stretch"
    axes: tuple[int, ...] | None = None
    antialias: int = 0
    cubic_coeff_a: float = -0.75
    exclude_outside: int = 0
    extrapolation_value: float = 0.0
    opset: int = 19

    def __attrs_post_init__(self) -> None:
        require_choice("mode", self.mode, ("nearest", "linear", "cubic"))
        require_choice("nearest_mode", self.nearest_mode, _ROUNDINGS)
        require_choice("coordinate_transformation_mode", self._transform, _TRANSFORMS)
        policies = ("stretch", "not_larger", "not_smaller")
        require_choice("keep_aspect_ratio_policy", self.keep_aspect_ratio_policy, policies)

    @property
    def _transform(self) -> str:
        return "asymmetric" if self.opset < 11 else self.coordinate_transformation_mode

    def samplings(self, x: TensorType, *settings: TensorType | None) -> list[Sampling | None]:
        """How each axis is resampled, or None where it stays as it is."""
        return [
            None if axis == _Axis(axis.extent, axis.extent, 1) else self._sampling(axis)
            for axis in self._axes(x, *settings)
        ]

    def check(self, x: TensorType, *settings: TensorType | None) -> None:
        if self.mode != "nearest" or self._transform == "tf_crop_and_resize":
            require_dtype(x, NUMBERS)

    def infer_types(self, x: TensorType, *settings: TensorType | None) -> tuple[TensorType, ...]:
        return (TensorType(x.dtype, tuple([axis.size for axis in self._axes(x, *settings)])),)

    def compute(
        self,
        x: np.ndarray,
        roi: np.ndarray | None = None,
        scales: np.ndarray | None = None,
        sizes: np.ndarray | None = None,
    ) -> np.ndarray:
        samplings = self.samplings(TensorType.of(x), *map(known, (roi, scales, sizes)))
        changed = {axis: sampling for axis, sampling in enumerate(samplings) if sampling}
        y, outside, order = x, [], shrinking_first(changed, x.shape)
        for axis in order:
            source, shape = y, (*y.shape[:axis], changed[axis].size, *y.shape[axis + 1 :])
            is_final = self.mode == "nearest" or axis == order[-1]
            y = np.empty(shape, x.dtype if is_final else _working_dtype(x.dtype))
            for table in changed[axis].tables():
                part = (*[slice(None)] * axis, table.outputs)
                if self.mode == "nearest":
                    y[part] = source.take(table.indices[:, 0], axis)
                else:
                    y[part] = _within(y.dtype, _interpolate(source, axis, table))
                if table.outside is not None:
                    outside.append((axis, table.outputs, table.outside))
        for axis, outputs, chosen in outside:
            y.swapaxes(0, axis)[outputs][chosen] = _within(y.dtype, self.extrapolation_value)
        return y

    def _axes(
        self,
        x: TensorType,
        roi: TensorType | None = None,
        scales: TensorType | None = None,
        sizes: TensorType | None = None,
    ) -> list[_Axis]:
        if self.opset < 11:
            roi, scales = None, roi
        named = resolve_axes(self.axes, x.rank) if self.axes else range(x.rank)
        extents = [x.shape[axis] for axis in named]
        factors = _floats(scales)
        targets = integers(sizes.value) if sizes is not None and sizes.size else []
        if sorted((len(factors), len(targets))) != [0, len(named)]:
            raise ModelError(f"expected either scales or sizes, for each of {len(named)} axes")
        if targets:
            targets, factors = self._fit(extents, targets)
        else:
            targets = _scaled(extents, factors)
        regions = [0.0] * len(named) + [1.0] * len(named)
        if self._transform == "tf_crop_and_resize":
            regions = _floats(roi)
            if len(regions) != 2 * len(named):
                raise ModelError(f"roi has {len(regions)} values for {len(named)} axes")
        axes = [_Axis(extent, extent, 1) for extent in x.shape]
        for index, axis in enumerate(named):
            region = (regions[index], regions[index + len(named)])
            axes[axis] = _Axis(extents[index], targets[index], factors[index], region)
        return axes

    def _fit(self, extents: list[int], targets: list[int]) -> tuple[list[int], list[float]]:
        """The sizes that keep the aspect ratio as asked, and the scales that give them."""
        require_at_least("sizes", targets, 0)
        pairs = list(zip(extents, targets, strict=True))
        if any(target and not extent for extent, target in pairs):
            raise ModelError(f"the empty shape {extents} cannot be resized to {targets}")
        factors = [target / extent if extent else 1.0 for extent, target in pairs]
        if self.keep_aspect_ratio_policy == "stretch":
            return targets, factors
        factor = min(factors) if self.keep_aspect_ratio_policy == "not_larger" else max(factors)
        return [math.floor(extent * factor + 0.5) for extent in extents], [factor] * len(extents)

    def _sampling(self, axis: _Axis) -> Sampling:
        taps = 1
        if self.mode != "nearest" and axis.size:
            taps = 2 * math.ceil((1 if self.mode == "linear" else 2) / self._narrowing(axis))
        check_size((axis.size, taps), 8)
        return Sampling(axis.size, taps, partial(self._table, axis, taps))

    def _narrowing(self, axis: _Axis) -> float:
        return min(axis.scale, 1) if self.antialias else 1

    def _table(self, axis: _Axis, taps: int, start: int, stop: int) -> Table:
        centres = self._coordinates(axis, np.arange(start, stop))
        outside = None
        if self._transform == "tf_crop_and_resize":
            outside = (centres < 0) | (centres > axis.extent - 1)
            centres = np.clip(centres, 0, axis.extent - 1)
        if self.mode == "nearest":
            legacy = "floor" if axis.scale >= 1 else "ceil"
            rounding = _ROUNDINGS[legacy if self.opset < 11 else self.nearest_mode]
            positions = rounding(centres.astype(np.float64))[:, None]
            weights = np.ones(positions.shape)
        else:
            positions, weights = self._filter(centres, axis, taps // 2)
        indices = np.clip(positions, 0, axis.extent - 1).astype(np.int64)
        return Table(slice(start, stop), indices, weights, outside)

    def _coordinates(self, axis: _Axis, outputs: np.ndarray) -> np.ndarray:
        """Where in the input each output lies."""
        extent, size, scale, (start, end) = axis
        # Scales are float32, so that 0.6 is slightly more. Only float32 arithmetic then puts
        # output 3 on input 5, as intended, where float64 would round it down to 4.
        dtype = np.float32 if self.mode == "nearest" else np.float64
        x: np.ndarray = outputs.astype(dtype)
        match self._transform:
            case "asymmetric":
                return x / scale
            case "tf_half_pixel_for_nn":
                return (x + 0.5) / scale
            case "align_corners" | "pytorch_half_pixel" if size == 1:
                return x
            case "align_corners":
                return x * (extent - 1) / (size - 1)
            case "half_pixel_symmetric":
                return (extent - size / scale) / 2 + (x + 0.5) / scale - 0.5
            case "tf_crop_and_resize" if size == 1:
                return x + (start + end) / 2 * (extent - 1)
            case "tf_crop_and_resize":
                return start * (extent - 1) + x * (end - start) * (extent - 1) / (size - 1)
        return (x + 0.5) / scale - 0.5

    def _filter(
        self, centres: np.ndarray, axis: _Axis, radius: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The positions that the interpolation filter covers around each centre, with weights."""
        positions = np.floor(centres)[:, None] + np.arange(1 - radius, radius + 1)
        distances = np.abs(positions - centres[:, None]) * self._narrowing(axis)
        if self.mode == "linear":
            weights = np.maximum(1 - distances, 0)
        else:
            weights = _cubic(distances, self.cubic_coeff_a)
        if self.exclude_outside:
            weights[(positions < 0) | (positions >= axis.extent)] = 0
        return positions, weights / weights.sum(1, keepdims=True)


@operator("Upsample", since=7)
@attrs.frozen
class Upsample(Operator):
    """The scales are an attribute before opset 9, and an input from then on."""

    static_inputs = (1,)
    mode: str = "nearest"
    scales: tuple[float, ...] | None = None

    def samplings(self, x: TensorType, scales: TensorType | None = None) -> list[Sampling | None]:
        return self._resize.samplings(x, self._scales(scales))

    @property
    def _resize(self) -> Resize:
        return Resize(mode="linear" if self.mode == "bilinear" else self.mode, opset=10)

    def _scales(self, scales: TensorType | None) -> TensorType:
        return scales or TensorType.of(np.array(self.scales or (), np.float32))

    def check(self, x: TensorType, scales: TensorType | None = None) -> None:
        self._resize.check(x)

    def infer_types(
        self, x: TensorType, scales: TensorType | None = None
    ) -> tuple[TensorType, ...]:
        return self._resize.infer_types(x, self._scales(scales))

    def compute(self, x: np.ndarray, scales: np.ndarray | None = None) -> np.ndarray:
        return self._resize.compute(x, self._scales(known(scales)).value)


def shrinking_first(changed: dict[int, Sampling], shape: Shape) -> list[int]:
    """An order of the axes that keeps every intermediate within the input's or output's size."""
    return sorted(changed, key=lambda axis: changed[axis].size > shape[axis])


def _floats(x: TensorType | None) -> list[float]:
    """The scales or the region. Exporters give an empty tensor for one that is not used."""
    if x is None or x.size == 0:
        return []
    require_dtype(x, FLOATS)
    require_rank(x, 1, 1)
    values = np.asarray(x.value).tolist()
    if not all(map(math.isfinite, values)):
        raise ModelError(f"scales and roi must be finite, but found {values}")
    return values


def _scaled(extents: list[int], factors: list[float]) -> list[int]:
    if not 0 < min(factors, default=1) <= max(factors, default=1) < 2**63:
        raise ModelError(f"scales must be above 0 and below 2**63, but are {factors}")
    # Rounded to float32 first, like the scale itself, so that 10 times 0.7 is 7.
    return [
        extent * int(factor) if factor == int(factor) else int(np.float32(extent * factor))
        for extent, factor in zip(extents, factors, strict=True)
    ]


def _cubic(distance: np.ndarray, a: float) -> np.ndarray:
    """Keys's cubic convolution kernel."""
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = a * (distance - 1) * (distance - 2) ** 2
    return np.select([distance <= 1, distance < 2], [near, far])


def _working_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.float32 if dtype in FLOATS and dtype.itemsize <= 4 else np.float64)


def _within(dtype: np.dtype, y: Any) -> Any:
    if dtype not in INTEGERS:
        return y
    return np.clip(np.rint(y), np.iinfo(dtype).min, np.iinfo(dtype).max)


def _interpolate(x: np.ndarray, axis: int, table: Table) -> np.ndarray:
    weights = table.weights.astype(_working_dtype(x.dtype))
    weights = weights.reshape(weights.shape + (1,) * (x.ndim - axis - 1))

    def term(tap: int) -> np.ndarray:
        """A tap with no weight is outside the window, and must not bring in a NaN."""
        return np.where(weights[:, tap], x.take(table.indices[:, tap], axis), 0) * weights[:, tap]

    y = term(0)
    for tap in range(1, table.indices.shape[1]):
        y += term(tap)
    return y
