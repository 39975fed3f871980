"""Integers that record what is done with them, so that one plan can serve many shapes.

An `OpenSize` takes the place of an `int` in shapes, strides and addresses. Arithmetic on it goes
on its tape, and comparing it leaves a condition there. Conditions that do not matter make a tape
serve fewer shapes, so planning code asks `same` where a missed equality only costs speed, and
marks the functions that only tune a step as `@deferred`.
"""

import math
import operator
from collections.abc import Callable, Hashable, Sequence
from functools import wraps
from typing import Any, TypeVar

from calrt_async.core.tape import Later, Open, Tape, Term, slot_of

Function = TypeVar("Function", bound=Callable[..., Any])

_NOMINAL = 64


class OpenSize(Open):
    """`term * scale + offset`. Sums and products are kept in a normal form, in which the sizes that
    a network's layers derive in different ways come out the same, and can share their work.
    """

    __slots__ = ("offset", "scale", "term")

    def __init__(self, term: Term, scale: int = 1, offset: int = 0) -> None:
        self.term, self.scale, self.offset = term, scale, offset

    @property
    def tape(self) -> Tape:  # type: ignore[override]
        return self.term.tape

    @property
    def slot(self) -> int:  # type: ignore[override]
        term, tape = self.term, self.term.tape
        if self.scale == 1 and not self.offset:
            return term.slot
        return tape.apply(_affine, term.slot, tape.constant(self.scale), tape.constant(self.offset))

    @property
    def now(self) -> int:
        return self.term.now * self.scale + self.offset

    def __repr__(self) -> str:
        return repr(self.now)

    def __add__(self, other: Any) -> Any:
        if type(other) is not OpenSize:
            return OpenSize(self.term, self.scale, self.offset + operator.index(other))
        scales: dict[Term, int] = {}
        for x in (self, other):
            for term, scale in x.term.parts:
                scales[term] = scales.get(term, 0) + scale * x.scale
        return _sum([part for part in scales.items() if part[1]], self.offset + other.offset)

    def __mul__(self, other: Any) -> Any:
        if type(other) is not OpenSize:
            n = operator.index(other)
            return self if n == 1 else n and OpenSize(self.term, self.scale * n, self.offset * n)
        (scale, factors), (other_scale, other_factors) = self._factored(), other._factored()
        return _product(scale * other_scale, factors + other_factors)

    def __floordiv__(self, other: Any) -> Any:
        if (quotient := self._divided_exactly(other)) is not None:
            return quotient
        if type(other) is OpenSize:
            is_equal = self.now == other.now != 0 and self == other
            return 1 if is_equal else _unknown(operator.floordiv, self, other)
        divisor = operator.index(other)
        if self.scale % divisor == 0:
            return OpenSize(self.term, self.scale // divisor, self.offset // divisor)
        common = math.gcd(self.scale, divisor)
        x = OpenSize(self.term, self.scale // common, self.offset // common)
        low = x._low() // (divisor // common) if divisor > 0 and x._low() > -math.inf else -math.inf
        return _unknown(operator.floordiv, x, divisor // common, low)

    def __mod__(self, other: Any) -> Any:
        if self._divided_exactly(other) is not None:
            return 0
        if type(other) is not OpenSize and self.scale % operator.index(other) == 0:
            return self.offset % other
        return _unknown(operator.mod, self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Any:
        return OpenSize(self.term, -self.scale, -self.offset)

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __rfloordiv__(self, other: Any) -> Any:
        return _unknown(operator.floordiv, operator.index(other), self)

    def __rmod__(self, other: Any) -> Any:
        return _unknown(operator.mod, operator.index(other), self)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __lt__(self, other: Any) -> bool:
        return _is_negative(self - other)

    def __le__(self, other: Any) -> bool:
        return _is_negative(self - other - 1)

    def __gt__(self, other: Any) -> bool:
        return not self <= other

    def __ge__(self, other: Any) -> bool:
        return not self < other

    def __eq__(self, other: Any) -> bool:
        return other is self or (other is not None and not self - other)

    def __bool__(self) -> bool:
        point, rest = divmod(-self.offset, self.scale)
        return bool(rest) or not self.term.equals(point)

    def _low(self) -> float:
        return self.term.low * self.scale + self.offset if self.scale > 0 else -math.inf

    def _factored(self) -> tuple[int, tuple[Term, ...]]:
        if not self.offset:
            return self.scale, self.term.factors
        common = math.gcd(self.scale, self.offset) * (1 if self.scale > 0 else -1)
        x = OpenSize(self.term, self.scale // common, self.offset // common)
        term = _term(self.tape, x.slot, x._low())
        term.shifted = x.term, x.scale, x.offset
        return common, (term,)

    def _divided_exactly(self, other: Any) -> Any:
        """The quotient, if `other` is open and a factor of this in every replay."""
        if type(other) is not OpenSize or not other:
            return None
        (scale, factors), (divisor, divisors) = self._factored(), other._factored()
        left = list(factors)
        for term in divisors:
            if term not in left:
                return None
            left.remove(term)
        return None if scale % divisor else _product(scale // divisor, left)


def open_size(x: Any, least: float = -math.inf) -> Any:
    """What `later` gave, as a size. The caller vouches for `least`."""
    return OpenSize(_term(x.tape, x.slot, least)) if isinstance(x, Later) else x


def deferred(function: Function) -> Function:
    """For a pure function from integers to one or a named tuple of them: like `later`."""

    @wraps(function)
    def call(*arguments: Any) -> Any:
        for x in arguments:
            if type(x) is OpenSize:
                break
        else:
            return function(*arguments)
        tape = x.tape
        slot = tape.apply(function, *[slot_of(tape, x) for x in arguments])
        if not hasattr(result := tape.values[slot], "_make"):
            return OpenSize(_term(tape, slot))
        slots = [tape.apply(operator.getitem, slot, tape.constant(i)) for i in range(len(result))]
        return type(result)._make([OpenSize(_term(tape, slot)) for slot in slots])

    return call  # type: ignore[return-value]


def same(a: Any, b: Any) -> bool:
    """Whether two sizes are equal in every replay. It leaves no condition."""
    if type(a) is OpenSize:
        return type(b) is OpenSize and (a.term, a.scale, a.offset) == (b.term, b.scale, b.offset)
    return type(b) is not OpenSize and a == b


def form(sizes: Sequence[Any]) -> Hashable:
    """Equal for sequences whose sizes are the `same`."""
    return tuple([(n.term, n.scale, n.offset) if type(n) is OpenSize else n for n in sizes])


def now(n: Any) -> int:
    """`recorded`, for a size."""
    return n.now if type(n) is OpenSize else n


def settled(n: Any) -> Any:
    """The plain integer, if the conditions so far leave it no other value."""
    return n.now if type(n) is OpenSize and n.term.is_settled else n


def nominal(n: Any) -> int:
    """A magnitude to rank sizes by, which is alike in every replay."""
    return n.scale * _NOMINAL ** len(n.term.factors) + n.offset if type(n) is OpenSize else n


def _is_negative(x: Any) -> bool:
    if type(x) is not OpenSize:
        return x < 0
    if x.scale > 0:
        return x.term.is_at_most(-(x.offset // x.scale) - 1)
    return not x.term.is_at_most(x.offset // -x.scale)


def _term(tape: Tape, slot: int, low: float = -math.inf) -> Term:
    if (term := tape.terms.get(slot)) is None:
        term = tape.terms[slot] = Term(tape, slot, low)
    return term


def _unknown(function: Callable[..., int], a: Any, b: Any, low: float = -math.inf) -> OpenSize:
    tape = (a if type(a) is OpenSize else b).tape
    return OpenSize(_term(tape, tape.apply(function, slot_of(tape, a), slot_of(tape, b)), low))


def _sum(parts: list[tuple[Term, int]], offset: int) -> Any:
    if len(parts) < 2:
        return OpenSize(*parts[0], offset) if parts else offset
    parts.sort(key=lambda part: part[0].slot)
    common = math.gcd(*[scale for _, scale in parts]) * (1 if parts[0][1] > 0 else -1)
    parts, tape = [(term, scale // common) for term, scale in parts], parts[0][0].tape
    low = sum([term.low * scale if scale > 0 else -math.inf for term, scale in parts])
    slots = [slot for term, scale in parts for slot in (term.slot, tape.constant(scale))]
    total = _term(tape, tape.apply(_weighted_sum, *slots), low)
    total.parts = tuple(parts)
    return OpenSize(total, common, offset)


def _product(scale: int, factors: Sequence[Term]) -> Any:
    if not factors:
        return scale
    if len(factors) == 1:
        return OpenSize(*factors[0].shifted or (factors[0],)) * scale
    factors, tape = sorted(factors, key=operator.attrgetter("slot")), factors[0].tape
    lows = [term.low for term in factors]
    slot = tape.apply(_multiply, *[term.slot for term in factors])
    product = _term(tape, slot, math.prod(lows) if min(lows) >= 0 else -math.inf)
    product.factors = tuple(factors)
    return OpenSize(product, scale)


def _affine(x: int, scale: int, offset: int) -> int:
    return x * scale + offset


def _weighted_sum(*pairs: int) -> int:
    return sum(map(operator.mul, pairs[::2], pairs[1::2]))


def _multiply(*factors: int) -> int:
    return math.prod(factors)
