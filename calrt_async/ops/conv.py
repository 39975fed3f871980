"""Convolutions over any number of spatial axes."""

import math

import attrs
import numpy as np

from calrt_async.core.dtypes import FLOATS, widen
from calrt_async.core.tensors import Shape, TensorType
from calrt_async.errors import ModelError
from calrt_async.ops.base import operator
from calrt_async.ops.checks import (
    require_at_least,
    require_dtype,
    require_rank,
    require_same_dtype,
    require_shape,
)
from calrt_async.ops.window import Window, Windowed


@attrs.frozen(kw_only=True)
class Convolution(Windowed):
    """The attributes and geometry of a convolution, whatever its element type."""

    group: int = 1

    def window(self, x: TensorType, w: TensorType) -> Window:
        """Where the taps fall. Weights that do not fit the input are refused."""
        kernel = self._kernel(x, w)
        if x.shape[1] != w.shape[1] * self.group:
            raise self._mismatch(x, w)
        return self.slide(x.shape, kernel)

    def _kernel(self, x: TensorType, w: TensorType) -> Shape:
        require_rank(x, 3)
        require_at_least("group", (self.group,), 1)
        kernel = w.shape[2:]
        if w.rank != x.rank or w.shape[0] % self.group or 0 in kernel:
            raise self._mismatch(x, w)
        if self.kernel_shape and self.kernel_shape != kernel:
            raise ModelError(
                f"kernel_shape is {list(self.kernel_shape)}, but the weights have {list(kernel)}"
            )
        return kernel

    def _mismatch(self, x: TensorType, w: TensorType) -> ModelError:
        return ModelError(
            f"weights of shape {list(w.shape)} with group {self.group} do not fit an input of "
            f"shape {list(x.shape)}"
        )


def convolve(x: np.ndarray, w: np.ndarray, window: Window, group: int) -> np.ndarray:
    """One matrix product for each tap, summed in the type of the inputs."""
    y = np.zeros((len(x), len(w), *window.output), np.result_type(x, w))
    for tap, positions, pixels in window.taps(window.output, x.shape[2:]):
        weights = w[tap].reshape(group, len(w) // group, w.shape[1])
        y[positions] += _mix_channels(weights, x[pixels])
    return y


def _mix_channels(weights: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Apply weights of shape [groups, outputs, inputs] to every pixel."""
    (groups, outputs, inputs), spatial = weights.shape, x.shape[2:]
    mixed = np.ascontiguousarray(weights) @ x.reshape(len(x), groups, inputs, math.prod(spatial))
    return mixed.reshape(len(x), groups * outputs, *spatial)


class _FloatConvolution(Convolution):
    def check(self, x: TensorType, w: TensorType, bias: TensorType | None = None) -> None:
        require_dtype(x, FLOATS)
        require_same_dtype(x, w, bias)


def _finish(y: np.ndarray, bias: np.ndarray | None, dtype: np.dtype) -> np.ndarray:
    if bias is not None:
        y += widen(bias).reshape(len(bias), *[1] * (y.ndim - 2))
    return y.astype(dtype, copy=False)


@operator("Conv")
class Conv(_FloatConvolution):
    def infer_types(
        self, x: TensorType, w: TensorType, bias: TensorType | None = None
    ) -> tuple[TensorType, ...]:
        output = self.window(x, w).output
        require_shape(bias, w.shape[:1], "the bias")
        return (TensorType(x.dtype, (x.shape[0], w.shape[0], *output)),)

    def compute(self, x: np.ndarray, w: np.ndarray, bias: np.ndarray | None = None) -> np.ndarray:
        window = self.window(TensorType.of(x), TensorType.of(w))
        return _finish(convolve(widen(x), widen(w), window, self.group), bias, x.dtype)


@operator("ConvTranspose")
@attrs.frozen(kw_only=True)
class ConvTranspose(_FloatConvolution):
    output_padding: tuple[int, ...] = ()
    output_shape: tuple[int, ...] = ()

    def window(self, x: TensorType, w: TensorType) -> Window:
        kernel, rank = self._kernel(x, w), x.rank - 2
        if x.shape[1] != w.shape[0]:
            raise self._mismatch(x, w)
        strides, dilations, pads = self.spelled_out(kernel, rank)
        extra = self.output_padding or (0,) * rank
        require_at_least("output_padding", extra, 0)
        # Some exporters put the batch and the channels in `output_shape` too.
        if len(extra) != rank or len(self.output_shape) not in (0, rank, rank + 2):
            raise ModelError(f"output_padding and output_shape must fit {rank} spatial axes")
        begins, ends, output = [], [], []
        for axis, extent in enumerate(x.shape[2:]):
            reach = (extent - 1) * strides[axis] + (kernel[axis] - 1) * dilations[axis] + 1
            full = reach + extra[axis]
            begin, size = pads[axis], full - pads[axis] - pads[rank + axis]
            if self.output_shape or self.auto_pad.startswith("SAME"):
                size = (
                    self.output_shape[axis - rank] if self.output_shape else extent * strides[axis]
                )
                total = max(full - size, 0)
                begin = total // 2 if self.auto_pad == "SAME_UPPER" else total - total // 2
            if size < 1:
                raise ModelError(f"axis {axis + 2} of the output would have size {size}")
            begins.append(begin)
            ends.append(reach - begin - size)
            output.append(size)
        return Window(kernel, strides, dilations, tuple(begins), tuple(ends), tuple(output))

    def infer_types(
        self, x: TensorType, w: TensorType, bias: TensorType | None = None
    ) -> tuple[TensorType, ...]:
        output = self.window(x, w).output
        channels = w.shape[1] * self.group
        require_shape(bias, (channels,), "the bias")
        return (TensorType(x.dtype, (x.shape[0], channels, *output)),)

    def compute(self, x: np.ndarray, w: np.ndarray, bias: np.ndarray | None = None) -> np.ndarray:
        window = self.window(TensorType.of(x), TensorType.of(w))
        wide = widen(x)
        y = np.zeros((len(x), w.shape[1] * self.group, *window.output), wide.dtype)
        for tap, positions, pixels in window.taps(x.shape[2:], window.output):
            weights = widen(w[tap]).reshape(self.group, len(w) // self.group, w.shape[1])
            y[pixels] += _mix_channels(weights.swapaxes(1, 2), wide[positions])
        return _finish(y, bias, x.dtype)
