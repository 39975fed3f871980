"""Reading images at positions that a tensor gives, between pixels as well as on them."""

import itertools
import math
from collections.abc import Iterator, Sequence

import attrs
import numpy as np

from calrt_async.core import dtypes
from calrt_async.core.limits import check_size
from calrt_async.core.tensors import TensorType
from calrt_async.errors import ModelError
from calrt_async.ops.base import Operator, operator
from calrt_async.ops.checks import (
    require_choice,
    require_dtype,
    require_rank,
    require_same_dtype,
    require_shape,
)
from calrt_async.ops.conv import Convolution

# Each spatial axis multiplies the number of taps by two or four.
_MAX_RANK = 8
_POINTS_AT_ONCE = 1 << 15  # as the taps of a point take far more memory than its result

Taps = list[tuple[np.ndarray, np.ndarray]]
"""Along one axis: the pixel and the weight of each tap, for every point."""


@operator("AffineGrid", since=20)
@attrs.frozen(kw_only=True)
class AffineGrid(Operator):
    """ONNX's function for it squeezes away a batch of one, and then fails."""

    align_corners: int = 0
    static_inputs = (1,)

    def check(self, theta: TensorType, size: TensorType) -> None:
        require_dtype(theta, dtypes.FLOATS)
        require_dtype(size, (dtypes.INT64,))
        if size.shape not in ((4,), (5,)):
            raise ModelError(f"size has shape {list(size.shape)}; expected 4 or 5 numbers")
        batch, _, *extents = np.asarray(size.value).tolist()
        require_shape(theta, (batch, len(extents), len(extents) + 1), "theta")

    def infer_types(self, theta: TensorType, size: TensorType) -> tuple[TensorType, ...]:
        batch, _, *extents = np.asarray(size.value).tolist()
        return (TensorType(theta.dtype, (batch, *extents, len(extents))),)

    def compute(self, theta: np.ndarray, size: np.ndarray) -> np.ndarray:
        matrices, extents = dtypes.widen(theta), size[2:].tolist()
        spread = (len(theta), *[1] * len(extents), len(extents))
        grid = matrices[..., -1].reshape(spread)
        # The matrix's columns go from the innermost axis to the outermost.
        for column, count in enumerate(reversed(extents)):
            line = self.line(count, matrices.dtype).reshape(-1, *[1] * (column + 1))
            grid = grid + matrices[..., column].reshape(spread) * line
        return grid.astype(theta.dtype, copy=False)

    def line(self, count: int, dtype: np.dtype) -> np.ndarray:
        """The coordinates of `count` pixels."""
        edge = 1 if self.align_corners else 1 - 1 / max(count, 1)
        return np.linspace(-edge, edge, count, dtype=dtype)


@operator("GridSample", since=16)
@attrs.frozen(kw_only=True)
class GridSample(Operator):
    align_corners: int = 0
    mode: str = "linear"
    padding_mode: str = "zeros"

    def check(self, x: TensorType, grid: TensorType) -> None:
        require_choice("mode", self.mode, ("nearest", "linear", "cubic", "bilinear", "bicubic"))
        require_choice("padding_mode", self.padding_mode, ("zeros", "border", "reflection"))
        require_dtype(x, dtypes.NUMBERS | dtypes.BOOLS)
        require_dtype(grid, dtypes.FLOATS)
        require_rank(x, 3, _MAX_RANK)
        require_rank(grid, x.rank, x.rank)
        if (grid.shape[0], grid.shape[-1]) != (x.shape[0], x.rank - 2) or 0 in x.shape[2:]:
            raise ModelError(
                f"a grid of shape {list(grid.shape)} cannot sample an input of {list(x.shape)}"
            )

    def infer_types(self, x: TensorType, grid: TensorType) -> tuple[TensorType, ...]:
        return (TensorType(x.dtype, (*x.shape[:2], *grid.shape[1:-1])),)

    def compute(self, x: np.ndarray, grid: np.ndarray) -> np.ndarray:
        pixels, count = _channels_last(x), math.prod(grid.shape[1:-1])
        points = grid.reshape(len(x), count, x.ndim - 2)
        y = np.empty((*x.shape[:2], count), x.dtype)
        for part in _parts(count, len(x)):
            # A grid lists its coordinates from the innermost axis to the outermost.
            coordinates = np.moveaxis(dtypes.widen(points[:, part]), -1, 0)[::-1]
            taps = [self._axis_taps(*pair) for pair in zip(coordinates, x.shape[2:], strict=True)]
            y[..., part] = _interpolate(pixels, taps)
        return y.reshape(*x.shape[:2], *grid.shape[1:-1])

    def _axis_taps(self, coordinate: np.ndarray, size: int) -> Taps:
        if self.align_corners:
            points = (coordinate + 1) / 2 * (size - 1)
        else:
            points = ((coordinate + 1) * size - 1) / 2
        if self.mode == "nearest":
            taps = [(np.rint(self._padded(points, size)), np.ones_like(points))]
        else:
            taps = _linear_taps(points) if self.mode.endswith("linear") else _cubic_taps(points)
        return [(self._padded(pixel, size), weight) for pixel, weight in taps]

    def _padded(self, points: np.ndarray, size: int) -> np.ndarray:
        if self.padding_mode == "zeros":
            return points
        margin = 0 if self.align_corners else 0.5
        span = size - 1 + 2 * margin
        if self.padding_mode == "reflection" and span:
            points = span - np.abs((points + margin) % (2 * span) - span) - margin
        return points.clip(0, size - 1)


