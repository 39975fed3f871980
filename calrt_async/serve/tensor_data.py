"""Tensor contents on the wire: as JSON arrays, and as the binary extension's raw bytes."""

import itertools
import math
import struct
from typing import Any

import ml_dtypes
import numpy as np
import pydantic_core

from calrt_async.core.tensors import Shape
from calrt_async.errors import InputError, UnsupportedError

DTYPES: dict[str, np.dtype] = {
    "BOOL": np.dtype(np.bool_),
    "UINT8": np.dtype(np.uint8),
    "UINT16": np.dtype(np.uint16),
    "UINT32": np.dtype(np.uint32),
    "UINT64": np.dtype(np.uint64),
    "INT8": np.dtype(np.int8),
    "INT16": np.dtype(np.int16),
    "INT32": np.dtype(np.int32),
    "INT64": np.dtype(np.int64),
    "FP16": np.dtype(np.float16),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "FP32": np.dtype(np.float32),
    "FP64": np.dtype(np.float64),
    "BYTES": np.dtype(object),
}
_DATATYPES = {dtype: datatype for datatype, dtype in DTYPES.items()}

# By numpy's kind of dtype; bfloat16 is of kind "V".
_JSON_TYPES: dict[str, set[type]] = {
    "b": {bool},
    "i": {int},
    "u": {int},
    "f": {int, float},
    "V": {int, float},
    "O": {str},
}
_STRING_LENGTH = struct.Struct("<I")
# Python numbers take many times the room of their array, and making them holds the GIL.
_JSON_SLICE = 1 << 14


def datatype_of(name: str, dtype: np.dtype) -> str:
    if dtype not in _DATATYPES:
        raise UnsupportedError(f"{name!r} is {dtype}, for which the protocol has no datatype")
    return _DATATYPES[dtype]


def from_json(data: list[Any], dtype: np.dtype, shape: Shape, *, infinities: bool) -> np.ndarray:
    """Read elements given either flat or nested as `shape` is.

    A float that overflows becomes infinite, so that is an error unless `infinities` are expected.
    """
    if data and isinstance(data[0], list):
        data = _flatten(data, shape)
    if len(data) != math.prod(shape):
        raise InputError(f"shape {list(shape)} needs {math.prod(shape)} elements, not {len(data)}")
    accepted = _JSON_TYPES[dtype.kind]
    if not accepted.issuperset(map(type, data)):
        stray = next(value for value in data if type(value) not in accepted)
        shown = pydantic_core.to_json(stray).decode()[:40]
        raise InputError(f"{shown} is not a value of type {_DATATYPES[dtype]}")
    try:
        with np.errstate(all="ignore"):
            # numpy range-checks Python integers on the way in.
            flat = np.array(data, np.float64 if float in accepted else dtype)
            flat = flat.astype(dtype, copy=False)
            if float in accepted and not infinities and np.count_nonzero(np.isinf(flat)):
                raise OverflowError
    except OverflowError:
        raise InputError(f"a value is out of range for {_DATATYPES[dtype]}") from None
    return flat.reshape(shape)


def _flatten(nested: list[Any], shape: Shape) -> list[Any]:
    level = [nested]
    for extent in shape:
        if any(not isinstance(row, list) or len(row) != extent for row in level):
            raise InputError(f"the nested data does not have shape {list(shape)}")
        level = list(itertools.chain.from_iterable(level))
    return level


def to_json(array: np.ndarray) -> bytes:
    """A flat JSON array. Values that JSON lacks are written as NaN, Infinity and -Infinity."""
    flat = array.reshape(-1)
    slices = (flat[start : start + _JSON_SLICE] for start in range(0, flat.size, _JSON_SLICE))
    return b"[%b]" % b",".join(pydantic_core.to_json(part.tolist())[1:-1] for part in slices)


def from_binary(data: memoryview, dtype: np.dtype, shape: Shape) -> np.ndarray:
    count = math.prod(shape)
    if dtype.hasobject:
        strings = _split_strings(data)
        if len(strings) != count:
            raise InputError(f"shape {list(shape)} needs {count} strings, not {len(strings)}")
        return np.array(strings, object).reshape(shape)
    if len(data) != count * dtype.itemsize:
        raise InputError(
            f"{_DATATYPES[dtype]} of shape {list(shape)} needs {count * dtype.itemsize} bytes, "
            f"not {len(data)}"
        )
    if dtype == np.bool_:
        # Kernels rely on a true byte being exactly 1.
        return np.frombuffer(data, np.uint8).astype(np.bool_).reshape(shape)
    return np.frombuffer(data, dtype).reshape(shape)


def _split_strings(data: memoryview) -> list[str]:
    strings: list[str] = []
    position = 0
    while position < len(data):
        try:
            (length,) = _STRING_LENGTH.unpack_from(data, position)
            position += _STRING_LENGTH.size
            (encoded,) = struct.unpack_from(f"{length}s", data, position)
            strings.append(encoded.decode())
        except struct.error:
            raise InputError(f"string {len(strings)} runs past the end of the data") from None
        except UnicodeDecodeError:
            raise InputError(f"string {len(strings)} is not UTF-8, as ONNX requires") from None
        position += length
    return strings


def to_binary(array: np.ndarray) -> bytes | memoryview:
    if array.dtype.hasobject:
        encoded = (string.encode() for string in array.flat)
        return b"".join(_STRING_LENGTH.pack(len(string)) + string for string in encoded)
    return np.ravel(array).view(np.uint8).data
