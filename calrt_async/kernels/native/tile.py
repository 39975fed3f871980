"""The register tile: the innermost loop of every matrix product and convolution.

One step of it takes 4 bytes from each row of `a` (a float32, two bfloat16 or four uint8)
and one row of a packed panel, so they all share the code around it.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir

from calrt_async.kernels.native import emit
from calrt_async.kernels.native.calls import outer
from calrt_async.kernels.native.emit import (
    FLOATS,
    INTS,
    LANES,
    VECTOR_BYTES,
    Value,
    Variable,
    call,
    greater,
    inner,
    lesser,
    llvm,
    load,
    load_word,
    loop,
    set_word,
)
from calrt_async.kernels.target import target

ROWS, VECTORS, PANEL = target().tile_rows, target().tile_vectors, target().panel
UNROLL = 1 if LANES == 16 else 4
BUSY_ROWS = ROWS - 2  # a tile with fewer waits on its loads, and leaves the next panel to others
_PREFETCHES = 2  # in each unrolled iteration

_BYTES, SHORTS = ir.VectorType(emit.I8, 4 * LANES), ir.VectorType(emit.I16, 2 * LANES)
_X86_PAIRS = {16: "x86.avx512.pmaddw.d.512", 8: "x86.avx2.pmadd.wd"}
_X86_BYTE_PAIRS = {16: "x86.avx512.pmaddubs.w.512", 8: "x86.avx2.pmadd.ub.sw"}


def sum_pairs(a: Value, b: Value) -> Value:
    """Multiply signed 16-bit values, and add neighbours in 32 bits."""
    if LANES in _X86_PAIRS:
        return llvm(_X86_PAIRS[LANES], INTS, a, b)
    wide = ir.VectorType(emit.I32, 2 * LANES)
    products = a.convert("sext", wide) * b.convert("sext", wide)
    even, odd = (emit.shuffle(products, products, range(i, 2 * LANES, 2)) for i in (0, 1))
    return even + odd


def add_bytes(total: Value, a: Value, b: Value) -> Value:
    """Multiply unsigned bytes, less `Target.byte_bias`, by signed ones, and add them in fours."""
    if target().byte_bias:
        operands = (x.convert("bitcast", _BYTES) for x in (a ^ -0x7F7F7F80, b))
        return llvm("aarch64.neon.sdot.v4i32.v16i8", INTS, total, *operands)
    if target().has_byte_dot and LANES >= 8:
        # LLVM 22 takes the bytes as such, or as the words that older releases insist on.
        return llvm(f"x86.avx512.vpdpbusd.{32 * LANES}", INTS, total, a, b)
    a, b = a.convert("bitcast", SHORTS), b.convert("bitcast", SHORTS)
    return total + sum_pairs(a & 0xFF, b << 8 >> 8) + sum_pairs(a >> 8 & 0xFF, b >> 8)


def byte_pairs(a: Value, b: Value) -> Value:
    """Multiply unsigned bytes by signed ones, and add neighbours in 16 bits. Only x86 can."""
    operands = (a.convert("bitcast", _BYTES), b.convert("bitcast", _BYTES))
    return llvm(_X86_BYTE_PAIRS[LANES], SHORTS, *operands)


def _add_small_bytes(total: Value, a: Value, b: Value) -> Value:
    """The pairs cannot saturate while weights lie in [-64, 64]."""
    return total + sum_pairs(byte_pairs(a, b), emit.constant(1, SHORTS))


def _add_pairs(total: Value, a: Value, b: Value) -> Value:
    """Each lane of `a` and `b` holds two bfloat16."""
    a, b = a.convert("bitcast", INTS), b.convert("bitcast", INTS)
    if target().multiplies_bfloat16:
        return llvm("x86.avx512bf16.dpbf16ps.512", FLOATS, total, a, b)
    for x, y in ((a & -0x10000, b & -0x10000), (a << 16, b << 16)):
        total += x.convert("bitcast", FLOATS) * y.convert("bitcast", FLOATS)
    return total


ARITHMETIC: dict[str, tuple[Any, Callable[[Value, Value, Value], Value]]] = {
    "float": (FLOATS, lambda total, a, b: total + a * b),
    "pairs": (FLOATS, _add_pairs),
    "bytes": (INTS, add_bytes),
    "small_bytes": (INTS, _add_small_bytes),
}


def _loops(rows: int) -> list[tuple[int, int]]:
    """The loops along a tap, as steps and prefetches an iteration. Each takes what it can."""
    if rows < BUSY_ROWS:
        return [(1, 0)]
    if UNROLL > 1:
        return [(UNROLL, _PREFETCHES), (1, 0)]
    # Where many tiles share the prefetching, a leaner loop does: decoding limits a shared core.
    return [(2, 1)] * (rows == ROWS) + [(1, _PREFETCHES)]


def tile(arithmetic: str) -> Any:
    """`c = start + a @ b` for up to ROWS rows and VECTORS whole vectors.

    `a` is an array of row addresses, read through `taps`. `start` may be null, for zeros. The tile
    also prefetches from `ahead`, so that the next weights arrive while these are multiplied. A
    tile of few rows does so only if `step` is 0, and then keeps pace with its own reading.
    """
    kind, accumulate = ARITHMETIC[arithmetic]

    def sized(rows: int, vectors: int, *arguments: Value) -> None:
        a, taps, tap_count, b, c, c_stride, start, start_stride, ahead, ahead_step = arguments
        sums = [[Variable(emit.constant(0, kind)) for _ in range(vectors)] for _ in range(rows)]
        cells = [(i, j * VECTOR_BYTES, sums[i][j]) for i in range(rows) for j in range(vectors)]
        with emit.when(~start.equals(0)):
            for i, offset, total in cells:
                total.value = load(start + start_stride * i + offset, kind=kind)
        panel, upcoming = Variable(b), Variable(ahead)

        def multiply(lines: list[Value], position: Value, count: int) -> None:
            for k in range(count):
                here = panel.value + k * vectors * VECTOR_BYTES
                weights = [load(here + j * VECTOR_BYTES, kind=kind) for j in range(vectors)]
                for line, row in zip(lines, sums, strict=True):
                    x = emit.splat(load(line + position + 4 * k, kind=kind.element))
                    for total, weight in zip(row, weights, strict=True):
                        total.value = accumulate(total.value, x, weight)
            panel.value += count * vectors * VECTOR_BYTES

        for tap in loop(tap_count):
            first, length = load_word(taps, 2 * tap), load_word(taps, 2 * tap + 1) + 3 & -4
            lines = [load_word(a, i) + first for i in range(rows)]
            begin = emit.constant(0)
            if rows < BUSY_ROWS and vectors == VECTORS:
                begin = emit.select(ahead_step.equals(0), length, 0)
                for position in loop(begin, step=4):
                    for offset in range(0, 4 * PANEL, 64):
                        emit.prefetch(upcoming.value + offset, level=2)
                    upcoming.value += 4 * PANEL
                    multiply(lines, position, 1)
            for count, prefetches in _loops(rows):
                end = length & -4 * count
                distance = ahead_step * (count * _PREFETCHES // (UNROLL * max(prefetches, 1)))
                if count > UNROLL:  # only while its few prefetches skip no cache line
                    end = emit.select(distance <= 64, end, 0)
                for position in loop(end, start=begin, step=4 * count):
                    for _ in range(prefetches):
                        emit.prefetch(upcoming.value, level=2)
                        upcoming.value += distance
                    multiply(lines, position, count)
                begin = end
        for i, offset, total in cells:
            emit.store(c + c_stride * i + offset, total.value)

    @inner
    def any_size(rows: Value, width: Value, *arguments: Value) -> None:
        sizes = [(r, v) for r in range(1, ROWS + 1) for v in range(1, VECTORS + 1)]
        for index in emit.switch((rows - 1) * VECTORS + width // LANES - 1, len(sizes)):
            sized(*sizes[index], *arguments)

    def kernel(
        rows: int, width: int, a: int, taps: int, tap_count: int, b: int,
        c: int, c_stride: int, start: int, start_stride: int, ahead: int, step: int,
    ) -> int:  # fmt: skip
        return any_size(
            rows, width, a, taps, tap_count, b, c, c_stride, start, start_stride, ahead, step
        )

    return kernel


@outer
def padded(columns: int) -> int:
    return columns + LANES - 1 & -LANES


@outer
def prefetch_step(rows: int, width: int) -> int:
    """The distance between prefetches at which the tiles of `rows` together cover one panel."""
    tiles = greater(1, (rows + ROWS - BUSY_ROWS) // ROWS)
    return lesser(64, (UNROLL * 4 * width - 1) // (_PREFETCHES * tiles) + 1)


@outer
def prefetched(depth: Any, step: Any) -> Any:
    """How far one tile's prefetches get."""
    return depth // UNROLL * _PREFETCHES * step


@outer
def multiply(
    tile: int,
    a: int,
    a_stride: int,
    rows: int,
    depth: int,
    b: int,
    columns: int,
    c: int,
    spare: int,
) -> None:
    """`c[rows, padded(columns)] = a[rows, depth] @ b`, with `8 * (rows + 2)` spare bytes."""
    lines, c_stride = spare + 16, 4 * padded(columns)
    set_word(spare, 0, 0)
    set_word(spare, 1, 4 * depth)
    for row in range(rows):
        set_word(lines, row, a + row * a_stride)
    for column in range(0, columns, PANEL):
        width = lesser(PANEL, padded(columns - column))
        panel, step = b + 4 * column * depth, prefetch_step(rows, width)
        for row in range(0, rows, ROWS):
            count, out = lesser(ROWS, rows - row), c + row * c_stride + 4 * column
            ahead = panel + 4 * width * depth + row // ROWS * prefetched(depth, step)
            call(
                tile, count, width, lines + 8 * row, spare, 1, panel,
                out, c_stride, 0, 0, ahead, step,
            )  # fmt: skip
