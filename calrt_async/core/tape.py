"""Records a computation once, so that it can be repeated on other numbers without its decisions.

A tape is a straight list of function calls. Each decision that was taken while recording stays on
it as a *condition*, and a replay gives up as soon as one does not hold.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import reduce
from operator import itemgetter, or_
from typing import Any, NamedTuple

from calrt_async.core.tensors import TensorType


class Tape:
    """Values lie in numbered slots, the first of which hold the variables."""

    def __init__(self, variables: Sequence[Any]) -> None:
        self.values = list(variables)
        """As they are while recording."""
        self.terms: dict[int, Term] = {}
        self._variables = len(variables)
        self._calls: dict[int, tuple[Callable[..., Any], tuple[int, ...]]] = {}
        self._slots: dict[Hashable, int] = {}
        self._expected: set[int] = set()

    def constant(self, value: Any) -> int:
        key = (value,) if type(value) is int else id(value)
        if (slot := self._slots.get(key)) is None:
            slot = self._slots[key] = len(self.values)
            self.values.append(value)
        return slot

    def apply(self, function: Callable[..., Any], *slots: int) -> int:
        """The slot of a pure function's result. Equal calls share one.

        If it raises, that becomes a condition, since a caller may carry on in another way.
        """
        call = function, slots
        if (slot := self._slots.get(call)) is None:
            try:
                value = function(*[self.values[slot] for slot in slots])
            except Exception:
                self.expect(self.apply(_raises, self.constant(function), *slots))
                raise
            slot = self._slots[call] = len(self.values)
            self.values.append(value)
            self._calls[slot] = call
        return slot

    def expect(self, slot: int) -> None:
        """Make it a condition that this slot's value stays equal to what it is now."""
        self._expected.add(slot)

    def finish(self, result: Any) -> "Replay":
        """Keeps only the calls that `result` or a condition depends on."""
        result = slot_of(self, result)
        checks: dict[int, Callable[[Any], None]] = {
            slot: term.check() for slot, term in self.terms.items() if term.is_narrowed
        }
        checks |= {slot: _equal_to(self.values[slot]) for slot in self._expected}
        needed = {result, *checks}
        for slot, (_, arguments) in reversed(self._calls.items()):
            if slot in needed:
                needed.update(arguments)
        constants: list[Any] = [None] * (len(self.values) + 1)  # the last takes what checks give
        follows = {slot: 1 << slot for slot in range(self._variables)}
        steps = []
        for slot in sorted(needed):
            if slot in self._calls:
                function, arguments = self._calls[slot]
                follows[slot] = reduce(or_, [follows.get(argument, 0) for argument in arguments])
                steps.append(_Step(follows[slot], slot, function, _picker(arguments)))
            elif slot >= self._variables:
                constants[slot] = self.values[slot]
            if slot in checks:
                steps.append(_Step(follows[slot], -1, checks[slot], _picker((slot,))))
        return Replay(constants, steps, result)


def _raises(function: Callable[..., Any], *arguments: Any) -> bool:
    try:
        function(*arguments)
    except Exception:
        return True
    return False


class _Step(NamedTuple):
    follows: int
    """A bit for each variable that it depends on."""
    slot: int
    function: Callable[..., Any]
    pick: Callable[[list[Any]], Sequence[Any]]


class Replay:
    """A finished tape. Any thread may run it."""

    def __init__(self, constants: list[Any], steps: Sequence[_Step], result: int) -> None:
        self._steps, self._result = steps, result
        self._last = constants
        """The values of the last run that succeeded. Only those that can differ are made again."""

    def run(self, variables: Sequence[Any]) -> Any:
        """None if a condition fails or a function raises: recording anew will tell which."""
        values, changed = self._last.copy(), 0
        for slot, value in enumerate(variables):
            if type(value) is not int or value != values[slot]:
                values[slot], changed = value, changed | 1 << slot
        try:
            for follows, slot, function, pick in self._steps:
                if follows & changed:
                    values[slot] = function(*pick(values))
        except Exception:
            return None
        self._last = values
        return values[self._result]


