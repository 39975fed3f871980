"""Joins the steps' tensors for a batch, and spares that copy while the tensors stay the same."""

import weakref
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

_WORTH_KEEPING = 64 << 10  # bytes of one step's tensor


class _Join(NamedTuple):
    parts: list[weakref.ref[np.ndarray]]
    axis: int
    whole: np.ndarray


class Joins:
    """Keeps an input's last join until one of its parts is gone. Any thread may call it.

    A speech decoder reads its encoder's keys at each step, and they outweigh all else in a batch.
    """

    def __init__(self, lasting: Collection[int]) -> None:
        """`lasting` has the positions of the inputs whose arrays are never written to again."""
        self._lasting = lasting
        self._last: dict[int, _Join] = {}

    def join(self, position: int, parts: Sequence[np.ndarray], axis: int) -> np.ndarray:
        if position not in self._lasting or parts[0].nbytes < _WORTH_KEEPING:
            return np.concatenate(parts, axis)
        last = self._last.get(position)
        if last and last.axis == axis and [id(x()) for x in last.parts] == [*map(id, parts)]:
            return last.whole
        kept, whole = self._last, np.concatenate(parts, axis)
        watched = [weakref.ref(x, lambda _: kept.pop(position, None)) for x in parts]
        kept[position] = _Join(watched, axis, whole)
        return whole
