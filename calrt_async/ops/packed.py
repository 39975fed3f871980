"""Weights in the block formats of GGUF files. Those that need a large codebook are left out."""

import math
from collections.abc import Callable
from typing import Final, NamedTuple

import attrs
import ml_dtypes
import numpy as np

from calrt_async.core import dtypes
from calrt_async.core.tensors import TensorType
from calrt_async.errors import ModelError, UnsupportedError
from calrt_async.ops.base import Operator, operator

# The sixteen levels of the IQ4 formats.
_LEVELS: Final = np.array(
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.float32
)


# In all that follows, `b` has one block's bytes a row, and the result one block's values a row.
def _half(b: np.ndarray, at: int) -> np.ndarray:
    return b[:, at : at + 2].copy().view("<f2").astype(np.float32)


def _codes(b: np.ndarray, bits: int, run: int) -> np.ndarray:
    """Split bytes into fields. Each `run` bytes give all their lowest fields, then the next."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    fields = (b.reshape(len(b), -1, 1, run) >> shifts) & ((1 << bits) - 1)
    return fields.reshape(len(b), -1).astype(np.int16)


def _scaled(scales: np.ndarray, codes: np.ndarray) -> np.ndarray:
    return _stretched(scales, codes.shape[1]) * codes


def _stretched(parts: np.ndarray, width: int) -> np.ndarray:
    return parts.repeat(width // parts.shape[1], axis=1)


def _five_bits(b: np.ndarray) -> np.ndarray:
    return _codes(b[:, 4:], 4, 16) | _codes(b[:, :4], 1, 1) << 4


def _q2_k(b: np.ndarray) -> np.ndarray:
    minima = _stretched(_half(b, 82) * (b[:, :16] >> 4), 256)
    return _scaled(_half(b, 80) * (b[:, :16] & 15), _codes(b[:, 16:80], 2, 32)) - minima


def _q3_k(b: np.ndarray) -> np.ndarray:
    scales = (_codes(b[:, 96:104], 4, 8) | _codes(b[:, 104:108], 2, 4) << 4) - 32
    codes = (_codes(b[:, 32:96], 2, 32) | _codes(b[:, :32], 1, 32) << 2) - 4
    return _scaled(_half(b, 108) * scales, codes)


def _with_six_bit_pairs(b: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Q4_K and Q5_K pack eight scales and eight minima, of six bits each, into twelve bytes."""
    first, second, rest = b[:, 4:8], b[:, 8:12], b[:, 12:16]
    scales = np.hstack([first & 63, rest & 15 | first >> 6 << 4])
    minima = np.hstack([second & 63, rest >> 4 | second >> 6 << 4])
    return _scaled(_half(b, 0) * scales, codes) - _stretched(_half(b, 2) * minima, 256)


def _q5_k(b: np.ndarray) -> np.ndarray:
    return _with_six_bit_pairs(b, _codes(b[:, 48:], 4, 32) | _codes(b[:, 16:48], 1, 32) << 4)


def _q6_k(b: np.ndarray) -> np.ndarray:
    codes = (_codes(b[:, :128], 4, 64) | _codes(b[:, 128:192], 2, 32) << 4) - 32
    return _scaled(_half(b, 208) * b[:, 192:208].view(np.int8), codes)


def _iq4_xs(b: np.ndarray) -> np.ndarray:
    scales = (_codes(b[:, 4:8], 4, 1) | _codes(b[:, 2:4], 2, 1) << 4) - 32
    return _scaled(_half(b, 0) * scales, _LEVELS[_codes(b[:, 8:], 4, 16)])


def _mxfp4(b: np.ndarray) -> np.ndarray:
    values = _codes(b[:, 1:], 4, 16).astype(np.uint8).view(ml_dtypes.float4_e2m1fn)
    return np.ldexp(values.astype(np.float32), b[:, :1].astype(np.int32) - 127)


class _Format(NamedTuple):
    elements: int
    nbytes: int
    decode: Callable[[np.ndarray], np.ndarray]


_FORMATS: Final = {
    "gguf:q4_0": _Format(32, 18, lambda b: _half(b, 0) * (_codes(b[:, 2:], 4, 16) - 8)),
    "gguf:q4_1": _Format(32, 20, lambda b: _half(b, 0) * _codes(b[:, 4:], 4, 16) + _half(b, 2)),
    "gguf:q5_0": _Format(32, 22, lambda b: _half(b, 0) * (_five_bits(b[:, 2:]) - 16)),
    "gguf:q5_1": _Format(32, 24, lambda b: _half(b, 0) * _five_bits(b[:, 4:]) + _half(b, 2)),
    "gguf:q8_0": _Format(32, 34, lambda b: _half(b, 0) * b[:, 2:].view(np.int8)),
    "gguf:q8_1": _Format(32, 36, lambda b: _half(b, 0) * b[:, 4:].view(np.int8)),
    "gguf:q2_k": _Format(256, 84, _q2_k),
    "gguf:q3_k": _Format(256, 110, _q3_k),
    "gguf:q4_k": _Format(256, 144, lambda b: _with_six_bit_pairs(b, _codes(b[:, 16:], 4, 32))),
    "gguf:q5_k": _Format(256, 176, _q5_k),
    "gguf:q6_k": _Format(256, 210, _q6_k),
    "gguf:q8_k": _Format(256, 292, lambda b: b[:, :4].view("<f4") * b[:, 4:260].view(np.int8)),
    "gguf:iq4_nl": _Format(32, 18, lambda b: _half(b, 0) * _LEVELS[_codes(b[:, 2:], 4, 16)]),
    "gguf:iq4_xs": _Format(256, 136, _iq4_xs),
    "gguf:mxfp4": _Format(32, 17, _mxfp4),
}


@operator("DequantizePacked", since=29)
@attrs.frozen(kw_only=True)
class DequantizePacked(Operator):
    format: str
    shape: tuple[int, ...]
    output_dtype: int = 1

    def __attrs_post_init__(self) -> None:
        if self.format not in _FORMATS:
            raise UnsupportedError(f"format {self.format!r} is not one of {', '.join(_FORMATS)}")

    def infer_types(self, x: TensorType) -> tuple[TensorType, ...]:
        elements, nbytes, _ = _FORMATS[self.format]
        if not self.shape or self.shape[-1] % elements:
            raise ModelError(f"shape {list(self.shape)} does not end in blocks of {elements}")
        expected = math.prod(self.shape) // elements * nbytes
        if x.dtype != np.uint8 or x.shape != (expected,):
            raise ModelError(f"the input is {x.dtype} {list(x.shape)}; expected uint8 [{expected}]")
        return (TensorType(dtypes.from_onnx(self.output_dtype), self.shape),)

    def compute(self, x: np.ndarray) -> np.ndarray:
        _, nbytes, decode = _FORMATS[self.format]
        values = decode(np.ascontiguousarray(x).reshape(-1, nbytes)) if x.size else x
        return values.reshape(self.shape).astype(dtypes.from_onnx(self.output_dtype), copy=False)
