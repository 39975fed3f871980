"""A replay either declines, or gives what the same code gives on plain integers."""

import math
import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from calrt_async.core.open_sizes import deferred, open_size, same
from calrt_async.core.tape import Later, Tape, later, pinned

OPERATIONS = [
    *[operator.add, operator.sub, operator.mul, operator.floordiv] * 3,
    *[operator.mod, operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne],
    min,
    max,
    lambda a, b: abs(a) if b else -a,
    lambda a, b: pinned(a) + b,
    deferred(math.gcd),
]
OPERANDS = st.integers(0, 30) | st.tuples(st.integers(-6, 12))
PROGRAMS = st.lists(st.tuples(st.sampled_from(OPERATIONS), OPERANDS, OPERANDS), max_size=14)
POINTS = st.lists(st.integers(2, 9), min_size=3, max_size=3)


def compute(program, variables):
    """An operand is a constant in a tuple, or counts back among the values so far."""
    values = list(variables)
    for function, *operands in program:
        given = [x[0] if isinstance(x, tuple) else values[~(x % len(values))] for x in operands]
        values.append(function(*given) + 0)
    return tuple(values)


def sizes_on(tape):
    return [open_size(Later(tape, slot), least=2) for slot in range(len(tape.values))]


@settings(max_examples=600)
@given(PROGRAMS, POINTS, st.lists(POINTS, min_size=8, max_size=8))
def test_a_replay_is_right_or_declines(program, first, others):
    def plainly(point):
        try:
            return compute(program, point)
        except ZeroDivisionError:
            return None

    tape = Tape(first)
    if plainly(first) is None:
        with pytest.raises(ZeroDivisionError):
            compute(program, sizes_on(tape))
        return
    replay = tape.finish(compute(program, sizes_on(tape)))
    assert replay.run(first) == plainly(first)
    for point in others:
        assert replay.run(point) in (None, plainly(point))


def test_sizes_that_layers_derive_differently_come_out_the_same():
    batch, length, past = sizes_on(Tape([2, 5, 7]))
    assert same(batch * length * 384 // (batch * 12 * 32), length)
    assert same((length + 2 - 3) // 1 + 1, length)
    assert same((past + length) - past, length)
    assert same((length + 2) * 64 * (batch + 2), (4 * batch + 8) * (16 * length + 32))
    assert same((length + 2) * batch // batch, length + 2)
    assert not same(length + 2, past)


def test_only_decisions_that_could_go_the_other_way_are_conditions():
    tape = Tape([4, 6])
    a, b = sizes_on(tape)
    assert a * b > 1 and a != 0 and a + b < 100 and deferred(max)(a, b) > 0
    replay = tape.finish(a * b)
    assert [replay.run(point) for point in ([2, 2], [90, 3], [50, 50])] == [4, 270, None]


@pytest.mark.parametrize(
    "leak",
    [int, float, range, hash, lambda n: n / 2, lambda n: n < 2.5, lambda n: [0] * n, np.zeros],
)
def test_nothing_reads_a_size_without_a_condition(leak):
    (size,) = sizes_on(Tape([4]))
    with pytest.raises(TypeError):
        leak(size)
    with pytest.raises(TypeError):
        bool(later(str, size))
