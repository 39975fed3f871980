"""Letting devices take turns, with a yardstick for the host's own speed between them."""

import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter
from typing import TypeVar

import numpy as np
from numpy.lib.stride_tricks import as_strided

from calrt_async.bench.scenarios import Scenario
from calrt_async.core.cpu_budget import available_cpus
from calrt_async.errors import CalrtError

Key = TypeVar("Key")

_SIDE = 64  # the largest product that BLAS leaves on the calling thread
_PRODUCTS = 64
_PAGE = 4096
_REPEATS = 9
_LEAST_THREADS = 4  # Cores differ in speed, and even a single worker moves among them.
_MOST_THREADS = 16


class Yardstick:
    """Times a fixed piece of numpy's arithmetic on several cores at once.

    It shares no code with any backend, so a slower runtime cannot pass for a slower host. Reports
    are compared by it: to change its work is to change the meaning of `Turn.yardstick`.
    """

    def __init__(self, threads: int) -> None:
        count = min(max(threads, _LEAST_THREADS), available_cpus(), _MOST_THREADS)
        self._operands = [_operands() for _ in range(count)]
        self._pool = ThreadPoolExecutor(count, "calrt-bench-yardstick")

    def seconds(self) -> float:
        return statistics.fmean(self._pool.map(_time_products, self._operands))

    def close(self) -> None:
        self._pool.shutdown()


def _operands() -> list[np.ndarray]:
    """Three matrices, each repeated in place, so that one call is long and stays in cache.

    They start on a page. Left to the allocator, their alignment would move the time by a third
    from one process to the next.
    """
    size = 3 * _SIDE * _SIDE
    memory = np.ones(size + _PAGE, np.float32)
    start = -memory.ctypes.data % _PAGE // memory.itemsize
    matrices = memory[start : start + size].reshape(3, _SIDE, _SIDE)
    return [as_strided(x, (_PRODUCTS, *x.shape), (0, *x.strides)) for x in matrices]


def _time_products(operands: Sequence[np.ndarray]) -> float:
    a, b, out = operands
    times = []
    for _ in range(_REPEATS):
        start = perf_counter()
        np.matmul(a, b, out=out)
        times.append(perf_counter() - start)
    return statistics.median(times)


async def take_turns(
    scenarios: Mapping[Key, Scenario], yardstick: Yardstick, on_round: Callable[[int, int], None]
) -> dict[Key, CalrtError]:
    """Run every scenario to its end, and return the errors of those that broke off."""
    failures: dict[Key, CalrtError] = {}
    rounds = list(schedule({key: scenario.turns for key, scenario in scenarios.items()}))
    for number, keys in enumerate(rounds):
        on_round(number, len(rounds))
        before = yardstick.seconds()
        for key in keys:
            if key in failures:
                continue
            try:
                await scenarios[key].take_turn()
            except CalrtError as error:
                failures[key] = error
            after = yardstick.seconds()
            scenarios[key].note_yardstick((before + after) / 2)
            before = after
    return failures


def schedule(turns: Mapping[Key, int]) -> Iterator[list[Key]]:
    """Rounds, over which each key's turns are spread evenly. Every other one runs backwards."""
    rounds = max(turns.values(), default=0)
    for number in range(rounds):
        due = [key for key, n in turns.items() if (number + 1) * n // rounds > number * n // rounds]
        yield due[::-1] if number % 2 else due
