"""Fourier transforms and the mel scale. A complex number is a last axis of two elements."""

import attrs
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from calrt_async.core import dtypes
from calrt_async.core.tensors import Shape, TensorType
from calrt_async.errors import ModelError
from calrt_async.ops.base import Operator, operator
from calrt_async.ops.checks import require_dtype, require_rank, resolve_axis, single

_SAMPLES_AT_ONCE = 1 << 16


@operator("DFT", since=17)
@attrs.frozen(kw_only=True)
class DFT(Operator):
    """`axis` was an attribute, with another default, until opset 20 made it an input."""

    static_inputs = (1, 2)

    opset: int
    axis: int = 1
    inverse: int = 0
    onesided: int = 0

    def infer_types(
        self, x: TensorType, length: TensorType | None = None, axis: TensorType | None = None
    ) -> tuple[TensorType, ...]:
        _check_signal(x, real_only=bool(self.onesided and not self.inverse))
        along, points = self._extent(
            x.shape, length.value if length else None, axis.value if axis else None
        )
        shape = [*x.shape[:-1], 1 if self.onesided and self.inverse else 2]
        shape[along] = points // 2 + 1 if self.onesided and not self.inverse else points
        return (TensorType(x.dtype, tuple(shape)),)

    def compute(
        self, x: np.ndarray, length: np.ndarray | None = None, axis: np.ndarray | None = None
    ) -> np.ndarray:
        along, points = self._extent(x.shape, length, axis)
        if self.onesided and self.inverse:
            return np.fft.irfft(_as_numbers(x), points, along)[..., None].astype(x.dtype)
        transform = np.fft.ifft if self.inverse else np.fft.rfft if self.onesided else np.fft.fft
        return _as_pairs(transform(_as_numbers(x), points, along), x.dtype)

    def _extent(
        self, shape: Shape, length: np.ndarray | None, axis: np.ndarray | None
    ) -> tuple[int, int]:
        """The axis of the transform, and its number of points."""
        default = self.axis if self.opset < 20 else -2
        along = resolve_axis(default if axis is None else single(axis, "axis"), len(shape))
        if along == len(shape) - 1:
            raise ModelError("the last axis holds real and imaginary parts, and is not a signal")
        points = 2 * (shape[along] - 1) if self.onesided and self.inverse else shape[along]
        return along, _positive(np.array(points) if length is None else length, "dft_length")


@operator("STFT", since=17)
@attrs.frozen(kw_only=True)
class STFT(Operator):
    static_inputs = (1, 3)

    onesided: int = 1

    def infer_types(
        self,
        x: TensorType,
        step: TensorType,
        window: TensorType | None = None,
        length: TensorType | None = None,
    ) -> tuple[TensorType, ...]:
        require_rank(x, 2, 3)
        if x.rank == 2:  # what PyTorch's exporters write for a real signal
            x = TensorType(x.dtype, (*x.shape, 1))
        _check_signal(x, real_only=bool(self.onesided))
        points = _frame_length(
            x.shape[1], window.shape if window else None, length.value if length else None
        )
        frames = (x.shape[1] - points) // _positive(step.value, "frame_step") + 1
        bins = points // 2 + 1 if self.onesided else points
        return (TensorType(x.dtype, (x.shape[0], frames, bins, 2)),)

    def compute(
        self,
        x: np.ndarray,
        step: np.ndarray,
        window: np.ndarray | None = None,
        length: np.ndarray | None = None,
    ) -> np.ndarray:
        points = _frame_length(x.shape[1], None if window is None else window.shape, length)
        frames = sliding_window_view(_as_numbers(np.atleast_3d(x)), points, axis=1)
        frames = frames[:, :: _positive(step, "frame_step")]
        transform = np.fft.rfft if self.onesided else np.fft.fft
        bins = points // 2 + 1 if self.onesided else points
        y = np.empty((*frames.shape[:2], bins, 2), x.dtype)
        # In float32, the faint bins of a steady signal round to 0+0j, whose phase is 0 / 0.
        weights = np.ones(points) if window is None else window.astype(np.float64)
        count = max(_SAMPLES_AT_ONCE // (points * max(len(x), 1)), 1)
        for first in range(0, y.shape[1], count):
            part = np.s_[:, first : first + count]
            y[part] = _as_pairs(transform(frames[part] * weights), x.dtype)
        return y


@operator("MelWeightMatrix", since=17)
@attrs.frozen(kw_only=True)
class MelWeightMatrix(Operator):
    """Triangles with their corners on whole bins, spaced as ONNX's tests expect."""

    static_inputs = (0, 1)

    output_datatype: int = 1

    def infer_types(
        self, bands: TensorType, length: TensorType, *rest: TensorType
    ) -> tuple[TensorType, ...]:
        bins = _positive(length.value, "dft_length") // 2 + 1
        shape = (bins, _positive(bands.value, "num_mel_bins"))
        return (TensorType(dtypes.from_onnx(self.output_datatype), shape),)

    def compute(
        self,
        bands: np.ndarray,
        length: np.ndarray,
        sample_rate: np.ndarray,
        lower_hertz: np.ndarray,
        upper_hertz: np.ndarray,
    ) -> np.ndarray:
        edges = np.array([single(lower_hertz, "an edge"), single(upper_hertz, "an edge")])
        low, high = 2595 * np.log10(1 + edges / 700)
        mels = np.linspace(low, high, bands.item() + 2, endpoint=False)
        hertz = 700 * (10 ** (mels / 2595) - 1)
        corners = (length.item() + 1) * hertz // _positive(sample_rate, "sample_rate")
        left, peak, right = corners[:-2], corners[1:-1], corners[2:]
        bins = np.arange(length.item() // 2 + 1)[:, None]
        slopes = np.where(
            bins < peak, (bins - left) / (peak - left), (right - bins) / (right - peak)
        )
        weights = np.where(bins == peak, 1, slopes.clip(0))
        return weights.astype(dtypes.from_onnx(self.output_datatype))


def _check_signal(x: TensorType, *, real_only: bool) -> None:
    require_dtype(x, dtypes.FLOATS)
    require_rank(x, 2)
    if x.shape[-1] not in (1, 2):
        raise ModelError(f"a signal's last axis has 1 or 2 elements, not {x.shape[-1]}")
    if real_only and x.shape[-1] == 2:
        raise ModelError("a one-sided spectrum needs a real signal")


def _frame_length(samples: int, window: Shape | None, length: np.ndarray | None) -> int:
    default = window[0] if window else samples
    points = _positive(np.array(default) if length is None else length, "frame_length")
    if window not in (None, (points,)) or points > samples:
        raise ModelError(f"frames of {points} do not fit the window, or {samples} samples")
    return points


def _positive(value: np.ndarray | None, name: str) -> int:
    number = int(single(value, name))
    if number < 1:
        raise ModelError(f"{name} is {number}; expected at least 1")
    return number


def _as_numbers(x: np.ndarray) -> np.ndarray:
    x = dtypes.widen(x)
    return x[..., 0] if x.shape[-1] == 1 else x[..., 0] + 1j * x[..., 1]


def _as_pairs(spectrum: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return np.stack([spectrum.real, spectrum.imag], axis=-1).astype(dtype)
