"""Keys that order numbers of any type, and a stable sort of them whose time has no bad case."""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from calrt_async.kernels.native import emit
from calrt_async.kernels.native.emit import (
    I32,
    I64,
    LANES,
    Value,
    Variable,
    load,
    loop,
    select,
    store,
)

_INFINITIES = {
    "float16": 0x7C00, "bfloat16": 0x7F80, "float32": 0x7F800000, "float64": 0x7FF << 52,
}  # fmt: skip
_COMPARABLE = {"float32": ir.FloatType(), "float64": ir.DoubleType()}
_FEW = 16 * LANES  # up to here, comparing all pairs is quicker than a pass for each byte
_BUCKETS = 256
_AHEAD_BYTES = 4096


class Keys:
    """Reads numbers as signed integers, of which the best is the highest. Both zeros are equal.

    `flip` is -1 if the lowest number is the best, and otherwise 0.
    """

    def __init__(self, dtype: str, flip: Value, *, nan_wins: bool) -> None:
        self._dtype, self._nan_wins = dtype, nan_wins
        self.item = 2 if dtype == "bfloat16" else np.dtype(dtype).itemsize
        self.size = max(self.item, 4)
        self.scalar = ir.IntType(8 * self.size)
        self.vector = ir.VectorType(self.scalar, LANES)
        self.highest = (1 << 8 * self.size - 1) - 1
        self._bits, self._flip = ir.IntType(8 * self.item), flip.convert("trunc", self.scalar)

    def read(self, address: Value, mask: Value | None = None) -> Value:
        return self._keys(load(address, mask, ir.VectorType(self._bits, LANES)))

    def fetch_ahead(self, address: Value) -> Value:
        """For each vector of a pass along a row. Gives the address back."""
        for offset in range(0, self.item * LANES, 64):
            emit.prefetch(address + _AHEAD_BYTES + offset)
        return address

    def may_beat(self, address: Value, bar: Value) -> Value:
        """Like `read(address) > bar`, but quicker for floats, and perhaps true if either is NaN."""
        if self._dtype not in _COMPARABLE:
            return self.read(address) > bar
        flip, sign = emit.splat(self._flip), ~self.highest
        ordered, kind = bar ^ flip, ir.VectorType(_COMPARABLE[self._dtype], LANES)
        limit = select(bar.equals(sign), -1, select(ordered < 0, -ordered | sign, ordered))
        numbers = (load(address, kind=self.vector), limit)
        x, limit = ((bits ^ flip & sign).convert("bitcast", kind) for bits in numbers)
        return ~(x <= limit)

    def read_apart(self, address: Value, stride: Value, count: Value | None) -> Value:
        """Lanes past `count` repeat the last. A gather instruction would be slower on many CPUs."""
        bits = ir.VectorType(self._bits, LANES)(None)
        for lane in range(LANES):
            offset = stride * (lane if count is None else emit.at_most(count - 1, lane))
            element = load(address + offset, kind=self._bits)
            bits = emit.builder().insert_element(bits, element.ir, I32(lane))
        return self._keys(Value(bits))

    def read_one(self, address: Value) -> Value:
        return self._key(load(address, kind=self._bits), self.scalar, self._flip)

    def copy(self, to: Value, source: Value) -> None:
        """One number."""
        store(to, load(source, kind=self._bits))

    def _keys(self, bits: Value) -> Value:
        return self._key(bits, self.vector, emit.splat(self._flip))

    def _key(self, bits: Value, kind: Any, flip: Value) -> Value:
        if self._dtype.startswith("uint"):
            return bits.convert("zext", kind) ^ ~self.highest ^ flip
        x = bits.convert("sext", kind)
        if self._dtype not in _INFINITIES:
            return x ^ flip
        magnitude = x & (1 << 8 * self.item - 1) - 1
        nan = self.highest if self._nan_wins else ~self.highest
        ordered = select(x < 0, -magnitude, magnitude) ^ flip
        return select(magnitude > _INFINITIES[self._dtype], nan, ordered)


