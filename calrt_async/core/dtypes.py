"""ONNX's element types as numpy dtypes. Strings have dtype `object`."""

from typing import Final

import ml_dtypes
import numpy as np

from calrt_async.errors import UnsupportedError

ONNX_DTYPES: Final[dict[int, np.dtype]] = {
    number: np.dtype(scalar)
    for number, scalar in {
        1: np.float32,
        2: np.uint8,
        3: np.int8,
        4: np.uint16,
        5: np.int16,
        6: np.int32,
        7: np.int64,
        8: object,
        9: np.bool_,
        10: np.float16,
        11: np.float64,
        12: np.uint32,
        13: np.uint64,
        14: np.complex64,
        15: np.complex128,
        16: ml_dtypes.bfloat16,
        17: ml_dtypes.float8_e4m3fn,
        18: ml_dtypes.float8_e4m3fnuz,
        19: ml_dtypes.float8_e5m2,
        20: ml_dtypes.float8_e5m2fnuz,
        21: ml_dtypes.uint4,
        22: ml_dtypes.int4,
        23: ml_dtypes.float4_e2m1fn,
        24: ml_dtypes.float8_e8m0fnu,
        25: ml_dtypes.uint2,
        26: ml_dtypes.int2,
        27: ml_dtypes.float6_e2m3fn,
        28: ml_dtypes.float6_e3m2fn,
    }.items()
}
"""By `TensorProto.DataType` number. Types narrower than a byte take a byte an element."""

ONNX_NUMBERS: Final = {dtype: number for number, dtype in ONNX_DTYPES.items()}

BOOL: Final = np.dtype(np.bool_)
FLOAT32: Final = np.dtype(np.float32)
INT32: Final = np.dtype(np.int32)
INT64: Final = np.dtype(np.int64)
STRING: Final = np.dtype(object)


def _numbered(*numbers: int) -> frozenset[np.dtype]:
    return frozenset(ONNX_DTYPES[number] for number in numbers)


BOOLS: Final = frozenset({BOOL})
BFLOAT16: Final = np.dtype(ml_dtypes.bfloat16)
HALVES: Final = _numbered(10, 16)
FLOATS: Final = HALVES | _numbered(1, 11)
INDICES: Final = _numbered(6, 7)
SIGNED: Final = INDICES | _numbered(3, 5)
INTEGERS: Final = SIGNED | _numbered(2, 4, 12, 13)
NUMBERS: Final = FLOATS | INTEGERS
"""The types that ONNX does arithmetic in. The narrow ones below are only stored and cast."""
NARROW_FLOATS: Final = _numbered(17, 18, 19, 20, 23, 24, 27, 28)
NARROW_INTEGERS: Final = _numbered(21, 22, 25, 26)


def from_onnx(number: int) -> np.dtype:
    """The dtype for a `TensorProto.DataType` number."""
    if number not in ONNX_DTYPES:
        raise UnsupportedError(f"ONNX element type {number} is not known")
    return ONNX_DTYPES[number]


def widen(x: np.ndarray) -> np.ndarray:
    """`x` in the type to compute in: float32 for any shorter float, and otherwise its own."""
    return x.astype(FLOAT32) if x.dtype in HALVES or x.dtype in NARROW_FLOATS else x