@operator("DeformConv", since=19)
@attrs.frozen(kw_only=True)
class DeformConv(Convolution):
    offset_group: int = 1

    def check(
        self,
        x: TensorType,
        w: TensorType,
        offset: TensorType,
        bias: TensorType | None = None,
        mask: TensorType | None = None,
    ) -> None:
        require_dtype(x, dtypes.FLOATS)
        require_rank(x, 3, _MAX_RANK)
        window = self.window(x, w)
        if self.offset_group < 1 or x.shape[1] % self.offset_group or 0 in x.shape[1:]:
            raise ModelError(f"cannot split {list(x.shape)} in {self.offset_group} offset groups")
        taps = math.prod(window.kernel)
        points = self.offset_group * taps
        require_same_dtype(x, w, offset, bias, mask)
        require_shape(offset, (x.shape[0], points * (x.rank - 2), *window.output), "offset")
        require_shape(mask, (x.shape[0], points, *window.output), "mask")
        require_shape(bias, w.shape[:1], "the bias")
        check_size((*x.shape[:2], taps, *window.output), x.dtype.itemsize)

    def infer_types(
        self, x: TensorType, w: TensorType, offset: TensorType, *rest: TensorType | None
    ) -> tuple[TensorType, ...]:
        return (TensorType(x.dtype, (x.shape[0], w.shape[0], *offset.shape[2:])),)

    def compute(
        self,
        x: np.ndarray,
        w: np.ndarray,
        offset: np.ndarray,
        bias: np.ndarray | None = None,
        mask: np.ndarray | None = None,
    ) -> np.ndarray:
        window = self.window(TensorType.of(x), TensorType.of(w))
        (batch, channels), axes = x.shape[:2], x.ndim - 2
        # Each offset group is sampled as an image of its own.
        images = x.reshape(batch * self.offset_group, channels // self.offset_group, *x.shape[2:])
        points = (len(images), math.prod(window.kernel), math.prod(window.output))
        offsets = dtypes.widen(offset).reshape(*points[:2], axes, points[2])
        kernel = np.indices(window.kernel).reshape(axes, -1, 1)
        output = np.indices(window.output).reshape(axes, 1, -1)
        pixels, depth = _channels_last(images), math.prod(w.shape[1:])
        filters = dtypes.widen(w).reshape(self.group, len(w) // self.group, depth)
        y = np.empty((batch, len(w), points[2]), filters.dtype)
        for part in _parts(points[2], points[0] * points[1]):
            taps = []
            for axis in range(axes):
                regular = kernel[axis] * window.dilations[axis] - window.pads_begin[axis]
                start = regular + output[axis, :, part] * window.strides[axis]
                taps.append(_linear_taps(start.astype(offsets.dtype) + offsets[:, :, axis, part]))
            columns = _interpolate(pixels, taps)
            if mask is not None:
                columns = columns * dtypes.widen(mask.reshape(points)[:, None, :, part])
            sums = filters @ columns.reshape(batch, self.group, depth, columns.shape[-1])
            y[..., part] = sums.reshape(y[..., part].shape)
        if bias is not None:
            y += dtypes.widen(bias)[:, None]
        return y.reshape(batch, len(w), *window.output).astype(x.dtype, copy=False)


def _linear_taps(points: np.ndarray) -> Taps:
    below = np.floor(points)
    return [(below, 1 - (points - below)), (below + 1, points - below)]


def _cubic_taps(points: np.ndarray) -> Taps:
    """Keys' cubic convolution, with a = -0.75."""
    a, below = -0.75, np.floor(points)
    taps = []
    for step in (-1, 0, 1, 2):
        d = np.abs(points - below - step)
        if step in (0, 1):
            weight = ((a + 2) * d - (a + 3)) * d * d + 1
        else:
            weight = a * (((d - 5) * d + 8) * d - 4)
        taps.append((below + step, weight))
    return taps


def _parts(count: int, points_each: int) -> Iterator[slice]:
    step = max(_POINTS_AT_ONCE // max(points_each, 1), 1)
    return (slice(start, start + step) for start in range(0, count, step))


def _channels_last(x: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(np.moveaxis(dtypes.widen(x), 1, -1))


def _interpolate(pixels: np.ndarray, taps: Sequence[Taps]) -> np.ndarray:
    """Sum over every choice of one tap an axis; taps outside read zero. Channels come second."""
    shape = taps[0][0][0].shape
    images = np.arange(len(pixels)).reshape(len(pixels), *[1] * (len(shape) - 1))
    y = np.zeros((*shape, pixels.shape[-1]), np.promote_types(pixels.dtype, np.float32))
    for choice in itertools.product(*taps):
        weight, positions = np.ones(shape, y.dtype), []
        for (pixel, share), size in zip(choice, pixels.shape[1:-1], strict=True):
            inside = (pixel >= 0) & (pixel < size)
            weight *= np.where(inside, share, 0)
            positions.append(np.where(inside, pixel, 0).astype(np.intp))
        samples = pixels[images, *positions]
        samples[weight == 0] = 0  # or a NaN that the tap does not touch would come through
        y += samples * weight[..., None]
    return np.moveaxis(y, -1, 1)
