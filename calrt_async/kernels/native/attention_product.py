"""The products of many columns. Unlike `tile.py`, they read both operands where they lie."""

from typing import Any, NamedTuple

from calrt_async.kernels.native import emit
from calrt_async.kernels.native.emit import VECTOR_BYTES, Value, Variable, at_most, load, loop
from calrt_async.kernels.target import target

ROWS, VECTORS = target().tile_rows, target().tile_vectors
LINE = VECTORS * VECTOR_BYTES
_UNROLL = 1 if target().lanes == 16 else 4  # narrower tiles would wait for their loop to be decoded
_LAST_ROWS = 2  # in each of the tiles that take what whole ones leave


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


read_product = emit.reader(Product)


class Ahead(NamedTuple):
    """The keys or values that are needed next. A product prefetches them as it goes."""

    address: Value
    row_stride: Value
    rows: Value
    row_bytes: Value

    @property
    def is_dense(self) -> Value:
        return self.row_stride.equals(self.row_bytes)

    def as_fields(self) -> dict[str, Value]:
        return dict(zip(("ahead", "ahead_row", "ahead_rows", "ahead_bytes"), self, strict=True))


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


def _tile(
    p: Product, rows: list[Value], first: Value, vectors: int, ahead: Value, ahead_step: Value
) -> None:
    sums = [[Variable(emit.floats(0)) for _ in range(vectors)] for _ in rows]
    lines = [p.a + row * p.a_row for row in rows]
    position, upcoming = Variable(emit.constant(0)), Variable(ahead)
    start = b = Panels(p.b, p.b_panel).strip(first * VECTOR_BYTES)
    for count in dict.fromkeys((_UNROLL if len(rows) == ROWS else 1, 1)):
        stop = b + (p.steps & -count) * LINE
        for place in loop(stop, start=start, step=count * LINE):
            emit.prefetch(upcoming.value, level=2)
            upcoming.value += ahead_step
            for step in range(count):
                others = [load(place + step * LINE + j * VECTOR_BYTES) for j in range(vectors)]
                for line, totals in zip(lines, sums, strict=True):
                    x = emit.splat(load(line + position.value, kind=emit.F32))
                    for total, other in zip(totals, others, strict=True):
                        total.value += x * other
                position.value += p.a_step
        start = stop

    factors = [load(p.factors + (first + j) * VECTOR_BYTES) for j in range(vectors)]
    c = Panels(p.c, p.c_panel).strip(first * VECTOR_BYTES)
    outs = [c + row * LINE for row in rows]
    for accumulates in emit.either(p.accumulates > 0):
        for i in range(0, len(rows), _LAST_ROWS):  # both before either is stored: they may be one
            results = []
            for out, totals in list(zip(outs, sums, strict=True))[i : i + _LAST_ROWS]:
                for j, (factor, total) in enumerate(zip(factors, totals, strict=True)):
                    place = out + j * VECTOR_BYTES
                    y = factor * load(place) + total.value if accumulates else factor * total.value
                    results.append((place, y))
            for place, y in results:
                emit.store(place, y)


@emit.inner
def _tiles(p: Any) -> None:
    whole, ahead = p.rows // ROWS * ROWS, Ahead(p.ahead, p.ahead_row, p.ahead_rows, p.ahead_bytes)
    tiles = (p.rows + ROWS - 1) // ROWS * ((p.vectors + VECTORS - 1) // VECTORS)
    turns = (p.steps + _UNROLL - 1) // _UNROLL
    # Tiles follow one another through a dense block. Otherwise each goes down some of its rows.
    step = at_most(quotient(ahead.rows * ahead.row_bytes, tiles * turns) + 1, 64)
    across = at_most(quotient(ahead.row_bytes * _UNROLL, tiles), 64)
    down = emit.select(ahead.is_dense, step * turns, ahead.row_stride)
    across = emit.select(ahead.is_dense, down * _UNROLL, across)
    step, tile = emit.select(ahead.is_dense, step, down * _UNROLL), Variable(emit.constant(0))
    for first in loop(p.vectors, step=VECTORS):
        for case in emit.switch(at_most(p.vectors - first, VECTORS) - 1, VECTORS):
            for start, stop, height in ((0, whole, ROWS), (whole, p.rows, _LAST_ROWS)):
                for row in loop(stop, start=start, step=height):
                    rows = [row + i for i in range(height)]
                    rows = rows if height == ROWS else [at_most(i, p.rows - 1) for i in rows]
                    offset = tile.value // _UNROLL * across + (tile.value & _UNROLL - 1) * down
                    _tile(p, rows, first, case + 1, ahead.address + offset, step)
                    tile.value += 1


def product() -> Any:
    def kernel(record: int) -> int:
        return _tiles(read_product(record))

    return kernel
