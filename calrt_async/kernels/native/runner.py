"""Runs a step table without the GIL, and lets idle threads take part.

The thread that owns a request deals each step's tasks into one range for each seat. A thread
works through its own range, which keeps its data in its own cache from step to step, and then
through the others'. A helper may come at any time, and go between any two tasks.
"""

from typing import Any

from llvmlite import ir

from calrt_async.kernels import table as t
from calrt_async.kernels.native.calls import outer
from calrt_async.kernels.native.emit import (
    I8,
    I64,
    Value,
    builder,
    call,
    inner,
    llvm,
    load,
    pointer,
    reader,
    set_word,
    word,
)
from calrt_async.kernels.records import JumpRecord
from calrt_async.kernels.target import target

SPINS_BEFORE_YIELD = 128
IDLE_SPINS = 64 * SPINS_BEFORE_YIELD  # a few hundred microseconds: enough to bridge two requests

read_jump = reader(JumpRecord)


@inner
def acquire(state: Value, index: Value) -> Value:
    return Value(builder().load_atomic(pointer(state + 8 * index, I64).ir, "acquire", 8))


@inner
def release(state: Value, index: Value, value: Value) -> None:
    builder().store_atomic(value.ir, pointer(state + 8 * index, I64).ir, "release", 8)


@inner
def add(state: Value, index: Value, amount: Value) -> None:
    builder().atomic_rmw("add", pointer(state + 8 * index, I64).ir, amount.ir, "acq_rel")


@inner
def swap_if(state: Value, index: Value, expected: Value, value: Value) -> Value:
    place = pointer(state + 8 * index, I64).ir
    pair = builder().cmpxchg(place, expected.ir, value.ir, "acq_rel", "acquire")
    return Value(builder().extract_value(pair, 1)).convert("zext", I64)


@inner
def pause() -> None:
    if target().is_x86:
        llvm("x86.sse2.pause", ir.VoidType())


@outer
def spin(seat: int, spins: int) -> None:
    pause()
    if spins % SPINS_BEFORE_YIELD == 0:  # whoever we wait for may need this core
        call(word(seat, t.YIELD))


@outer
def take_share(seat: int, owner: int, share: int) -> int:
    """Run the tasks that are left in one range of the owner's present wave. Returns how many."""
    claims, scratch = t.CLAIMS + t.LINE_WORDS * share, word(seat, t.SCRATCH)
    record, taken, following = word(owner, t.RECORD), 0, -1
    while seat == owner or not acquire(seat, t.RECALL):
        claim = acquire(owner, claims)
        task = claim & 0xFFFFFFFF
        if task >= claim >> 32:
            break
        if swap_if(owner, claims, claim, claim + 1):
            set_word(scratch, 0, 1 if task == following else 0)
            taken, following = taken + 1, task + 1
            # Read only now: the wave cannot end before the tasks that were claimed are counted.
            function = word(owner, t.FUNCTION)
            if not acquire(owner, t.CANCEL) and call(function, record, task, scratch):
                release(owner, t.FAULT, 1)
    if taken and seat != owner:
        add(owner, t.DONE, taken)
    return taken


@outer
def take_tasks(seat: int, owner: int) -> int:
    """From this thread's own range, and then from the others'."""
    seats, share, taken = word(seat, t.SEATS), word(seat, t.SEAT_INDEX), 0
    for _ in range(seats):
        taken += take_share(seat, owner, share)
        share = share + 1 if share + 1 < seats else 0
    return taken


@outer
def run_wave(seat: int, function: int, start: int, tasks: int) -> int:
    if tasks == 1:
        return call(function, word(seat, t.RECORD), start, word(seat, t.SCRATCH))
    seats = word(seat, t.SEATS)
    set_word(seat, t.FUNCTION, function)
    set_word(seat, t.FAULT, 0)
    set_word(seat, t.DONE, 0)
    for share in range(seats):
        first, end = start + tasks * share // seats, start + tasks * (share + 1) // seats
        release(seat, t.CLAIMS + t.LINE_WORDS * share, end << 32 | first)
    left, spins = tasks - take_tasks(seat, seat), 0
    while acquire(seat, t.DONE) < left:
        spins += 1
        spin(seat, spins)
    return word(seat, t.FAULT)


@outer
def run_step(seat: int, function: int, counts: int) -> int:
    tasks = counts & t.MAX_TASKS
    for wave in range(1 + (counts >> t.WAVES_SHIFT)):
        if run_wave(seat, function, wave * tasks, tasks) or acquire(seat, t.CANCEL):
            return 1
    return 0


@inner
def is_set(flag: Value) -> Value:
    return (~load(flag, kind=I8).equals(0)).convert("zext", I64)


@outer
def jumps(record: int) -> int:
    jump = read_jump(record)
    holds = is_set(jump.flag)
    if jump.counter:
        set_word(jump.counter, 0, word(jump.counter, 0) + jump.advance)
        if word(jump.counter, 0) >= word(jump.limit, 0):
            holds = 0
    return 1 if holds == jump.on else 0


@outer
def runs_out(seat: int) -> int:
    left = word(seat, t.TRIPS_LEFT)
    if left:
        set_word(seat, t.TRIPS_LEFT, left - 1)
    return 1 if left == 1 else 0


def run_steps() -> Any:
    def kernel(seat: int, step: int, count: int, regions: int) -> int:
        record, tally = word(seat, t.RECORD), word(seat, t.TALLY)
        status, index = t.FINISHED, 0
        release(seat, t.RUNNING, 1)
        while 0 <= index < count:
            if tally:
                set_word(tally, index, word(tally, index) + 1)
            length = word(step, 2)
            for field in range(length):
                value = word(step, t.HEADER_WORDS + field)
                if value >> t.TAG_SHIFT == t.ADDRESS_TAG:
                    base = word(regions, value >> t.OFFSET_BITS & t.REGION_MASK)
                    value = base + (value & t.OFFSET_MASK)
                set_word(record, field, value)
            fault, steps, words = 0, 1, t.HEADER_WORDS + length
            if word(step, 0) != t.JUMP:
                fault = run_step(seat, word(step, 0), word(step, 1))
            elif jumps(record):
                jump = read_jump(record)
                steps, words = jump.steps, jump.words
            if acquire(seat, t.CANCEL) or (steps <= 0 and runs_out(seat)):
                status = t.CANCELLED
                break
            if fault:
                status = index
                break
            index += steps
            step += 8 * words
        set_word(seat, t.NEXT, index)
        release(seat, t.RUNNING, 0)
        return status

    return kernel


def assist() -> Any:
    def kernel(seat: int) -> int:
        stride = word(seat, t.SEAT_BYTES)
        first = seat - word(seat, t.SEAT_INDEX) * stride
        spins = idle = 0
        while idle < IDLE_SPINS and not acquire(seat, t.RECALL):
            idle += 1
            for index in range(word(seat, t.SEATS)):
                if acquire(first + index * stride, t.RUNNING):
                    idle = 0
                    if take_tasks(seat, first + index * stride):
                        spins = 0
            spins += 1
            spin(seat, spins)
        return 0

    return kernel
