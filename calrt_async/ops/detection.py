"""The operators of object detectors: pooling over regions, and suppressing overlapping boxes."""

import math

import attrs
import numpy as np

from calrt_async.core import dtypes
from calrt_async.core.limits import check_size
from calrt_async.core.tensors import Shape, TensorType
from calrt_async.errors import InputError, ModelError
from calrt_async.ops.base import Operator, operator
from calrt_async.ops.checks import (
    require_choice,
    require_dtype,
    require_rank,
    require_same_dtype,
    single,
)


@operator("NonMaxSuppression", since=10)
@attrs.frozen(kw_only=True)
class NonMaxSuppression(Operator):
    dynamic = True

    center_point_box: int = 0

    def compute(
        self,
        boxes: np.ndarray,
        scores: np.ndarray,
        max_per_class: np.ndarray | None = None,
        iou_threshold: np.ndarray | None = None,
        score_threshold: np.ndarray | None = None,
    ) -> np.ndarray:
        require_boxes(boxes.shape, scores.shape)
        most = 0 if max_per_class is None else single(max_per_class, "max_output_boxes_per_class")
        overlap = 0 if iou_threshold is None else single(iou_threshold, "iou_threshold")
        if not 0 <= overlap <= 1:
            raise InputError(f"iou_threshold is {overlap}; expected 0 to 1")
        eligible = np.full(scores.shape, True)
        if score_threshold is not None:
            eligible = scores > single(score_threshold, "score_threshold")

        one, other = boxes[..., :2], boxes[..., 2:]
        if self.center_point_box:
            one, other = one - other / 2, one + other / 2
        low, high = np.minimum(one, other), np.maximum(one, other)
        selected = []
        for batch, category in np.argwhere(eligible.any(axis=2)):
            (candidates,) = eligible[batch, category].nonzero()
            ranked = candidates[np.argsort(-scores[batch, category, candidates], kind="stable")]
            kept = _suppress(low[batch, ranked], high[batch, ranked], overlap, most)
            selected += [(batch, category, box) for box in ranked[kept]]
        return np.array(selected, np.int64).reshape(-1, 3)


def require_boxes(boxes: Shape, scores: Shape) -> None:
    if len(scores) != 3 or boxes != (scores[0], scores[2], 4):
        raise ModelError(f"boxes of shape {list(boxes)} do not fit scores of {list(scores)}")


def _suppress(low: np.ndarray, high: np.ndarray, overlap: float, most: int) -> list[int]:
    """Of boxes ranked best first, keep each that does not overlap a better one that was kept."""
    (top, left), (bottom, right) = low.T, high.T
    # One row for each quantity keeps the arithmetic below on contiguous vectors.
    table = np.stack([top, left, bottom, right, (bottom - top) * (right - left)])
    remaining = np.arange(len(low))
    kept: list[int] = []
    while remaining.size and len(kept) < most:
        kept.append(remaining[0])
        best, rest = table[:, :1], table[:, 1:]
        sides = (np.minimum(best[2:4], rest[2:4]) - np.maximum(best[:2], rest[:2])).clip(0)
        shared = sides[0] * sides[1]
        survives = ~(shared / (best[4] + rest[4] - shared) > overlap)
        table, remaining = rest.compress(survives, axis=1), remaining[1:][survives]
    return kept


