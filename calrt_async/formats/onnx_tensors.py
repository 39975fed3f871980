"""From ONNX's tensors to read-only arrays, wherever their data lies."""

import math
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from calrt_async.core.limits import check_size
from calrt_async.errors import ModelError
from calrt_async.formats import onnx_wire
from calrt_async.formats.external_data import find_external_data
from calrt_async.formats.files import Contents, map_file
from calrt_async.formats.onnx_types import read_dtype, text

# The element types for which a packed list of numbers has the same bytes as raw data.
_PACKED_AS_RAW = {
    onnx_wire.FLOAT_DATA: (TensorProto.FLOAT, TensorProto.COMPLEX64),
    onnx_wire.DOUBLE_DATA: (TensorProto.DOUBLE, TensorProto.COMPLEX128),
}


class TensorReader:
    """Reads the tensors of one model, given its bytes and the path that they came from."""

    def __init__(self, contents: Contents = b"", path: Path | None = None) -> None:
        self._contents = contents
        self._path = path
        self._external: dict[str, Contents] = {}

    def dense(self, proto: TensorProto) -> np.ndarray:
        try:
            array = self._decode(proto)
        except (ModelError, ValueError, MemoryError) as error:
            raise ModelError(f"tensor {proto.name!r}: {error}") from error
        array.flags.writeable = False
        return array

    def sparse(self, proto: onnx.SparseTensorProto) -> np.ndarray:
        values, indices = self.dense(proto.values), self.dense(proto.indices)
        shape = tuple(proto.dims)
        check_size(shape, values.itemsize)
        try:
            if values.ndim != 1 or indices.dtype.kind != "i" or indices.shape[:1] != values.shape:
                raise ValueError("it needs a list of values, and an integer index for each")
            if indices.ndim == 1:
                indices = np.ravel_multi_index((indices,), (math.prod(shape),))
            else:
                indices = np.ravel_multi_index(tuple(indices.T), shape)
            is_text = values.dtype == object
            array = np.full(shape, "", object) if is_text else np.zeros(shape, values.dtype)
            array.reshape(-1)[indices] = values
        except (ValueError, TypeError, MemoryError) as error:
            raise ModelError(f"sparse tensor {proto.values.name!r}: {error}") from error
        array.flags.writeable = False
        return array

    def _decode(self, proto: TensorProto) -> np.ndarray:
        dtype, shape = read_dtype(proto.data_type), tuple(proto.dims)
        check_size(shape, dtype.itemsize)
        if proto.data_type == TensorProto.STRING:
            return np.array([item.decode() for item in proto.string_data], object).reshape(shape)
        data = self._raw_bytes(proto, _stored_bytes(dtype, shape))
        if data is None:
            return numpy_helper.to_array(proto)
        if len(data) != _stored_bytes(dtype, shape):
            raise ModelError(
                f"{dtype} {list(shape)} takes {_stored_bytes(dtype, shape):,} bytes, "
                f"but {len(data):,} are stored"
            )
        if _bits(dtype) < 8:
            packed = TensorProto(data_type=proto.data_type, dims=shape, raw_data=data.tobytes())
            return numpy_helper.to_array(packed)
        if dtype == np.bool_:
            return (data != 0).reshape(shape)  # kernels count on a bool being 0 or 1
        return data.view(dtype).reshape(shape)

    def _raw_bytes(self, proto: TensorProto, expected: int) -> np.ndarray | None:
        entries = {entry.key: entry.value for entry in proto.external_data}
        if proto.data_location == TensorProto.EXTERNAL:
            contents = self._external_file(text(entries.get("location", "")))
            start = int(entries.get("offset") or 0)
            return _span(contents, start, start + (int(entries.get("length") or 0) or expected))
        if onnx_wire.SPAN_KEY in entries:
            field, start, stop = map(int, text(entries[onnx_wire.SPAN_KEY]).split(":"))
            if field in _PACKED_AS_RAW and proto.data_type not in _PACKED_AS_RAW[field]:
                raise ModelError("its data is not of its element type")
            return _span(self._contents, start, stop)
        return np.frombuffer(proto.raw_data, np.uint8) if proto.HasField("raw_data") else None

    def _external_file(self, location: str) -> Contents:
        if self._path is None:
            raise ModelError(f"its data is in the file {location!r}, so load the model by its path")
        if location not in self._external:
            self._external[location] = map_file(find_external_data(self._path, location))
        return self._external[location]


def _span(contents: Contents, start: int, stop: int) -> np.ndarray:
    if not 0 <= start <= stop <= len(contents):
        raise ModelError(f"bytes {start:,} to {stop:,} are not in a file of {len(contents):,}")
    return np.frombuffer(contents, np.uint8, stop - start, start)


def _stored_bytes(dtype: np.dtype, shape: tuple[int, ...]) -> int:
    return (math.prod(shape) * _bits(dtype) + 7) // 8


def _bits(dtype: np.dtype) -> int:
    if dtype.itemsize > 1 or dtype.kind in "biu":
        return 8 * dtype.itemsize
    return (ml_dtypes.iinfo if "int" in dtype.name else ml_dtypes.finfo)(dtype).bits
