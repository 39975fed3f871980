"""Arrays that planning knows by value, where that value depends on open sizes."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from calrt_async.core.open_sizes import OpenSize, form, open_size
from calrt_async.core.tape import Later, Open, later, recorded, tape_of
from calrt_async.core.tensors import Shape

MAX_ITEMS = 64
"""Integers in an array that are followed one by one. That is ample for shapes, pads and bounds."""


class OpenArray(Open):
    """Offers operators the little of an array that they read sizes with."""

    __array__ = Open._refuse

    def __init__(self, dtype: np.dtype, shape: Shape, source: Later | np.ndarray) -> None:
        """`source` is the array to come, or its items as objects."""
        self.dtype, self.shape, self.ndim, self._source = dtype, shape, len(shape), source
        self.tape = (source if isinstance(source, Later) else _first_open(source)).tape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def slot(self) -> int:  # type: ignore[override]
        if isinstance(self._source, Later):
            return self._source.slot
        return later(_filled, self.dtype, self.shape, *self._source.flat).slot

    @cached_property
    def items(self) -> np.ndarray | None:
        """As an array of objects, if they are a few integers."""
        if not isinstance(self._source, Later):
            return self._source
        if not has_items(self.dtype, self.shape) or self.dtype.kind == "b":
            return None
        sizes = [open_size(later(np.ndarray.item, self._source, i)) for i in range(self.size)]
        # Operators give 1, 0 and negative numbers meanings of their own.
        return _objects([n.now if n <= 1 and n == n.now else n for n in sizes], self.shape)

    def tolist(self) -> Any:
        return self._refuse() if self.items is None else self.items.tolist()

    def item(self) -> Any:
        return self._refuse() if self.items is None else self.items.item()

    def identity(self) -> Hashable:
        source = self._source
        return source.slot if isinstance(source, Later) else form(source.ravel().tolist())


def has_items(dtype: np.dtype, shape: Shape) -> bool:
    return dtype.kind in "iub" and tape_of(shape) is None and math.prod(shape) <= MAX_ITEMS


def array_of(items: Any, dtype: np.dtype) -> Any:
    """An array of these integers, which is open if one of them is."""
    objects = np.asarray(items, object)
    if any(type(n) is OpenSize for n in objects.flat):
        return OpenArray(dtype, objects.shape, objects)
    return objects.astype(dtype)


def array_from(shape: Shape, function: Callable[..., np.ndarray], *arguments: Any) -> Any:
    """`later`, for a function that gives an array of this shape."""
    array = later(function, *arguments)
    return OpenArray(recorded(array).dtype, shape, array) if isinstance(array, Later) else array


def recognised(size: Any, candidates: Iterable[Any]) -> Any:
    """The first candidate that `size` equals, on that condition; or else `size` itself."""
    now = recorded(size)
    return next((n for n in candidates if recorded(n) == now and size == n), size)


def open_vector(numbers: np.ndarray, sizes: Sequence[tuple[int, OpenSize]]) -> Any:
    """`numbers`, each of which follows the sizes that are listed with its index."""
    if not sizes:
        return numbers
    terms = {term: index for index, term in enumerate({size.term: None for _, size in sizes})}
    at = np.array([index for index, _ in sizes])
    which = np.array([terms[size.term] for _, size in sizes])
    scales = np.array([size.scale for _, size in sizes], numbers.dtype)
    fixed = _moved(numbers, at, which, -scales, *[term.now for term in terms])
    return later(_moved, fixed, at, which, scales, *map(OpenSize, terms))


def split(numbers: Sequence[Any], dtype: Any) -> tuple[np.ndarray, list[tuple[int, OpenSize]]]:
    """The arguments of `open_vector`."""
    sizes = [(index, n) for index, n in enumerate(numbers) if type(n) is OpenSize]
    plain = list(numbers)
    for index, size in sizes:
        plain[index] = size.now
    return np.array(plain, dtype), sizes


def _moved(
    numbers: np.ndarray, at: np.ndarray, which: np.ndarray, scales: np.ndarray, *terms: int
) -> np.ndarray:
    moved = numbers.copy()
    np.add.at(moved, at, scales * np.array(terms, numbers.dtype)[which])
    return moved


def _filled(dtype: np.dtype, shape: Shape, *items: int) -> np.ndarray:
    return np.array(items, dtype).reshape(shape)


def _objects(items: list[Any], shape: Shape) -> np.ndarray:
    return np.array(items, object).reshape(shape)


def _first_open(objects: np.ndarray) -> OpenSize:
    return next(n for n in objects.flat if type(n) is OpenSize)
