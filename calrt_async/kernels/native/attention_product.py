"""The products of attention. Unlike `tile.py`, they read both operands where they lie."""

from typing import Any, NamedTuple

from calrt_async.kernels.native import emit
from calrt_async.kernels.native.emit import VECTOR_BYTES, Value, Variable, at_most, load, loop
from calrt_async.kernels.native.sweep import Operand
from calrt_async.kernels.target import target

ROWS, VECTORS = target().tile_rows, target().tile_vectors
_LAST_ROWS = 2  # in each of the tiles that take what whole ones leave


class Product(NamedTuple):
    """`c = factors * (a @ b)`, or if it `accumulates`, `c = factors * c + a @ b`."""

    rows: Any
    steps: Any
    vectors: Any
    """In a row of `b` and of `c`."""
    accumulates: Any
    a: Any
    a_row: Any
    a_step: Any
    b: Any
    b_step: Any
    c: Any
    c_row: Any
    factors: Any
    factor_row: Any
    factor_vector: Any
    ahead: Any
    """What to prefetch meanwhile: a line at each step of each tile."""
    ahead_step: Any
    ahead_tile: Any


read_product = emit.reader(Product)


class Ahead(NamedTuple):
    """The keys or values that are needed next."""

    matrix: Operand
    rows: Value
    row_bytes: Value

    def spread(self, rows: Value, steps: Value, vectors: Value) -> tuple[Value, Value]:
        """The strides of steps and of tiles at which a product of this size covers them."""
        tiles = (rows + ROWS - 1) // ROWS * ((vectors + VECTORS - 1) // VECTORS)
        step = at_most(quotient(self.rows * self.row_bytes, tiles * steps) + 1, 64)
        is_dense = self.matrix.row_stride.equals(self.row_bytes)
        return (
            emit.select(is_dense, step, self.matrix.row_stride),
            emit.select(is_dense, step * steps, at_most(quotient(self.row_bytes, tiles), 64)),
        )


def quotient(count: Value, divisor: Value) -> Value:
    """Of numbers below 2**31, which some CPUs divide several times faster than words."""
    short = count.convert("trunc", emit.I32) // divisor.convert("trunc", emit.I32)
    return short.convert("sext", emit.I64)


def multiply(function: Value, spare: Value, product: Product) -> None:
    for index, field in enumerate(product):
        emit.store(spare + 8 * index, emit.constant(field))
    emit.invoke(function, spare)


def _tile(p: Product, rows: list[Value], first: Value, vectors: int, ahead: Variable) -> None:
    sums = [[Variable(emit.floats(0)) for _ in range(vectors)] for _ in rows]
    lines = [p.a + row * p.a_row for row in rows]
    position, upcoming = Variable(emit.constant(0)), Variable(ahead.value)
    panel = Variable(p.b + first * VECTOR_BYTES)
    for _ in loop(p.steps):
        emit.prefetch(upcoming.value, level=2)
        others = [load(panel.value + j * VECTOR_BYTES) for j in range(vectors)]
        for line, totals in zip(lines, sums, strict=True):
            x = emit.splat(load(line + position.value, kind=emit.F32))
            for total, other in zip(totals, others, strict=True):
                total.value += x * other
        position.value += p.a_step
        panel.value += p.b_step
        upcoming.value += p.ahead_step
    ahead.value += p.ahead_tile

    for accumulates in emit.either(p.accumulates > 0):
        for i in range(0, len(rows), _LAST_ROWS):  # both before either is stored: they may be one
            results = []
            for row, totals in list(zip(rows, sums, strict=True))[i : i + _LAST_ROWS]:
                out = p.c + row * p.c_row + first * VECTOR_BYTES
                factors = p.factors + row * p.factor_row + first * p.factor_vector
                for j, total in enumerate(totals):
                    factor, place = load(factors + j * p.factor_vector), out + j * VECTOR_BYTES
                    y = factor * load(place) + total.value if accumulates else factor * total.value
                    results.append((place, y))
            for place, y in results:
                emit.store(place, y)


@emit.inner
def _tiles(p: Any) -> None:
    whole, ahead = p.rows // ROWS * ROWS, Variable(p.ahead)
    for first in loop(p.vectors, step=VECTORS):
        for case in emit.switch(at_most(p.vectors - first, VECTORS) - 1, VECTORS):
            for row in loop(whole, step=ROWS):
                _tile(p, [row + i for i in range(ROWS)], first, case + 1, ahead)
            for row in loop(p.rows, start=whole, step=_LAST_ROWS):
                rows = [at_most(row + i, p.rows - 1) for i in range(_LAST_ROWS)]
                _tile(p, rows, first, case + 1, ahead)


def product() -> Any:
    def kernel(record: int) -> int:
        return _tiles(read_product(record))

    return kernel
