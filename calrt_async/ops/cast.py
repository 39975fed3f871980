"""Conversions between element types."""

import attrs
import ml_dtypes
import numpy as np

from calrt_async.core.dtypes import (
    BOOL,
    INT64,
    INTEGERS,
    NARROW_FLOATS,
    NARROW_INTEGERS,
    STRING,
    from_onnx,
    widen,
)
from calrt_async.core.tensors import TensorType
from calrt_async.errors import InputError, ModelError
from calrt_async.ops.base import Operator, operator
from calrt_async.ops.checks import require_choice

_POWERS_OF_TWO = np.dtype(ml_dtypes.float8_e8m0fnu)


def cast(
    x: np.ndarray, dtype: np.dtype, saturate: bool = True, round_mode: str = "up"
) -> np.ndarray:
    """Convert by ONNX's rules. `saturate` and `round_mode` concern only the narrow floats."""
    if x.dtype == dtype:
        return x
    if x.dtype == STRING:
        return cast(_parse(x, dtype), dtype, saturate, round_mode)
    x = x.astype(INT64) if x.dtype in NARROW_INTEGERS else widen(x)
    if dtype == STRING:
        return _format(x)
    if dtype == _POWERS_OF_TWO:
        return _to_power_of_two(x, saturate, round_mode)
    if dtype in NARROW_FLOATS and saturate:
        largest = float(ml_dtypes.finfo(dtype).max)
        x = np.clip(x.astype(np.float64), -largest, largest)
    elif dtype in NARROW_INTEGERS:
        x = x.astype(INT64)
    return x.astype(dtype, copy=False)


def _parse(strings: np.ndarray, target: np.dtype) -> np.ndarray:
    try:
        if target in INTEGERS:
            # Whole numbers do not pass through a float, which would round the long ones.
            numbers = [
                int(text if text.strip().lstrip("+-").isdigit() else float(text)) % 2**64
                for text in strings.flat
            ]
            return np.array(numbers, np.uint64).reshape(strings.shape)
        return strings.astype(np.float64)
    except (ValueError, OverflowError) as error:
        raise InputError(f"a string is not a {target} number: {error}") from error


def _format(x: np.ndarray) -> np.ndarray:
    special = {"nan": "NaN", "inf": "INF", "-inf": "-INF", "True": "1", "False": "0"}
    texts = [special.get(text, text) for text in map(str, x.flat)]
    return np.array(texts, STRING).reshape(x.shape)


def _to_power_of_two(x: np.ndarray, saturate: bool, round_mode: str) -> np.ndarray:
    """float8e8m0 is a bare exponent with a bias of 127, and the code 255 for NaN."""
    magnitude = np.abs(x.astype(np.float64))
    in_range = np.clip(magnitude, 2.0**-127, 2.0**127)
    fraction, exponent = np.frexp(in_range)  # the fraction is in [0.5, 1)
    rounds_up = {"up": fraction > 0.5, "nearest": fraction >= 0.75, "down": False}[round_mode]
    invalid = np.isnan(magnitude) if saturate else magnitude != in_range
    codes = np.where(invalid, 255, exponent + 126 + rounds_up)
    return codes.astype(np.uint8).view(_POWERS_OF_TWO)


@attrs.frozen(kw_only=True)
class _Conversion(Operator):
    saturate: int = 1
    round_mode: str = "up"

    def __attrs_post_init__(self) -> None:
        require_choice("round_mode", self.round_mode, ("up", "down", "nearest"))

    def _converted(self, x: TensorType, dtype: np.dtype) -> tuple[TensorType, ...]:
        if "c" in (x.dtype.kind, dtype.kind):
            raise ModelError("ONNX does not define casts from or to complex numbers")
        return (TensorType(dtype, x.shape),)


@operator("Cast", since=6)
@attrs.frozen(kw_only=True)
class Cast(_Conversion):
    to: int

    def infer_types(self, x: TensorType) -> tuple[TensorType, ...]:
        return self._converted(x, from_onnx(self.to))

    def compute(self, x: np.ndarray) -> np.ndarray:
        return cast(x, from_onnx(self.to), bool(self.saturate), self.round_mode)


@operator("CastLike", since=15)
class CastLike(_Conversion):
    def infer_types(self, x: TensorType, like: TensorType) -> tuple[TensorType, ...]:
        return self._converted(x, like.dtype)

    def compute(self, x: np.ndarray, like: np.ndarray) -> np.ndarray:
        return cast(x, like.dtype, bool(self.saturate), self.round_mode)


@operator("BitCast", since=26)
@attrs.frozen
class BitCast(Operator):
    to: int

    def infer_types(self, x: TensorType) -> tuple[TensorType, ...]:
        dtype = from_onnx(self.to)
        if STRING in (x.dtype, dtype) or _bits(x.dtype) != _bits(dtype):
            raise ModelError(f"the bits of {x.dtype} cannot be read as {dtype}")
        return (TensorType(dtype, x.shape),)

    def compute(self, x: np.ndarray) -> np.ndarray:
        dtype = from_onnx(self.to)
        # A bool that holds anything but 0 or 1 would break the kernels' logic.
        return x.view(np.uint8) != 0 if dtype == BOOL else x.view(dtype)


def _bits(dtype: np.dtype) -> int:
    if dtype in NARROW_INTEGERS:
        return ml_dtypes.iinfo(dtype).bits
    return ml_dtypes.finfo(dtype).bits if dtype in NARROW_FLOATS else 8 * dtype.itemsize