class Entries(NamedTuple):
    """The addresses of keys and of their int32 indices. Both have a vector to spare."""

    keys: Value
    indices: Value


class Sorter:
    """Holds up to `capacity` entries, in twice their room at `memory`."""

    def __init__(self, keys: Keys, memory: Value, capacity: Value) -> None:
        self._keys, self._indices_at = keys, keys.size * (capacity + LANES)
        self._front = Variable(memory)
        self._back = Variable(memory + (keys.size + 4) * (capacity + LANES))
        self._counts = emit.on_stack(4 * _BUCKETS)

    @property
    def entries(self) -> Entries:
        return self._at(self._front.value)

    def key(self, place: Value) -> Value:
        return load(self.entries.keys + self._keys.size * place, kind=self._keys.scalar)

    def index(self, place: Value) -> Value:
        return load(self.entries.indices + 4 * place, kind=I32)

    def put(self, place: Value, key: Value, index: Value, at: Entries | None = None) -> None:
        """One entry, or a vector of them."""
        at = at or self.entries
        store(at.keys + self._keys.size * place, key)
        store(at.indices + 4 * place, index)

    def sort(self, count: Value) -> None:
        """Highest first. Equal keys keep their order."""
        for are_few in emit.either(count <= _FEW):
            if are_few:
                self._by_rank(count)
            else:
                for shift in loop(8 * self._keys.size, step=8):
                    self._by_byte(count, shift.convert("trunc", self._keys.scalar))

    def _by_rank(self, count: Value) -> None:
        """Each entry moves to the number of those that beat it."""
        keys, ranks = self._keys, Variable(emit.constant(0, emit.INTS))
        for first in loop(count, step=LANES):
            own = load(self.entries.keys + keys.size * first, kind=keys.vector)
            end, ranks.value = emit.at_most(first + LANES, count), emit.constant(0, emit.INTS)
            for start, stop, where in (
                (0, first, "before"),
                (first, end, ""),
                (end, count, "after"),
            ):
                for place in loop(stop, start=start):
                    other = emit.splat(self.key(place))
                    beats = other >= own if where == "before" else other > own
                    if not where:
                        beats |= other.equals(own) & ~emit.first_lanes(place - first + 1)
                    ranks.value += beats.convert("zext", emit.INTS)
            store(self._counts, ranks.value)
            for place in loop(end, start=first):
                self._move(place, load(self._counts + 4 * (place - first), kind=I32))
        self._swap()

    def _by_byte(self, count: Value, shift: Value) -> None:
        def bucket(place: Value) -> Value:
            byte = (self.key(place) ^ self._keys.highest) >> shift & _BUCKETS - 1
            return self._counts + 4 * byte.convert("zext", I64)

        def advance(address: Value) -> Value:
            store(address, (before := load(address, kind=I32)) + 1)
            return before

        for offset in loop(4 * _BUCKETS, step=emit.VECTOR_BYTES):
            store(self._counts + offset, emit.constant(0, emit.INTS))
        for place in loop(count):
            advance(bucket(place))
        with emit.when(load(bucket(emit.constant(0)), kind=I32) < count.convert("trunc", I32)):
            total = Variable(emit.constant(0, I32))
            for address in loop(self._counts + 4 * _BUCKETS, start=self._counts, step=4):
                start = total.value
                total.value += load(address, kind=I32)
                store(address, start)
            for place in loop(count):
                self._move(place, advance(bucket(place)))
            self._swap()

    def _move(self, place: Value, to: Value) -> None:
        back = self._at(self._back.value)
        self.put(to.convert("zext", I64), self.key(place), self.index(place), back)

    def _swap(self) -> None:
        self._front.value, self._back.value = self._back.value, self._front.value

    def _at(self, memory: Value) -> Entries:
        return Entries(memory, memory + self._indices_at)
