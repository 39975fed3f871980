"""The products of many columns. Unlike `tile.py`, they read both operands where they lie."""

from typing import Any, NamedTuple

from calrt_async.kernels.native import emit
from calrt_async.kernels.native.emit import (
    VECTOR_BYTES,
    Value,
    Variable,
    at_most,
    load,
    loop,
    select,
)
from calrt_async.kernels.target import target

ROWS, VECTORS = target().tile_rows, target().tile_vectors
LINE = VECTORS * VECTOR_BYTES
_UNROLL = 2 if target().lanes == 16 else 4  # or tiles would wait for their loop to be decoded
_MOST_ROWS = 8  # of a slim tile; the addresses of more would not fit in registers
_LAST_ROWS = 4  # in each of the tiles that take what whole ones leave
_CACHE_LINE = 64


class Panels(NamedTuple):
    """A matrix in strips that are `LINE` bytes wide, so that a tile reads one in order."""

    address: Value
    stride: Any

    def strip(self, at: Value) -> Value:
        """The vector that is this many bytes into the first row. The others follow at `LINE`."""
        return self.address + at // LINE * self.stride + (at & LINE - 1)


class Product(NamedTuple):
    """`c = factors * (a @ b)`, or if it `accumulates`, `c = factors * c + a @ b`."""

    rows: Any
    steps: Any
    vectors: Any
    """In a row of `b`, of `c`, and in `factors`."""
    accumulates: Any
    a: Any
    a_row: Any
    a_step: Any
    b: Any
    b_panel: Any
    c: Any
    c_panel: Any
    """Both are `Panels`."""
    factors: Any
    ahead: Any
    ahead_row: Any
    ahead_rows: Any
    ahead_bytes: Any
    later: Any
    later_row: Any
    later_rows: Any
    later_bytes: Any
    """Both are an `Ahead`."""


read_product = emit.reader(Product)


class Ahead(NamedTuple):
    """Rows that are needed soon. A product prefetches them as it goes."""

    address: Value
    row_stride: Value
    rows: Value
    row_bytes: Value

    @property
    def is_dense(self) -> Value:
        return self.row_stride.equals(self.row_bytes)

    def as_fields(self, name: str = "ahead") -> dict[str, Value]:
        return dict(zip((name, f"{name}_row", f"{name}_rows", f"{name}_bytes"), self, strict=True))

    def only_if(self, condition: Value) -> "Ahead":
        return self._replace(row_bytes=select(condition, self.row_bytes, 0))


