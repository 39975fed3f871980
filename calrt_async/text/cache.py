"""Who holds how much cache memory, and the states that are kept in case they are wanted again."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import attrs
import numpy as np

KEPT_ANSWERS = 16


@attrs.frozen(eq=False)
class _Spare:
    tokens: np.ndarray
    state: Any
    nbytes: int


class Cache:
    """Running streams reserve memory. Spare states fill the rest, and give way when it is needed.

    States that share memory are each counted in full.
    """

    def __init__(self, limit: int, nbytes: Callable[[int], int]) -> None:
        self.limit = limit
        self.nbytes = nbytes
        self._reserved: dict[Hashable, int] = {}
        self._reserved_bytes = self._spare_bytes = 0
        self._paused: dict[Hashable, _Spare] = {}
        self._finished: dict[Hashable, _Spare] = {}

    def fits(self, positions: int) -> bool:
        """Whether one more stream of this length has room beside the running ones."""
        return self._reserved_bytes + self.nbytes(positions) <= self.limit

    def reserve(self, owner: Hashable, positions: int) -> bool:
        """Grow a stream's share. False, and nothing changes, if running streams leave no room."""
        nbytes = self.nbytes(positions)
        total = self._reserved_bytes + nbytes - self._reserved.get(owner, 0)
        if total > self.limit:
            return False
        self._reserved[owner], self._reserved_bytes = nbytes, total
        self._make_room()
        return True

    def release(self, owner: Hashable) -> None:
        self._reserved_bytes -= self._reserved.pop(owner, 0)
        self._drop(self._paused, owner)

    def set_aside(self, owner: Hashable, tokens: Sequence[int], state: Any) -> None:
        """Hold the state of a stream that has paused, until it goes on or is released."""
        self._add(self._paused, owner, np.array(tokens), state)

    def keep(self, tokens: Sequence[int], state: Any) -> None:
        """Hold a finished stream's state, for a later prompt that starts as it did."""
        new = np.array(tokens)
        for key, old in list(self._finished.items()):
            if _common_length(old.tokens, new) == len(old.tokens):  # an earlier turn of its chat
                self._drop(self._finished, key)
        if len(self._finished) == KEPT_ANSWERS:
            self._drop(self._finished, next(iter(self._finished)))
        self._add(self._finished, object(), new, state)

    def best_start(
        self, owner: Hashable, tokens: Sequence[int], suits: Callable[[int], bool]
    ) -> tuple[int, Any]:
        """The state after as many of these tokens as any has seen, and their number.

        `suits` tells from a state's whole length whether it may be used.
        """
        if (own := self._drop(self._paused, owner)) and suits(len(own.tokens)):
            return len(own.tokens), own.state
        wanted = np.array(tokens)
        spares = [x for x in self._finished.values() if suits(len(x.tokens))]
        matches = [(_common_length(x.tokens, wanted), x) for x in spares]
        for length, spare in sorted(matches, key=lambda match: -match[0]):
            if length == len(spare.tokens):
                return length, spare.state
            if length and (state := spare.state.prefix(length)) is not None:
                return length, state
        return 0, None

    def drop_spares(self) -> bool:
        """Returns whether there were any."""
        had_any = bool(self._finished or self._paused)
        self._finished, self._paused, self._spare_bytes = {}, {}, 0
        return had_any

    def _add(self, shelf: dict, key: Hashable, tokens: np.ndarray, state: Any) -> None:
        spare = shelf[key] = _Spare(tokens, state, self.nbytes(len(tokens)))
        self._spare_bytes += spare.nbytes
        self._make_room()

    def _drop(self, shelf: dict[Hashable, _Spare], key: Hashable) -> _Spare | None:
        if spare := shelf.pop(key, None):
            self._spare_bytes -= spare.nbytes
        return spare

    def _make_room(self) -> None:
        while self._reserved_bytes + self._spare_bytes > self.limit:
            shelf = self._finished or self._paused
            self._drop(shelf, next(iter(shelf)))


def _common_length(a: np.ndarray, b: np.ndarray) -> int:
    length = min(len(a), len(b))
    differences = np.flatnonzero(a[:length] != b[:length])
    return int(differences[0]) if len(differences) else length
