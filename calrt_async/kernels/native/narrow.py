"""Tiles for weights that stay narrow in memory, and the look-up of a column in any float panels.

A tile on float32 rows widens each weight in a register, exactly as the model defines it, and sums
in the order of the float32 tile. So which of the two takes a row makes no difference to its bits.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from llvmlite import ir

from calrt_async.kernels.native import emit
from calrt_async.kernels.native.elements import read, to_float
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
from calrt_async.kernels.native.indexing import read_index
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
from calrt_async.kernels.weight_formats import WIDE_ROWS, WeightFormat, tile_rows

PACE_BITS = 10

_LINE_BYTES = 64
_ROW_BYTES = 4 * PANEL  # of a row of sums, or of weights with a word for each column
_EVERY_VECTOR = range(VECTORS)
_UNROLLED_DEPTHS = 4


def _header(weights: WeightFormat, block: Value, vector: Any) -> tuple[Value, Value]:
    """A block's scales and zeros, for one vector of its columns."""
    scales = read(block + vector * LANES * weights.scale_bytes, weights.scales)
    if not weights.zeros:
        return scales, emit.floats(weights.middle)
    offset = vector * LANES * (weights.header_bytes - weights.scale_bytes)
    return scales, to_float(read(block + weights.scale_bytes * PANEL + offset, weights.zeros))


def _word(weights: WeightFormat, block: Value, index: Any, vector: Any) -> Value:
    offset = weights.header_bytes * PANEL + index * _ROW_BYTES + vector * VECTOR_BYTES
    return load(block + offset, kind=INTS)


def _decoded(weights: WeightFormat, word: Value, scale: Value, zero: Value) -> Iterator[Value]:
    """The weight that each of a lane's codes stands for, in turn."""
    bits, mask = weights.bits, (1 << weights.bits) - 1
    shifts, top = range(0, 32, bits), 32 - bits
    if LANES == 16 and bits <= 4:  # a permutation is a table, which heeds only the lowest four bits
        bias = 0 if weights.zeros else weights.middle
        table = Value(FLOATS([float((i & mask) - bias) for i in range(LANES)]))
        codes = (llvm("x86.avx512.permvar.sf.512", FLOATS, table, word >> n) for n in shifts)
    elif weights.zeros:
        codes = (to_float(word >> n & mask) for n in shifts)
    else:
        # With its first bit flipped, a code at the top of a lane is signed. The scale takes the
        # place of a shift back down, exactly unless it is below 1e-29.
        signed = emit.pinned(word ^ sum(weights.middle << n for n in shifts))
        codes, scale = (to_float(signed << top - n & -1 << top) for n in shifts), scale * 2.0**-top
    return (emit.rounded("fmul", x - zero if weights.zeros else x, scale) for x in codes)


