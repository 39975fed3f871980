"""Checks of the memory that a caller lends to a static model. Kernels check nothing themselves."""

import itertools
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np

from calrt_async.core.tensors import ALIGNMENT, Shape, TensorInfo
from calrt_async.errors import InputError

GivenTensors = Mapping[Any, np.ndarray] | Sequence[np.ndarray]
"""Some of a model's tensors by name or index, or all of them in order."""


class Tensors(dict[str, np.ndarray]):
    """Arrays by name, which an index in graph order also finds."""

    def __init__(self, arrays: Mapping[str, np.ndarray], names: Sequence[str]) -> None:
        super().__init__(arrays)
        self._names = names  # a graph may list an output twice

    def in_order(self) -> list[np.ndarray]:
        return [self[name] for name in self._names]

    def __missing__(self, key: object) -> np.ndarray:
        if (name := _name_for(key, self._names)) is None:
            error = KeyError(key)
            error.add_note(f"the tensors are {self._names}")
            raise error
        return self[name]


def as_block(what: str, buffer: Any) -> np.ndarray:
    """A view of the buffer's bytes."""
    try:
        if isinstance(buffer, np.ndarray) and buffer.dtype.hasobject:
            raise TypeError("it holds Python objects")
        return np.frombuffer(buffer, np.uint8)
    except (TypeError, ValueError, BufferError) as error:
        raise InputError(f"{what} must be a contiguous buffer of bytes: {error}") from error


def require_aligned(what: str, block: np.ndarray) -> None:
    if block.size and block.ctypes.data % ALIGNMENT:
        raise InputError(
            f"{what} must be aligned to {ALIGNMENT} bytes, and not at {block.ctypes.data:#x}"
        )


def own_or_given(role: str, infos: Sequence[TensorInfo], given: GivenTensors | None) -> Tensors:
    """An array for each input or output: the caller's, or else one of zeros."""
    names = [info.name for info in infos]
    lent = _by_name(role, names, {} if given is None else given)
    arrays = {
        info.name: _checked(role, info, lent[info.name])
        if info.name in lent
        else np.zeros(cast(Shape, info.shape), info.dtype)
        for info in infos
    }
    return Tensors(arrays, names)


def require_apart(*, read: Mapping[str, np.ndarray], written: Mapping[str, np.ndarray]) -> None:
    """What a run writes may overlap nothing. All is contiguous, so bounds decide."""
    pairs = itertools.chain(
        itertools.combinations(written.items(), 2), itertools.product(written.items(), read.items())
    )
    for (one, x), (other, y) in pairs:
        if np.may_share_memory(x, y):
            raise InputError(f"{one} overlaps {other}")


def _name_for(key: object, names: Sequence[str]) -> str | None:
    if isinstance(key, numbers.Integral) and not isinstance(key, bool):
        return names[int(key)] if -len(names) <= int(key) < len(names) else None
    return key if isinstance(key, str) and key in names else None


def _by_name(role: str, names: Sequence[str], given: GivenTensors) -> dict[str, Any]:
    if isinstance(given, list | tuple):
        if len(given) != len(names):
            raise InputError(f"{len(given)} arrays were given for the {role}s {names}")
        given = dict(enumerate(given))
    if not isinstance(given, Mapping):
        raise InputError(f"{role}s must be a mapping or a list, not {type(given).__name__}")
    lent: dict[str, Any] = {}
    for key, array in given.items():
        if (name := _name_for(key, names)) is None:
            raise InputError(f"there is no {role} {key!r}; the {role}s are {names}")
        if lent.setdefault(name, array) is not array:
            raise InputError(f"{role} {name!r} was given twice")
    return lent


def _checked(role: str, info: TensorInfo, array: Any) -> np.ndarray:
    what = f"{role} {info.name!r}"
    if not isinstance(array, np.ndarray):  # a conversion would be a copy, which no run would see
        raise InputError(f"{what} must be a numpy array, not {type(array).__name__}")
    if (array.dtype, array.shape) != (info.dtype, info.shape):
        raise InputError(
            f"{what} must be {info.dtype} {list(info.shape or ())}, "
            f"not {array.dtype} {list(array.shape)}"
        )
    if not (array.flags.c_contiguous and array.flags.aligned):
        raise InputError(f"{what} must be C-contiguous, and aligned for its dtype")
    if role == "output" and not array.flags.writeable:
        raise InputError(f"{what} is read-only")
    return array