@operator("RoiAlign", since=10)
@attrs.frozen(kw_only=True)
class RoiAlign(Operator):
    """Mode "max" takes the largest weighted corner of any sample, as ONNX's own tests expect."""

    opset: int
    coordinate_transformation_mode: str = attrs.field()
    mode: str = "avg"
    output_height: int = 1
    output_width: int = 1
    sampling_ratio: int = 0
    spatial_scale: float = 1.0

    @coordinate_transformation_mode.default
    def _mode_of_opset(self) -> str:
        return "half_pixel" if self.opset >= 16 else "output_half_pixel"

    def check(self, x: TensorType, rois: TensorType, images: TensorType) -> None:
        require_choice("mode", self.mode, ("avg", "max"))
        require_choice(
            "coordinate_transformation_mode",
            self.coordinate_transformation_mode,
            ("half_pixel", "output_half_pixel"),
        )
        _check_regions(x, rois, columns=4, pooled=(self.output_height, self.output_width))
        require_dtype(images, dtypes.INDICES)
        if images.shape != rois.shape[:1]:
            raise ModelError(f"expected {rois.shape[0]} batch indices, not {list(images.shape)}")

    def infer_types(
        self, x: TensorType, rois: TensorType, images: TensorType
    ) -> tuple[TensorType, ...]:
        shape = (rois.shape[0], x.shape[1], self.output_height, self.output_width)
        return (TensorType(x.dtype, shape),)

    def compute(self, x: np.ndarray, rois: np.ndarray, images: np.ndarray) -> np.ndarray:
        _require_valid_regions(rois, images, len(x))
        corners = dtypes.widen(rois) * self.spatial_scale
        half_pixel = self.coordinate_transformation_mode == "half_pixel"
        starts = corners[:, :2] - (0.5 if half_pixel else 0)
        spans = np.maximum(corners[:, 2:] - corners[:, :2], -np.inf if half_pixel else 1)
        # With channels last, each tap reads a contiguous vector.
        pixels = np.ascontiguousarray(dtypes.widen(x).transpose(0, 2, 3, 1))
        y = np.zeros((len(rois), self.output_height, self.output_width, x.shape[1]), x.dtype)
        for pooled, image, (left, top), (width, height) in zip(
            y, images, starts, spans, strict=True
        ):
            rows, row_weights = self._taps(top, height, self.output_height, x.shape[2])
            columns, column_weights = self._taps(left, width, self.output_width, x.shape[3])
            if not (rows.size and columns.size):
                continue
            check_size((rows.size, columns.size, x.shape[1]), pixels.itemsize)
            samples = pixels[image, rows[:, :, None, None], columns]
            weights = row_weights[:, :, None, None] * column_weights
            samples[weights == 0] = 0  # or a NaN that the tap does not touch would come through
            samples *= weights[..., None]
            if self.mode == "max":
                pooled[...] = samples.max(axis=(1, 3))
            else:
                pooled[...] = 4 * samples.mean(axis=(1, 3))  # a sample is the sum of four taps
        return y.transpose(0, 3, 1, 2)

    def _taps(self, start: float, span: float, bins: int, size: int) -> tuple[np.ndarray, ...]:
        """Along one axis: the pixels that each bin reads, two a sample, and their weights."""
        samples = self.sampling_ratio if self.sampling_ratio > 0 else max(math.ceil(span / bins), 0)
        check_size((bins, samples, 2), 8)
        points = start + span / bins * (
            np.arange(bins)[:, None] + np.arange(0.5, samples) / samples
        )
        inside = (points >= -1) & (points <= size)
        below, fraction = np.divmod(points.clip(0, size - 1), 1)
        pixels = np.hstack([below, np.minimum(below + 1, size - 1)]).astype(np.intp)
        return pixels, np.hstack([(1 - fraction) * inside, fraction * inside])


@operator("MaxRoiPool")
@attrs.frozen(kw_only=True)
class MaxRoiPool(Operator):
    pooled_shape: tuple[int, ...]
    spatial_scale: float = 1.0

    def infer_types(self, x: TensorType, rois: TensorType) -> tuple[TensorType, ...]:
        _check_regions(x, rois, columns=5, pooled=self.pooled_shape)
        return (TensorType(x.dtype, (rois.shape[0], x.shape[1], *self.pooled_shape)),)

    def compute(self, x: np.ndarray, rois: np.ndarray) -> np.ndarray:
        images = rois[:, 0].astype(np.int64)
        _require_valid_regions(rois, images, len(x))
        scaled = dtypes.widen(rois[:, 1:]) * self.spatial_scale
        corners = np.trunc(scaled + np.copysign(0.5, scaled))
        y = np.zeros((len(rois), x.shape[1], *self.pooled_shape), x.dtype)
        for pooled, image, (left, top, right, bottom) in zip(y, images, corners, strict=True):
            rows = _bins(top, bottom, self.pooled_shape[0], x.shape[2])
            columns = _bins(left, right, self.pooled_shape[1], x.shape[3])
            for row, column in np.ndindex(*self.pooled_shape):
                cell = x[image, :, rows[row], columns[column]]
                if cell.size:
                    pooled[:, row, column] = cell.max(axis=(1, 2))
        return y


def _bins(first: float, last: float, count: int, size: int) -> list[slice]:
    edges = np.arange(count + 1, dtype=np.float32) * (max(last - first + 1, 1) / np.float32(count))
    starts = (np.floor(edges[:-1]) + first).clip(0, size)
    stops = (np.ceil(edges[1:]) + first).clip(0, size)
    return [slice(int(start), int(stop)) for start, stop in zip(starts, stops, strict=True)]


def _check_regions(
    x: TensorType, rois: TensorType, *, columns: int, pooled: tuple[int, ...]
) -> None:
    require_dtype(x, dtypes.FLOATS)
    require_same_dtype(x, rois)
    require_rank(x, 4, 4)
    if rois.shape[1:] != (columns,):
        raise ModelError(f"regions have shape {list(rois.shape)}; expected [N, {columns}]")
    if len(pooled) != 2 or min(*pooled, *x.shape[2:]) < 1:
        raise ModelError(f"cannot pool an image of {list(x.shape[2:])} to {list(pooled)}")


def _require_valid_regions(rois: np.ndarray, images: np.ndarray, batch: int) -> None:
    if not np.isfinite(rois).all():
        raise InputError("a region has a corner that is not finite")
    if ((images < 0) | (images >= batch)).any():
        raise InputError(f"a region's batch index is out of range for {batch} images")