class Term:
    """An integer on a tape, with the range that the decisions so far have confined it to."""

    __slots__ = (
        "_excluded", "_high", "_surely", "factors", "low", "now", "parts", "shifted", "slot",
        "tape",
    )  # fmt: skip

    def __init__(self, tape: Tape, slot: int, low: float) -> None:
        """`low` is a bound that holds in every replay, and so needs no check."""
        self.tape, self.slot, self.now = tape, slot, tape.values[slot]
        self.low = self._surely = low
        self._high: float = math.inf
        self._excluded: tuple[int, ...] = ()
        self.factors: tuple[Term, ...] = (self,)
        self.parts: tuple[tuple[Term, int], ...] = ((self, 1),)
        """It is the product of `factors`, and the sum of `parts`, each of which has a scale."""
        self.shifted: tuple[Term, int, int] | None = None
        """Or it is another term, times a scale, plus an offset."""

    def is_at_most(self, bound: int) -> bool:
        if self.now <= bound:
            self._high = min(self._high, bound)
            return True
        self.low = max(self.low, bound + 1)
        return False

    def equals(self, point: int) -> bool:
        if self.now == point:
            self.low = self._high = point
            return True
        if self.low <= point <= self._high and point not in self._excluded:
            self._excluded += (point,)
        return False

    @property
    def is_settled(self) -> bool:
        return self.low == self._high

    @property
    def is_narrowed(self) -> bool:
        return self.low > self._surely or self._high < math.inf or bool(self._excluded)

    def check(self) -> Callable[[int], None]:
        low, high, excluded = self.low, self._high, self._excluded

        def check(value: int) -> None:
            if not low <= value <= high or value in excluded:
                raise _Unmet

        return check


class Open:
    """Stands for a value that differs from replay to replay.

    Nothing reads that value without leaving a condition, so code that was written for plain
    values is either recorded rightly or raises.
    """

    __slots__ = ()
    tape: Tape
    slot: int

    __array_ufunc__ = None
    __hash__ = None  # type: ignore[assignment]

    def _refuse(self, *_arguments: Any, **_keywords: Any) -> Any:
        raise TypeError("this value is open; use `later` or `pinned`")

    __bool__ = __eq__ = _refuse


class Later(Open):
    """The result of `later`, which may only be passed on."""

    __slots__ = ("slot", "tape")

    def __init__(self, tape: Tape, slot: int) -> None:
        self.tape, self.slot = tape, slot


def later(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a pure function. If something in the arguments is open, each replay calls it again.

    It always gets plain values, and its own decisions are no conditions.
    """
    if (tape := tape_of(arguments)) is None:
        return function(*arguments)
    return Later(tape, tape.apply(function, *[slot_of(tape, x) for x in arguments]))


def pinned(x: Any) -> Any:
    """The plain value, on the condition that it stays so."""
    if not isinstance(x, Open):
        return x
    x.tape.expect(x.slot)
    return x.tape.values[x.slot]


def recorded(x: Any) -> Any:
    """The plain value while recording. It leaves no condition, so it must decide nothing."""
    return x.tape.values[x.slot] if isinstance(x, Open) else x


def tape_of(x: Any) -> Tape | None:
    """Of whatever is open in `x`, however deep in tuples, lists and tensor types."""
    if isinstance(x, tuple | list):
        for item in x:
            if type(item) is not int and (tape := tape_of(item)):
                return tape
        return None
    if isinstance(x, TensorType):
        return tape_of(x.shape) or tape_of(x.value)
    return x.tape if isinstance(x, Open) else None


def slot_of(tape: Tape, x: Any) -> int:
    if isinstance(x, Open):
        return x.slot
    if type(x) is int or tape_of(x) is None:
        return tape.constant(x)
    if isinstance(x, TensorType):
        return tape.apply(TensorType, *[slot_of(tape, f) for f in (x.dtype, x.shape, x.value)])
    maker = _tuple if type(x) in (tuple, list) else type(x)
    return tape.apply(maker, *[slot_of(tape, item) for item in x])


class _Unmet(Exception):
    pass


def _equal_to(expected: Any) -> Callable[[Any], None]:
    def check(value: Any) -> None:
        if value != expected:
            raise _Unmet

    return check


def _tuple(*items: Any) -> tuple[Any, ...]:
    return items


def _picker(slots: tuple[int, ...]) -> Callable[[list[Any]], Sequence[Any]]:
    """`itemgetter` is quickest, but makes a sequence only of several items, or of a slice."""
    return itemgetter(*slots) if len(slots) > 1 else itemgetter(slice(slots[0], slots[0] + 1))