def _real(weights: WeightFormat, row: Value, vector: Any) -> Value:
    if weights.element != "bfloat16":
        return read(row + vector * LANES * weights.bits // 8, weights.element)
    pairs = load(row + (vector & VECTORS // 2 - 1) * VECTOR_BYTES, kind=INTS)
    shift = emit.select(emit.constant(vector) < VECTORS // 2, 16, 0).convert("trunc", emit.I32)
    return (pairs << splat(shift) & -0x10000).convert("bitcast", FLOATS)


def _bytes_for(weights: WeightFormat, depths: int) -> int:
    return weights.column_bytes * PANEL * depths // weights.block


class _Turn(NamedTuple):
    """A place among the unrolled parts of a loop's body."""

    at: int
    of: int


def _widened(
    weights: WeightFormat, start: Value, blocks: int, vectors: Sequence[Any]
) -> Iterator[tuple[_Turn, Any, Sequence[Value]]]:
    """Each depth of some blocks, with these vectors of its weights as float32.

    Codes come one block at a time.
    """
    if weights.element != "codes":
        for depth in range(blocks):
            row = start + _bytes_for(weights, depth)
            yield _Turn(depth, blocks), depth, [_real(weights, row, j) for j in vectors]
        return
    headers, fields = {j: _header(weights, start, j) for j in vectors}, 32 // weights.bits
    for index in loop(weights.block // fields):
        each = [_decoded(weights, _word(weights, start, index, j), *headers[j]) for j in vectors]
        for field, values in enumerate(zip(*each, strict=True)):
            yield _Turn(field, fields), index * fields + field, values


class _Run(NamedTuple):
    lines: list[Value]
    """Where it lies in each row."""
    weights: Value
    blocks: int


class _Tile:
    """The arguments of a tile of so many rows, while its code is generated."""

    def __init__(self, weights: WeightFormat, rows: int, *arguments: Value) -> None:
        self.weights, self.rows = weights, rows
        self._a, self._taps, self._tap_count, b, self._c, self._resumes, ahead, self._pace = (
            arguments
        )
        self._panel, self._ahead = Variable(b), Variable(ahead)
        self.cells = [(i, j) for i in range(rows) for j in _EVERY_VECTOR]

    def place(self, row: int, vector: Any) -> Value:
        return self._c + row * _ROW_BYTES + vector * VECTOR_BYTES

    def clear_unless_resuming(self) -> None:
        with emit.when(self._resumes.equals(0)):
            for cell in self.cells:
                store(self.place(*cell), emit.floats(0))

    @contextmanager
    def holding(self, vectors: range) -> Iterator[dict[int, list[Variable]]]:
        """Each row's sums for these vectors, in registers."""
        sums = {j: [Variable(load(self.place(i, j))) for i in range(self.rows)] for j in vectors}
        yield sums
        for j, totals in sums.items():
            for i, total in enumerate(totals):
                store(self.place(i, j), total.value)

    def runs(self, depths: int) -> Iterator[_Run]:
        """One block each. Blocks of one depth come `depths` at a time while there are enough."""
        weights = self.weights
        for tap in loop(self._tap_count):
            first, length = load_word(self._taps, 2 * tap), load_word(self._taps, 2 * tap + 1)
            lines = [Variable(load_word(self._a, i) + first) for i in range(self.rows)]
            left = length
            for count in (depths, 1) if weights.block == 1 < depths else (1,):
                size = count * weights.row_bytes
                for _ in loop(left - size + 1, step=size):
                    yield _Run([line.value for line in lines], self._panel.value, count)
                    self._panel.value += count * weights.column_bytes * PANEL
                    for line in lines:
                        line.value += size
                left = length & size - 1

    def fetch(self, size: int, turn: _Turn) -> None:
        """Prefetch for `size` bytes of weights, in turns: all at once, they would stall."""
        lines = -(-size // _LINE_BYTES)
        for line in range(lines * turn.at // turn.of, lines * (turn.at + 1) // turn.of):
            emit.prefetch(self._ahead.value + line * _LINE_BYTES, level=2)
        if turn.at == turn.of - 1:
            self._ahead.value += size * self._pace >> PACE_BITS


def _on_floats(t: _Tile, keep: Value | None) -> None:
    """The sums of a few rows stay in registers. Those of more take turns, half a panel each."""
    kept = Variable(keep) if keep else None
    if t.rows <= WIDE_ROWS:
        with t.holding(_EVERY_VECTOR) as sums:
            for run in t.runs(_UNROLLED_DEPTHS):
                _add_run(t, run, sums, kept)
    else:
        for run in t.runs(1):
            for half in range(2):
                with t.holding(_EVERY_VECTOR[half::2]) as sums:
                    _add_run(t, run, sums, None)


def _add_run(t: _Tile, run: _Run, sums: dict[int, list[Variable]], kept: Variable | None) -> None:
    for turn, depth, row in _widened(t.weights, run.weights, run.blocks, list(sums)):
        t.fetch(_bytes_for(t.weights, turn.of) * len(sums) // VECTORS, turn)
        if kept:
            for j, weight in enumerate(row):
                store(kept.value + j * VECTOR_BYTES, weight)
            kept.value += _ROW_BYTES
        for i, line in enumerate(run.lines):
            x = splat(load(line + 4 * depth, kind=F32))
            for totals, weight in zip(sums.values(), row, strict=True):
                totals[i].value += x * weight


def _rounded(t: _Tile) -> None:
    """Each group is summed exactly in integers, which take the registers, then scaled into `c`."""
    weights = t.weights
    for starts, block, _ in t.runs(1):
        for group in loop(weights.block // weights.group):
            lines = [start + group * weights.group_bytes for start in starts]
            dots = _dot_products(t, lines, block, group)
            headers = [_header(weights, block, j) for j in _EVERY_VECTOR]
            if bias := target().byte_bias:
                headers = [(scales, zeros - bias) for scales, zeros in headers]
            for i, line in enumerate(lines):
                step, row_sum = (splat(load(line + weights.group + at, kind=F32)) for at in (0, 4))
                for j, (scales, zeros) in enumerate(headers):
                    centred = to_float(dots[i, j]) - zeros * row_sum
                    store(t.place(i, j), load(t.place(i, j)) + centred * (scales * step))


def _dot_products(t: _Tile, lines: list[Value], block: Value, group: Value) -> dict[Any, Value]:
    """Of one group's codes and each row's bytes."""
    weights = t.weights
    words, fields = weights.group * weights.bits // 32, 8 // weights.bits
    mask = ((1 << weights.bits) - 1) * 0x01010101
    # Without a dot product of bytes, small codes are quickest summed in 16 bits.
    in_shorts = weights.bits < 8 and LANES >= 8 and not target().has_byte_dot
    sums = dict.fromkeys(t.cells, emit.constant(0, SHORTS if in_shorts else INTS))
    for index in range(words):
        for field in range(fields):
            t.fetch(
                _bytes_for(weights, weights.group), _Turn(index * fields + field, words * fields)
            )
            row = [_word(weights, block, group * words + index, j) for j in _EVERY_VECTOR]
            row = [x >> field * weights.bits & mask for x in row] if fields > 1 else row
            for i, line in enumerate(lines):
                x = splat(load(line + 4 * (index * fields + field), kind=emit.I32))
                for j, codes in enumerate(row):
                    if in_shorts:
                        sums[i, j] = emit.pinned(sums[i, j] + byte_pairs(codes, x))
                    else:
                        sums[i, j] = add_bytes(sums[i, j], codes, x)
    if in_shorts:
        return {cell: sum_pairs(total, emit.constant(1, SHORTS)) for cell, total in sums.items()}
    return sums


def tile(weights: WeightFormat) -> Any:
    """`c = a @ b`, or `c += a @ b` if it `resumes`, for a few rows and one whole panel.

    `a` and `taps` are as for `tile.tile`. Unless `keep` is null, a tile of `WIDE_ROWS` leaves
    the panel there as float32. For each byte of weights, the prefetches from `ahead` advance by
    `pace`, a fraction of `PACE_BITS` bits.
    """
    most = tile_rows(weights)

    @inner
    def any_size(rows: Value, keep: Value, *arguments: Value) -> None:
        for case in emit.switch(emit.select(keep.equals(0), rows, 0), most + 1):
            t = _Tile(weights, case or WIDE_ROWS, *arguments)
            t.clear_unless_resuming()
            if weights.arithmetic == "rounded":
                if case:
                    _rounded(t)
            else:
                _on_floats(t, None if case else keep)

    def kernel(
        rows: int, keep: int, a: int, taps: int, tap_count: int, b: int,
        c: int, resumes: int, ahead: int, pace: int,
    ) -> int:  # fmt: skip
        return any_size(rows, keep, a, taps, tap_count, b, c, resumes, ahead, pace)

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
    for index in loop(blocks):
        block = panel + index * width * weights.column_bytes
        for _, depth, (values,) in _widened(weights, block, 1, [column // LANES]):
            value = emit.builder().extract_element(values.ir, (column & LANES - 1).ir)
            store(out + 4 * (index * weights.block + depth), Value(value))
