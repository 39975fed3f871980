"""The products of a few columns, whose time goes into reading keys and values from memory.

Each line is read once for several columns, in its own dtype, while the next block is prefetched.
"""

from typing import Any, NamedTuple

from llvmlite import ir

from calrt_async.kernels.native import emit
from calrt_async.kernels.native.attention_product import Ahead, quotient
from calrt_async.kernels.native.emit import (
    FLOATS,
    INTS,
    LANES,
    VECTOR_BYTES,
    Value,
    Variable,
    at_most,
    load,
    loop,
    select,
    store,
)
from calrt_async.kernels.target import target

KEYS = 4
"""Keys that are multiplied at once. One vector then holds parts of all their scores."""

_VECTORS = target().tile_vectors
_COLUMNS = 4 if _VECTORS == 4 else 3  # at once, as far as the registers go
_STREAMS = 4  # a core reads memory fastest in several places at once
SHORTS = ir.VectorType(emit.I16, LANES)


class Stream(NamedTuple):
    """With `scores`, `c = a @ x.T` for `finish_scores`. Otherwise `c = factors * c + a @ x`."""

    scores: Any
    columns: Any
    """Rows of `a`, `c` and `factors`."""
    a: Any
    a_row: Any
    c: Any
    c_row: Any
    factors: Any
    """A vector for each row, as far apart as the rows of `c`."""
    x: Any
    x_row: Any
    keys: Any
    vectors: Any
    halves: Any
    ahead: Any
    ahead_row: Any
    ahead_rows: Any
    ahead_bytes: Any


read_stream = emit.reader(Stream)


def widened(bits: Value) -> Value:
    """The floats that these float16 bits stand for."""
    if target().converts_halves:
        return bits.convert("bitcast", ir.VectorType(emit.F16, LANES)).convert("fpext", FLOATS)
    wide = bits.convert("sext", INTS)
    shifted = (wide & 0x7FFF) << 13
    finite = (shifted.convert("bitcast", FLOATS) * 2.0**112).convert("bitcast", INTS)
    magnitude = select(shifted < 0x7C00 << 13, finite, shifted | 0x7F800000)
    return (magnitude | wide & -(2**31)).convert("bitcast", FLOATS)


def finish_scores(address: Value) -> Value:
    """The scores of a vector's worth of keys, from the parts that a stream left here."""
    parts = [load(address + i * VECTOR_BYTES) for i in range(LANES // KEYS)]
    return _add_neighbours(parts, KEYS, LANES)


def _add_neighbours(vectors: list[Value], unit: int, group: int) -> Value:
    """Halve the vectors until one is left, by adding neighbouring units within each group of lanes.

    What two vectors give then lies side by side in each group.
    """
    firsts = [lane for lane in range(group) if lane // unit % 2 == 0]
    lower = [start + x + i for start in range(0, LANES, group) for x in (0, LANES) for i in firsts]
    upper = [lane + unit for lane in lower]
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [emit.shuffle(x, y, lower) + emit.shuffle(x, y, upper) for x, y in pairs]
    return vectors[0]


class _Prefetcher:
    """Covers the next block in about `turns` calls."""

    def __init__(self, s: Stream, turns: Value) -> None:
        ahead = Ahead(s.ahead, s.ahead_row, s.ahead_rows, s.ahead_bytes)
        self._gap = select(ahead.is_dense, ahead.rows, 1) * ahead.row_bytes // _STREAMS
        step = at_most(quotient(self._gap + turns - 1, turns), 64)
        self._step, self._next = select(ahead.is_dense, step, ahead.row_stride), Variable(s.ahead)

    def __call__(self) -> None:
        for stream in range(_STREAMS):
            emit.prefetch(self._next.value + stream * self._gap)
        self._next.value += self._step


def _element(line: Value, at: Value, halves: bool) -> Value:
    return widened(load(line + at, kind=SHORTS)) if halves else load(line + at)


def _scores(s: Stream, columns: list[Value], halves: bool, prefetch: _Prefetcher) -> None:
    width = VECTOR_BYTES // (1 + halves)
    for key in loop(s.keys, step=KEYS):
        lines = [s.x + at_most(key + i, s.keys - 1) * s.x_row for i in range(KEYS)]
        queries = [s.a + column * s.a_row for column in columns]
        sums = [[Variable(emit.floats(0)) for _ in lines] for _ in columns]
        for at in loop(s.vectors * width, step=width):
            prefetch()
            factors = [load(q + at * (1 + halves)) for q in queries]
            for i, line in enumerate(lines):
                k = _element(line, at, halves)
                for q, totals in zip(factors, sums, strict=True):
                    totals[i].value += q * k
        for column, totals in zip(columns, sums, strict=True):
            parts = _add_neighbours([total.value for total in totals], 1, KEYS)
            store(s.c + column * s.c_row + key * (VECTOR_BYTES // KEYS), parts)


def _sums(s: Stream, columns: list[Value], halves: bool, prefetch: _Prefetcher) -> None:
    width, whole = VECTOR_BYTES // (1 + halves), s.vectors & -_VECTORS
    weights = [s.a + column * s.a_row for column in columns]
    for start, stop, count in ((0, whole, _VECTORS), (whole, s.vectors, 1)):
        for first in loop(stop, start=start, step=count):
            sums = [[Variable(emit.floats(0)) for _ in range(count)] for _ in columns]
            line = Variable(s.x + first * width)
            for at in loop(4 * s.keys, step=4):
                prefetch()
                factors = [emit.splat(load(row + at, kind=emit.F32)) for row in weights]
                for j in range(count):
                    v = _element(line.value, emit.constant(j * width), halves)
                    for weight, totals in zip(factors, sums, strict=True):
                        totals[j].value += weight * v
                line.value += s.x_row
            for column, totals in zip(columns, sums, strict=True):
                factor, out = load(s.factors + column * s.c_row), s.c + column * s.c_row
                for j, total in enumerate(totals):
                    place = out + (first + j) * VECTOR_BYTES
                    store(place, factor * load(place) + total.value)


@emit.inner
def _multiply(s: Any) -> None:
    passes = (s.columns + _COLUMNS - 1) // _COLUMNS
    per_key = s.vectors // _VECTORS + (s.vectors & _VECTORS - 1)
    turns = select(s.scores > 0, (s.keys + KEYS - 1) // KEYS * s.vectors, s.keys * per_key)
    prefetch = _Prefetcher(s, passes * turns)
    for first in loop(s.columns, step=_COLUMNS):
        for case in emit.switch(at_most(s.columns - first, _COLUMNS) - 1, _COLUMNS):
            columns = [first + i for i in range(case + 1)]
            for halves in emit.either(s.halves > 0):
                for scores in emit.either(s.scores > 0):
                    (_scores if scores else _sums)(s, columns, halves, prefetch)


def stream() -> Any:
    def kernel(record: int) -> int:
        return _multiply(read_stream(record))

    return kernel
