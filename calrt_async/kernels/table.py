"""The step table's format, and the layout of the memory that threads share while running one.

A table is int64 words. Each step is `function, tasks, length`, then a record of `length` words.
Records hold addresses as a region and an offset, so one table serves every arena and device.

A step may run its tasks in several *waves*, each of which ends before the next begins. Tasks are
numbered on from wave to wave. The upper half of `tasks` counts the waves after the first.

A step whose function is `JUMP` has a `JumpRecord`, and may send the runner to another step.
"""

from typing import Any, Final

HEADER_WORDS: Final = 3
JUMP: Final = 1
MAX_RECORD_WORDS: Final = 1024
MAX_TASKS: Final = 2**31 - 1
WAVES_SHIFT: Final = 32
SCRATCH_BYTES: Final = 4 << 20
"""What each thread offers its kernels as working memory.

When a task starts, the first word says whether this thread's last was the one before it in the same
wave. If so, the rest is as that one left it. For a wave's only task the word means nothing.
"""
SWEEP_SCRATCH_BYTES: Final = SCRATCH_BYTES - 8 * MAX_RECORD_WORDS

# A word whose top two bits are 01 is an address. Sizes and strides never come near that.
ADDRESS_TAG: Final = 1
TAG_SHIFT: Final = 62
OFFSET_BITS: Final = 40
REGION_MASK: Final = (1 << TAG_SHIFT - OFFSET_BITS) - 1
OFFSET_MASK: Final = (1 << OFFSET_BITS) - 1

FINISHED: Final = -1
CANCELLED: Final = -2
"""What running steps returns. Otherwise it is the index of a step that found bad data."""

# Word indices in a seat's state. Those that different threads write are a cache line apart.
LINE_WORDS: Final = 8
SEATS, SEAT_INDEX, SEAT_BYTES, SCRATCH, YIELD, RECORD = range(6)
NEXT: Final = 6
"""Where the runner would have gone on, as a count of steps from the first that it was given."""
TALLY: Final = 7
"""Zero, or the address of a word for each step, which counts how often that runs."""
CANCEL, RECALL, RUNNING = 8, 9, 10
TRIPS_LEFT: Final = 11
"""Unless it is zero, each jump back counts it down, and the one that ends it cancels the run."""
FUNCTION, FAULT = 16, 17
DONE: Final = 24
"""How many tasks of the present wave the helpers have done."""
CLAIMS: Final = 32
"""From here, one line for each seat: its share of the tasks, as `end << 32 | next`."""


def region_address(region: int) -> int:
    return ADDRESS_TAG << TAG_SHIFT | region << OFFSET_BITS


def region_of(address: Any) -> Any:
    """Of one address, or of an array of them."""
    return address >> OFFSET_BITS & REGION_MASK
