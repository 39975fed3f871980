"""Rough guesses at how long steps take, and so at how finely to divide them."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from calrt_async.kernels.target import target

# Tasks depend on the machine but not on the thread budget, so that one plan serves any team.
CORES = os.cpu_count() or 1
_SHORTEST_TASK_NS = 2_500  # below this, handing a task over costs more than it saves
_LONGEST_TASK_NS = 1_000_000  # so that cancellation is prompt
_BYTES_PER_NS = 40
_STEP_NS = 100  # what starting a step costs
_WORTH_WAKING_NS = 100_000  # less divisible work than this does not repay waking other threads


class Costs(NamedTuple):
    """Of a plan's steps."""

    kinds: Sequence[str]
    flops: np.ndarray
    nbytes: np.ndarray
    nanoseconds: float
    shareable: bool
    once: float = np.inf
    """The nanoseconds if no loop repeats."""
    each_trip: float = 0.0
    """The most that a repeat of any loop adds to that."""


def nanoseconds(flops: Any, nbytes: Any) -> Any:
    """For one thread."""
    return flops / (6 * target().lanes) + nbytes / _BYTES_PER_NS


def count_tasks(flops: float, nbytes: float, each_core: int = 8) -> int:
    """Into how many tasks a step of this cost is best divided."""
    time = nanoseconds(flops, nbytes)
    count = int(max(min(time / _SHORTEST_TASK_NS, each_core * CORES), time / _LONGEST_TASK_NS))
    return max(1, count - count % (CORES if count > CORES else 2))


def add_up(kinds: Sequence[str], has_numpy: bool, numbers: np.ndarray) -> Costs:
    """`numbers` has each step's flops, bytes and tasks, and how often it may run, in turn."""
    flops, nbytes, tasks, repeats = numbers.reshape(-1, 4).T
    times = nanoseconds(flops, nbytes)
    shareable = bool(times @ (repeats * (tasks > 1)) > _WORTH_WAKING_NS)
    if has_numpy:
        return Costs(kinds, flops, nbytes, np.inf, shareable)
    times += _STEP_NS
    total, once, each_trip = map(float, (times @ repeats, times.sum(), times @ (repeats > 1)))
    return Costs(kinds, flops, nbytes, total, shareable, once, each_trip)
