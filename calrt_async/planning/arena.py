"""Places buffers in one arena, so that those alive at the same time never overlap."""

from bisect import bisect
from collections.abc import Sequence

from calrt_async.core.tensors import ALIGNMENT


def place(
    sizes: Sequence[int], firsts: Sequence[int], lasts: Sequence[int]
) -> tuple[list[int], int]:
    """Offsets, and the arena's size, for buffers used from step `first` to step `last`.

    Each takes the tightest hole there is when it comes alive. That takes one pass, and tends to
    reuse memory that is still in the cache.
    """
    offsets, top = [0] * len(sizes), 0
    holes: list[tuple[int, int]] = []  # start and end, in order
    rounded = [-(-size // ALIGNMENT) * ALIGNMENT for size in sizes]
    events = [(step, False, index) for index, step in enumerate(firsts)]
    events += [(step, True, index) for index, step in enumerate(lasts)]
    for _, dies, index in sorted(events):
        size = rounded[index]
        if dies:
            _release(holes, offsets[index], offsets[index] + size)
            continue
        fitting = [(end - start, i) for i, (start, end) in enumerate(holes) if end - start >= size]
        if fitting:
            hole = min(fitting)[1]
            start, end = holes[hole]
            holes[hole : hole + 1] = [(start + size, end)] if start + size < end else []
        else:
            start = holes.pop()[0] if holes and holes[-1][1] == top else top
            top = start + size
        offsets[index] = start
    return offsets, top


def _release(holes: list[tuple[int, int]], start: int, end: int) -> None:
    at = bisect(holes, (start, end))
    if at < len(holes) and holes[at][0] == end:
        end = holes.pop(at)[1]
    if at and holes[at - 1][1] == start:
        at -= 1
        start = holes.pop(at)[0]
    holes.insert(at, (start, end))
