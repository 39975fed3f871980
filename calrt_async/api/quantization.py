"""Converting between real numbers and a model's quantized inputs and outputs."""

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike

from calrt_async.core.dtypes import FLOAT32, INTEGERS, NARROW_INTEGERS
from calrt_async.core.tensors import TensorInfo
from calrt_async.errors import InputError


def quantize(values: ArrayLike, tensor: TensorInfo) -> np.ndarray:
    """Real numbers as the quantized input `tensor` takes them: rounded to even, and saturated."""
    real = _as_array(values, FLOAT32, tensor)
    scale, zero_point = _parameters(tensor, real.shape)
    if np.isnan(real).any():
        raise InputError(f"NaN cannot be quantized for {tensor.name!r}")
    limits = ml_dtypes.iinfo(tensor.dtype)
    with np.errstate(all="ignore"):
        steps = np.rint(real / scale) + zero_point
        return np.asarray(np.clip(steps, limits.min, limits.max).astype(np.int64), tensor.dtype)


def dequantize(values: ArrayLike, tensor: TensorInfo) -> np.ndarray:
    """The float32 numbers that the values of `tensor`, a quantized output, stand for."""
    quantized = _as_array(values, np.dtype(np.float64), tensor)
    scale, zero_point = _parameters(tensor, quantized.shape)
    return np.asarray((quantized - zero_point).astype(FLOAT32) * scale)


def _as_array(values: ArrayLike, dtype: np.dtype, tensor: TensorInfo) -> np.ndarray:
    try:
        with np.errstate(over="ignore"):
            return np.asarray(values, dtype)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"the values for {tensor.name!r} are not numbers: {error}") from error


def _parameters(tensor: TensorInfo, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """The scale and the zero point, shaped to broadcast against `shape`."""
    quantization = tensor.quantization
    if quantization is None or tensor.dtype not in INTEGERS | NARROW_INTEGERS:
        raise InputError(f"{tensor.name!r} is not quantized")
    extents = [1] * len(shape)
    if (axis := quantization.axis) is not None:
        count = len(quantization.scale)
        if not -len(shape) <= axis < len(shape) or shape[axis] != count:
            raise InputError(
                f"{tensor.name!r} has {count} scales along axis {axis}, "
                f"but the values have shape {list(shape)}"
            )
        extents[axis] = count
    scale = np.array(quantization.scale, FLOAT32).reshape(extents)
    return scale, np.array(quantization.zero_point, np.float64).reshape(extents)
