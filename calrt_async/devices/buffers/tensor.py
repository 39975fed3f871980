"""One tensor of a device buffer, and the copies to and from it."""

import math
import numbers
from typing import Any

import numpy as np

from calrt_async.core.tensors import Shape, TensorInfo, TensorType
from calrt_async.devices.buffers.storage import Storage
from calrt_async.devices.input_checks import InputChecker
from calrt_async.errors import InputError


class BufferTensor:
    """A contiguous tensor in device memory. Copies block, and offsets are in bytes."""

    def __init__(self, name: str, tensor: TensorType, storage: Storage, owner: object) -> None:
        self._name, self._dtype, self._shape = name, tensor.dtype, tensor.shape
        self._storage = storage
        self._owner = owner  # the memory stays while anything refers to this

    @property
    def name(self) -> str:
        return self._name

    @property
    def dtype(self) -> np.dtype:
        return self._dtype

    @property
    def shape(self) -> Shape:
        return self._shape

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self._shape)

    @property
    def nbytes(self) -> int:
        return self.size * self._dtype.itemsize

    def write(self, data: Any, *, offset: int | None = None) -> None:
        """Copy to the device. An array converts as for `infer`; bytes go as they are.

        Without `offset`, the data must fill the tensor. With it, any part that fits will do.
        """
        if isinstance(data, bytes | bytearray | memoryview):
            raw = np.frombuffer(bytes(data), np.uint8)
            if offset is None and raw.size != self.nbytes:
                raise InputError(
                    f"tensor {self._name!r} has {self.nbytes:,} bytes, not {raw.size:,}; "
                    "give an offset to write a part"
                )
        else:
            wanted = TensorInfo(self._name, self._dtype, self._shape if offset is None else None)
            (array,) = InputChecker([wanted]).check({self._name: data})
            raw = array.reshape(-1).view(np.uint8)
        self._copy("copy_to_device", 0 if offset is None else offset, raw)

    def read(self) -> np.ndarray:
        """The whole tensor, as an array that the caller owns."""
        out = np.empty(self._shape, self._dtype)
        self.read_into(out)
        return out

    def read_into(self, out: np.ndarray | bytearray, *, offset: int = 0) -> None:
        """Fill a bytearray, or a contiguous array of the tensor's dtype, from `offset` on."""
        if isinstance(out, bytearray):
            raw = np.frombuffer(out, np.uint8)
        elif isinstance(out, np.ndarray) and out.dtype == self._dtype and out.flags.carray:
            raw = out.reshape(-1).view(np.uint8)
        else:
            raise InputError(
                f"tensor {self._name!r} is read into a bytearray, or a writable and "
                f"C-contiguous array of {self._dtype}"
            )
        self._copy("copy_from_device", offset, raw)

    def swap(self, other: "BufferTensor") -> None:
        """Exchange contents with a tensor of the same type on the same device, copying nothing.

        This is how an output becomes the input of the next request.
        """
        if not isinstance(other, BufferTensor):
            raise InputError(f"a tensor swaps with a BufferTensor, not {type(other).__name__}")
        alike = (self._dtype, self._shape) == (other._dtype, other._shape)
        if not alike or self._storage.device is not other._storage.device:
            raise InputError(f"{self!r} and {other!r} must have the same dtype, shape and device")
        self._storage.exchange(self._name, other._storage, other._name)

    def __repr__(self) -> str:
        device = self._storage.device.name
        return f"<BufferTensor {self._name!r} {self._dtype} {list(self._shape)} on {device}>"

    def _copy(self, hook: str, offset: int, raw: np.ndarray) -> None:
        if not isinstance(offset, numbers.Integral):
            raise InputError(f"an offset is a whole number of bytes, not {offset!r}")
        start = int(offset)
        if not 0 <= start <= self.nbytes - raw.size:
            raise InputError(
                f"{raw.size:,} bytes at offset {start:,} do not fit tensor {self._name!r}, "
                f"which has {self.nbytes:,}"
            )
        device = self._storage.device
        with self._storage.copying(self._name) as address:
            device.require(hook)(device.handle, address, start, raw)
