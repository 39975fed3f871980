"""Descriptions of tensors: as a model declares them, and as one run has them."""

import ctypes
import math
from collections.abc import Iterable
from typing import Any

import attrs
import numpy as np

Shape = tuple[int, ...]
Dimension = int | str | None
"""A fixed size, the name of a dynamic one, or None where the model says nothing."""

ALIGNMENT = 64
"""Arenas and weights start on a cache line."""


@attrs.frozen
class Quantization:
    """`real = scale * (quantized - zero_point)`, for the whole tensor or along `axis`."""

    scale: tuple[float, ...]
    zero_point: tuple[int, ...]
    axis: int | None = None


@attrs.frozen
class TensorInfo:
    """A named value as the model declares it. Strings have dtype `object`.

    `dtype` and `shape` are None where the model leaves them open. For a sequence they describe
    its elements. At run time a sequence is a list of arrays, and an absent optional is None.
    """

    name: str
    dtype: np.dtype | None
    shape: tuple[Dimension, ...] | None
    quantization: Quantization | None = None
    sequence: bool = False
    optional: bool = False
    map_of: tuple[np.dtype, np.dtype] | None = attrs.field(default=None, kw_only=True, repr=False)
    """The dtypes of keys and values, for a map or a sequence of maps. Those have no `dtype`."""


class Map(dict):
    """A map at run time. Its keys and values are Python's own numbers and strings."""

    __slots__ = ("key_dtype", "value_dtype")

    def __init__(self, items: Iterable[Any], key_dtype: np.dtype, value_dtype: np.dtype) -> None:
        super().__init__(items)
        self.key_dtype, self.value_dtype = key_dtype, value_dtype

    def copy(self) -> "Map":
        return Map(self, self.key_dtype, self.value_dtype)


@attrs.define(eq=False)
class TensorType:
    """A tensor's actual dtype and shape, and its `value` if that is known before the run."""

    dtype: np.dtype
    shape: Shape
    value: np.ndarray | None = None

    @classmethod
    def of(cls, array: np.ndarray) -> "TensorType":
        return TensorType(array.dtype, array.shape, array)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


# numpy's C ABI keeps an array's data pointer in the first word after the object's header.
_words_past_header = ctypes.cast(object.__basicsize__, ctypes.POINTER(ctypes.c_int64))


def address_of(array: np.ndarray) -> int:
    """`array.ctypes.data`, in a twentieth of the time."""
    return _words_past_header[id(array) >> 3]


def aligned_bytes(nbytes: int) -> np.ndarray:
    """Uninitialised bytes that start on a cache line, which numpy does not promise."""
    raw = np.empty(nbytes + ALIGNMENT, np.uint8)
    start = -address_of(raw) % ALIGNMENT
    return raw[start : start + nbytes]
