"""`OrtValue`, which here is a value in the host's memory, and what else a feed may hold."""

from collections.abc import Mapping, Sequence
from operator import countOf
from typing import Any, Self

import numpy as np

from calrt_async.core.dtypes import ONNX_NUMBERS, STRING, from_onnx
from calrt_async.core.tensors import TensorInfo, address_of
from calrt_async.ort.errors import InputRuntimeError, UnavailableDevice
from calrt_async.ort.metadata import type_name


class OrtValue:
    """A tensor that shares an array's memory. As a run's result, also a sequence or nothing."""

    def __init__(self, value: Any, info: TensorInfo | None = None) -> None:
        self._value = value
        self._info = info

    @classmethod
    def ortvalue_from_numpy(
        cls,
        numpy_obj: np.ndarray,
        /,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> Self:
        require_cpu(device_type)
        dtype_of(numpy_obj.dtype)
        return cls(np.asarray(numpy_obj, order="C"))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(
        cls, data: np.ndarray, /, onnx_element_type: int
    ) -> Self:
        """The same bytes, as another type of the same size."""
        dtype = dtype_of(onnx_element_type)
        if dtype.itemsize != data.itemsize or dtype.hasobject or data.dtype.hasobject:
            raise InputRuntimeError(f"cannot read an array of {data.dtype} as {dtype}")
        return cls(np.asarray(data, order="C").view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> Self:
        require_cpu(device_type)
        return cls(np.zeros(shape, dtype_of(element_type)))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> Self:
        return cls.ortvalue_from_numpy(np.from_dlpack(data))

    def numpy(self) -> np.ndarray:
        if not self.is_tensor():
            raise InputRuntimeError(f"the value is not a tensor, but {self.data_type()}")
        return self._value

    def update_inplace(self, data: Any) -> None:
        own, new = self.numpy(), np.asarray(data)
        if (new.dtype, new.size) != (own.dtype, own.size):
            raise InputRuntimeError(
                f"cannot put {new.dtype} {list(new.shape)} in a tensor of {own.dtype} "
                f"{list(own.shape)}"
            )
        own[...] = new.reshape(own.shape)

    def shape(self) -> list[int]:
        return list(self.numpy().shape)

    def data_type(self) -> str:
        return type_name(self._info or TensorInfo("", self._value.dtype, None))

    def element_type(self) -> int:
        return ONNX_NUMBERS[self.numpy().dtype]

    def data_ptr(self) -> int:
        return address_of(self.numpy())

    def tensor_size_in_bytes(self) -> int:
        return self.numpy().nbytes

    def device_name(self) -> str:
        return "cpu"

    def has_value(self) -> bool:
        return self._value is not None

    def is_tensor(self) -> bool:
        return isinstance(self._value, np.ndarray)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._value, list) and not (self._info and self._info.map_of)

    def is_sparse_tensor(self) -> bool:
        return False

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.numpy().__dlpack_device__()


def require_cpu(device_type: str) -> None:
    if device_type.lower() != "cpu":
        raise UnavailableDevice(f"a value cannot lie on {device_type!r}, but only on 'cpu'")


def dtype_of(element_type: Any) -> np.dtype:
    """From ONNX's number for a type, or anything that numpy takes for one."""
    dtype = from_onnx(element_type) if isinstance(element_type, int) else np.dtype(element_type)
    if dtype not in ONNX_NUMBERS:
        raise InputRuntimeError(f"ONNX has no type for {dtype}")
    return dtype


def convert_feed(feed: Mapping[str, Any], dtypes: Mapping[str, np.dtype]) -> dict[str, Any]:
    """Make the conversions that ONNX Runtime makes and a `Model` refuses, as they may lose data.

    `dtypes` are those of the inputs that are tensors.
    """
    return {name: _convert(name, x, dtypes.get(name)) for name, x in feed.items()}


def _convert(name: str, x: Any, dtype: np.dtype | None) -> Any:
    if isinstance(x, OrtValue):
        return x._value
    if dtype is None:
        return x
    if isinstance(x, list):
        try:
            x = np.array(x, dtype)
        except (ValueError, TypeError, OverflowError) as error:
            raise InputRuntimeError(f"input {name!r} is no list of {dtype}: {error}") from error
    if dtype == STRING and isinstance(x, np.ndarray) and x.dtype.hasobject:
        items = x.ravel().tolist()
        if countOf(map(type, items), str) < x.size:  # such as the NaN in a gap of a table's column
            texts = [item if isinstance(item, bytes) else str(item) for item in items]
            return np.array(texts, object).reshape(x.shape)
    return x
