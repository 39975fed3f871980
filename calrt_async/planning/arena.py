"""Places buffers in one arena, so that those alive at the same time never overlap."""

from bisect import bisect
from collections.abc import Sequence

import numpy as np

from calrt_async.core import limits
from calrt_async.core.tensors import ALIGNMENT
from calrt_async.errors import ModelError


class Lifetimes:
    """Of buffers that are each used from a first step to a last."""

    def __init__(self, lives: Sequence[tuple[int, int]]) -> None:
        events = [(first, False, index) for index, (first, _) in enumerate(lives)]
        events += [(last, True, index) for index, (_, last) in enumerate(lives)]
        self._events = [(dies, index) for _, dies, index in sorted(events)]

    def place(self, sizes: np.ndarray) -> tuple[np.ndarray, int]:
        """Offsets, and the arena's size.

        Each buffer takes the tightest hole there is when it comes alive. That takes one pass, and
        tends to reuse memory that is still in the cache.
        """
        rounded = (sizes + ALIGNMENT - 1 & -ALIGNMENT).tolist()
        offsets, top = [0] * len(rounded), 0
        holes: list[tuple[int, int]] = []  # start and end, in order
        for dies, index in self._events:
            size = rounded[index]
            if dies:
                _release(holes, offsets[index], offsets[index] + size)
                continue
            best, spare = None, top + 1
            for hole in holes:
                if 0 <= (left := hole[1] - hole[0] - size) < spare:
                    best, spare = hole, left
            if best is None:
                start = holes.pop()[0] if holes and holes[-1][1] == top else top
                top = start + size
            elif spare:
                start = best[0]
                holes[holes.index(best)] = start + size, best[1]
            else:
                start = best[0]
                holes.remove(best)
            offsets[index] = start
        if top > limits.MAX_BYTES:
            raise ModelError(
                f"activations need {top:,} bytes; the limit is {limits.MAX_BYTES:,} "
                "(set CALRT_MAX_BYTES to raise it)"
            )
        return np.array(offsets, np.int64), top


def _release(holes: list[tuple[int, int]], start: int, end: int) -> None:
    at = bisect(holes, (start, end))
    if at < len(holes) and holes[at][0] == end:
        end = holes.pop(at)[1]
    if at and holes[at - 1][1] == start:
        at -= 1
        start = holes.pop(at)[0]
    holes.insert(at, (start, end))