def quotient(count: Value, divisor: Value) -> Value:
    """Some CPUs divide short numbers several times faster."""
    result = Variable(count)
    for is_short in emit.either(((count | divisor) >> 31).equals(0)):
        x, y = (n.convert("trunc", emit.I32) if is_short else n for n in (count, divisor))
        result.value = (x // y).convert("sext", emit.I64)
    return result.value


def run(function: Value, spare: Value, record: tuple[Any, ...]) -> None:
    """Call a kernel on a record, which is put at `spare`."""
    for index, field in enumerate(record):
        emit.store(spare + 8 * index, emit.constant(field))
    emit.invoke(function, spare)


class _Prefetcher:
    """Goes down the rows a cache line at a time, and then down their next lines.

    No line is asked for twice: a core can wait for only a few at once.
    """

    def __init__(self, x: Ahead) -> None:
        lines = (x.rows * x.row_bytes + _CACHE_LINE - 1) // _CACHE_LINE
        self._rows = select(x.is_dense, lines, x.rows)
        self._stride = select(x.is_dense, _CACHE_LINE, x.row_stride)
        self._end = x.address + select(x.is_dense, at_most(x.row_bytes, 1), x.row_bytes)
        self._top, self._row = Variable(x.address), Variable(emit.constant(0))

    def take(self, count: Value) -> tuple[Variable, Value]:
        """The first of the next `count` lines, and their distance."""
        top, row = self._top.value, self._row.value
        goes_on, is_due = row + count < self._rows, top < self._end
        self._row.value = select(goes_on, row + count, 0)
        self._top.value = select(goes_on | ~is_due, top, top + _CACHE_LINE)
        stride = select(is_due, self._stride, 0)
        return Variable(top + row * stride), stride


def _tile(
    p: Product,
    top: Value,
    rows: list[Value],
    first: Value,
    vectors: int,
    prefetchers: list[_Prefetcher],
) -> None:
    """`rows` count from `top`."""
    sums = [[Variable(emit.floats(0)) for _ in range(vectors)] for _ in rows]
    # Left to itself, LLVM spends more instructions on addresses than on the numbers there.
    offsets = [emit.constant(0), *[emit.pinned(row * p.a_row) for row in rows[1:]]]
    position = Variable(p.a + top * p.a_row)
    upcoming = [each.take(p.steps // _UNROLL) for each in prefetchers]
    start = b = Panels(p.b, p.b_panel).strip(first * VECTOR_BYTES)
    for count in (_UNROLL, 1):
        stop = b + (p.steps & -count) * LINE
        for place in loop(stop, start=start, step=count * LINE):
            for step in range(count):
                for address, stride in upcoming[step : step + 1] if count > 1 else ():
                    emit.prefetch(address.value, level=2)
                    address.value = emit.pinned(address.value + stride)
                others = [load(place + step * LINE + j * VECTOR_BYTES) for j in range(vectors)]
                for offset, totals in zip(offsets, sums, strict=True):
                    x = emit.splat(load(position.value + offset, kind=emit.F32))
                    for total, other in zip(totals, others, strict=True):
                        total.value = emit.pinned(total.value + x * other)
                position.value = emit.pinned(position.value + p.a_step)
        start = stop

    factors = [load(p.factors + (first + j) * VECTOR_BYTES) for j in range(vectors)]
    c = Panels(p.c, p.c_panel).strip(first * VECTOR_BYTES) + top * LINE
    cells = [
        (c + row * LINE + j * VECTOR_BYTES, factor, total)
        for row, totals in zip(rows, sums, strict=True)
        for j, (factor, total) in enumerate(zip(factors, totals, strict=True))
    ]
    for accumulates in emit.either(p.accumulates > 0):
        for place, factor, total in cells:
            total.value = (
                factor * load(place) + total.value if accumulates else factor * total.value
            )
    for place, _, total in cells:  # only now, since a last tile may repeat a row
        emit.store(place, total.value)


def _in_whole_tiles(rows: Value, height: int) -> Value:
    """One tile fewer, if the last ones are then full."""
    whole = rows // height * height
    is_better = (whole > 0) & (rows - whole + height & _LAST_ROWS - 1).equals(0) & (whole < rows)
    return select(is_better, whole - height, whole) if height % _LAST_ROWS else whole


@emit.inner
def _tiles(p: Any) -> None:
    prefetchers = [
        _Prefetcher(Ahead(p.ahead, p.ahead_row, p.ahead_rows, p.ahead_bytes)),
        _Prefetcher(Ahead(p.later, p.later_row, p.later_rows, p.later_bytes)),
    ]
    for first in loop(p.vectors, step=VECTORS):
        for case in emit.switch(at_most(p.vectors - first, VECTORS) - 1, VECTORS):
            vectors = case + 1
            height = min(ROWS * VECTORS // vectors, _MOST_ROWS)
            whole = _in_whole_tiles(p.rows, height)
            for row in loop(whole, step=height):
                _tile(p, row, [*map(emit.constant, range(height))], first, vectors, prefetchers)
            for row in loop(p.rows, start=whole, step=_LAST_ROWS):
                rows = [at_most(p.rows - 1 - row, i) for i in range(_LAST_ROWS)]
                _tile(p, row, rows, first, vectors, prefetchers)


def product() -> Any:
    def kernel(record: int) -> int:
        return _tiles(read_product(record))

    return kernel
