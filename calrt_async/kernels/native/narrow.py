"""Tiles for weights that stay narrow in memory, and the look-up of a column in any float panels.

A tile on float32 rows widens each weight in a register, exactly as the model defines it, and sums
in the order of the float32 tile. So which of the two takes a row makes no difference to its bits.
"""

from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir

from calrt_async.kernels.native import emit
from calrt_async.kernels.native.elementwise import read, to_float
from calrt_async.kernels.native.emit import (
    F32,
    FLOATS,
    INTS,
    LANES,
    VECTOR_BYTES,
    Value,
    Variable,
    inner,
    llvm,
    load,
    load_word,
    loop,
    splat,
    store,
)
from calrt_async.kernels.native.movement import read_index
from calrt_async.kernels.native.sweep import Block, block_function
from calrt_async.kernels.native.tile import (
    PANEL,
    SHORTS,
    VECTORS,
    add_bytes,
    byte_pairs,
    sum_pairs,
)
from calrt_async.kernels.target import target
from calrt_async.kernels.weight_formats import WeightFormat, tile_rows

LINE_BYTES = 64
_WORD_ROW = 4 * PANEL  # bytes in a row of a panel that has a word for each column

_Fetch = Callable[[], None]


def prefetches(weights: WeightFormat) -> int:
    """How many a tile issues for each block: enough to touch each of its lines."""
    return _rounds(weights) * -(-weights.column_bytes * PANEL // (_rounds(weights) * LINE_BYTES))


def _rounds(weights: WeightFormat) -> int:
    """Iterations of the innermost loop for each block."""
    return max(weights.block * weights.bits // 32, 1)


def _header(weights: WeightFormat, block: Value) -> tuple[list[Value], list[Value]]:
    """The scales and the zeros of a block, a vector of columns at a time."""

    def vectors(start: Value, dtype: str, item: int) -> list[Value]:
        return [to_float(read(start + j * LANES * item, dtype)) for j in range(VECTORS)]

    scales = vectors(block, weights.scales, weights.scale_bytes)
    if not weights.zeros:
        return scales, [emit.floats(weights.middle)] * VECTORS
    zero_bytes = weights.header_bytes - weights.scale_bytes
    return scales, vectors(block + weights.scale_bytes * PANEL, weights.zeros, zero_bytes)


def _words(at: Value, count: int = VECTORS) -> list[Value]:
    return [load(at + j * VECTOR_BYTES, kind=INTS) for j in range(count)]


def _centred(weights: WeightFormat, word: Value, field: int, zero: Value) -> Value:
    """One code of each lane less its zero, as float32."""
    bits, shift = weights.bits, field * weights.bits
    if LANES == 16 and bits <= 4:  # a permutation is a table, which heeds only the lowest four bits
        bias = 0 if weights.zeros else weights.middle
        table = Value(FLOATS([float(i % (1 << bits) - bias) for i in range(LANES)]))
        code = llvm("x86.avx512.permvar.sf.512", FLOATS, table, word >> shift)
        return code - zero if weights.zeros else code
    mask = (1 << bits) - 1
    if shift + bits == 32:
        return to_float(word >> shift & mask) - zero
    return to_float(word & mask << shift) * 2.0**-shift - zero  # exact, and spares the shift


def _widened(weights: WeightFormat, block: Value, fetch: _Fetch) -> Iterator[tuple[Any, list[Any]]]:
    """Each depth of a block, and its row of the panel as float32."""
    if weights.element == "codes":
        scales, zeros = _header(weights, block)
        fields = 32 // weights.bits
        for index in loop(_rounds(weights)):
            fetch()
            words = _words(block + weights.header_bytes * PANEL + index * _WORD_ROW)
            for field in range(fields):
                codes = map(_centred, [weights] * VECTORS, words, [field] * VECTORS, zeros)
                row = [emit.rounded("fmul", *pair) for pair in zip(codes, scales, strict=True)]
                yield index * fields + field, row
        return
    fetch()
    if weights.element == "bfloat16":
        words = _words(block, VECTORS // 2)
        halves = [x << 16 for x in words] + [x & -0x10000 for x in words]
        yield 0, [half.convert("bitcast", FLOATS) for half in halves]
    else:
        size = LANES * weights.bits // 8
        yield 0, [read(block + j * size, weights.element) for j in range(VECTORS)]


class _Tile:
    """The arguments of a tile of so many rows, while its code is generated."""

    def __init__(self, weights: WeightFormat, rows: int, *arguments: Value) -> None:
        self.weights, self.rows = weights, rows
        self._a, self._taps, self._tap_count, b, self._c, *rest = arguments
        self._c_stride, self._start, self._start_stride, ahead, self._step = rest
        self._panel, self._ahead = Variable(b), Variable(ahead)
        self.cells = [(i, j) for i in range(rows) for j in range(VECTORS)]

    def place(self, row: int, vector: int) -> Value:
        return self._c + self._c_stride * row + vector * VECTOR_BYTES

    def first_sums(self) -> dict[tuple[int, int], Variable]:
        sums = {cell: Variable(emit.floats(0)) for cell in self.cells}
        with emit.when(~self._start.equals(0)):
            for (i, j), total in sums.items():
                total.value = load(self._start + self._start_stride * i + j * VECTOR_BYTES)
        return sums

    def blocks(self) -> Iterator[tuple[list[Value], Value]]:
        """Where each block's part of every row lies, and where its weights do."""
        for tap in loop(self._tap_count):
            first, length = load_word(self._taps, 2 * tap), load_word(self._taps, 2 * tap + 1)
            lines = [load_word(self._a, i) + first for i in range(self.rows)]
            for position in loop(length, step=self.weights.row_bytes):
                yield [line + position for line in lines], self._panel.value
                self._panel.value += self.weights.column_bytes * PANEL

    def fetch(self) -> None:
        for _ in range(prefetches(self.weights) // _rounds(self.weights)):
            emit.prefetch(self._ahead.value, level=2)
            self._ahead.value += self._step


def _on_floats(t: _Tile, keep: Value | None = None) -> None:
    sums, kept = t.first_sums(), keep and Variable(keep)
    for lines, block in t.blocks():
        for depth, row in _widened(t.weights, block, t.fetch):
            if kept:
                for j, weight in enumerate(row):
                    store(kept.value + j * VECTOR_BYTES, weight)
                kept.value += _WORD_ROW
            for i, line in enumerate(lines):
                x = splat(load(line + 4 * depth, kind=F32))
                for j, weight in enumerate(row):
                    sums[i, j].value += x * weight
    for cell, total in sums.items():
        store(t.place(*cell), total.value)


def _on_rounded(t: _Tile) -> None:
    """Each group is summed exactly in integers, which take the registers, then scaled into `c`."""
    weights, rounds = t.weights, _rounds(t.weights) * t.weights.group // t.weights.block
    # Without a dot product of bytes, small codes are quickest summed in 16 bits.
    in_shorts = weights.bits < 8 and LANES >= 8 and not target().has_byte_dot
    fields, mask = 8 // weights.bits, ((1 << weights.bits) - 1) * 0x01010101
    for cell, total in t.first_sums().items():
        store(t.place(*cell), total.value)
    for starts, block in t.blocks():
        for group in loop(weights.block // weights.group):
            lines = [start + group * weights.group_bytes for start in starts]
            codes = block + weights.header_bytes * PANEL + group * rounds * _WORD_ROW
            sums = {x: Variable(emit.constant(0, SHORTS if in_shorts else INTS)) for x in t.cells}
            for index in loop(rounds):
                t.fetch()
                for field in range(fields):
                    words = _words(codes + index * _WORD_ROW)
                    row = [x >> field * weights.bits & mask for x in words] if fields > 1 else words
                    for i, line in enumerate(lines):
                        x = splat(load(line + 4 * (index * fields + field), kind=emit.I32))
                        for j, code in enumerate(row):
                            total = sums[i, j]
                            if in_shorts:
                                total.value += byte_pairs(code, x)
                            else:
                                total.value = add_bytes(total.value, code, x)
            scales, zeros = _header(weights, block)
            for i, line in enumerate(lines):
                step, row_sum = (splat(load(line + weights.group + at, kind=F32)) for at in (0, 4))
                for j in range(VECTORS):
                    dot = sums[i, j].value
                    dot = sum_pairs(dot, emit.constant(1, SHORTS)) if in_shorts else dot
                    centred = to_float(dot) - zeros[j] * row_sum
                    store(t.place(i, j), load(t.place(i, j)) + centred * (scales[j] * step))


def tile(weights: WeightFormat) -> Any:
    """Like `tile.tile`, but always a whole panel wide.

    So it takes another second argument: null, or where a tile of the most rows is to leave the
    panel as float32.
    """
    most = tile_rows(weights)

    @inner
    def any_size(rows: Value, keep: Value, *arguments: Value) -> None:
        if weights.arithmetic == "rounded":
            for case in emit.switch(rows - 1, most):
                _on_rounded(_Tile(weights, case + 1, *arguments))
            return
        for case in emit.switch(emit.select(keep.equals(0), rows, 0), most + 1):
            _on_floats(_Tile(weights, case or most, *arguments), None if case else keep)

    def kernel(
        rows: int, keep: int, a: int, taps: int, tap_count: int, b: int,
        c: int, c_stride: int, start: int, start_stride: int, ahead: int, step: int,
    ) -> int:  # fmt: skip
        return any_size(
            rows, keep, a, taps, tap_count, b, c, c_stride, start, start_stride, ahead, step
        )

    return kernel


def round_rows(bits: int, group: int) -> Any:
    """Round each group of a row to int8. Operands: output and x, with a column for each group.

    The bytes follow the order in which a tile takes codes of so many bits from their words: the
    lowest field of four bytes, then the next.
    """
    fields, reals, wholes = 8 // bits, ir.VectorType(F32, group), ir.VectorType(emit.I32, group)
    order = [at + fields * byte + field for at in range(0, group, 4 * fields)
             for field in range(fields) for byte in range(4)]  # fmt: skip

    def reduced(name: str, x: Value) -> Value:
        return llvm(f"vector.reduce.{name}.{emit.suffix(wholes)}", emit.I32, x)

    def generate(block: Block) -> None:
        out, x = block.operands(2)
        for row in loop(block.rows):
            for column in loop(block.columns):
                values = load(x.row(row) + column * x.column_stride, kind=reals)
                # Compared as integers, a NaN is the largest, and so reaches the scale.
                largest = reduced("smax", values.convert("bitcast", wholes) & 0x7FFFFFFF)
                largest = emit.at_least(largest.convert("bitcast", F32), 1e-30)
                factor = splat(127 / largest)
                scaled = values * emit.shuffle(factor, factor, [0] * group)
                nearest = llvm(f"rint.{emit.suffix(reals)}", reals, emit.at_most(scaled, 127))
                codes = emit.select(nearest >= -127, nearest, 0).convert("fptosi", wholes)
                small = codes.convert("trunc", ir.VectorType(emit.I8, group))
                to = out.row(row) + column * out.column_stride
                store(to, emit.shuffle(small, small, order))
                store(to + group, largest * (1 / 127))
                store(to + group + 4, reduced("add", codes).convert("sitofp", F32))

    return block_function(generate)


def look_up(weights: WeightFormat) -> Any:
    """Row `i` of the output is column `indices[i]` of packed weights, as float32.

    Operands: output, indices, the weights, their columns, the bytes in an index, and whether one
    out of range is a fault. Its row is zeros. Rows of the output must be whole blocks long.
    """

    def generate(block: Block) -> Value:
        out, indices = block.operands(2)
        start, count, index_bytes, is_strict = map(block.setting, range(2, 6))
        fault, blocks = Variable(emit.constant(0)), block.columns // weights.block
        for row in loop(block.rows):
            index, is_valid = read_index(indices.row(row), index_bytes, count)
            for valid in emit.either(is_valid):
                if valid:
                    first = index & -PANEL
                    panel = start + first * blocks * weights.column_bytes
                    _copy_column(weights, out.row(row), panel, index - first, count - first, blocks)
                else:
                    fault.value = is_strict
                    for column, mask in emit.vectors(block.columns):
                        store(out.row(row) + 4 * column, emit.floats(0), mask)
        return fault.value

    return block_function(generate)


def _copy_column(
    weights: WeightFormat, out: Value, panel: Value, column: Value, left: Value, blocks: Value
) -> None:
    """`left` counts the columns from this panel on."""
    width = PANEL if weights.is_narrow else emit.at_most(left + LANES - 1 & -LANES, PANEL)
    for vector in emit.switch(column // LANES, VECTORS):
        for index in loop(blocks):
            block = panel + index * width * weights.column_bytes
            for depth, row in _widened(weights, block, lambda: None):
                value = emit.builder().extract_element(row[vector].ir, (column & LANES - 1).ir)
                store(out + 4 * (index * weights.block + depth), Value(value))
