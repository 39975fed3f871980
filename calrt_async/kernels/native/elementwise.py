"""Generates one pass over memory for any element-wise formula."""

from functools import partial, reduce
from typing import Any

from llvmlite import ir

from calrt_async.kernels.formula import Formula, Role
from calrt_async.kernels.native import codes, emit
from calrt_async.kernels.native.elements import (
    ELEMENTS,
    ITEM_BYTES,
    OPERATIONS,
    read,
    read_one,
    write,
)
from calrt_async.kernels.native.emit import LANES, Value
from calrt_async.kernels.native.sweep import Block, Operand, block_function

_LINE = 64  # bytes of cache, and so codes


def formula(terms: Formula, operands: tuple[tuple[str, Role], ...], result: str) -> Any:
    """`operands` gives each one's dtype and role. The one kernel serves every shape and layout.

    An integer division is a formula by itself, in which a divisor of zero is a fault.
    """

    def generate(block: Block) -> Value:
        walk = _Walk(block, terms, operands, result)
        return walk.down_sums() if operands[0][1] == "sums" else walk.along_rows()

    return block_function(generate)


class _Walk:
    """Emits a formula's loops over one block."""

    def __init__(
        self, block: Block, terms: Formula, operands: tuple[tuple[str, Role], ...], result: str
    ) -> None:
        self._block, self._terms, self._result, self._out = block, terms, result, block.operand(0)
        self._dtypes = [dtype for dtype, _ in operands]
        self._scalars: dict[int, Value] = {}
        self._columns: dict[int, Value] = {}
        self._streams: dict[int, _Stream] = {}
        for index, (dtype, role) in enumerate(operands):
            if role == "scalar":
                self._scalars[index] = read_one(block.setting(1 + index), dtype)
            elif role == "columns":
                self._columns[index] = block.operand(1 + index).address
            elif role == "tensor":
                self._streams[index] = _Stream(block.operand(1 + index), dtype)
        spreads = [x.rows_to_spread(block.rows) for x in self._streams.values()]
        self._spread_rows = reduce(emit.at_least, spreads, emit.constant(0))

    def along_rows(self) -> Value:
        divides = self._terms[:1] and self._terms[0].operation in (
            "quotient",
            "remainder",
            "modulo",
        )
        zeros = emit.Variable(emit.first_lanes(emit.constant(0)))
        for row in emit.loop(self._block.rows):
            self._start_row(row)
            for column, mask in emit.vectors(self._block.columns):
                given = self._constants(column, mask) | self._tensors(row, column, mask)
                if divides:
                    zeros.value |= given[1].equals(0) & (-1 if mask is None else mask)
                self._write(row, column, _evaluate(self._terms, given)[-1], mask)
        return emit.any_lane(zeros.value).convert("zext", emit.I64)

    def down_sums(self) -> Value:
        """Sums come in small blocks. Going down them keeps a column's constants in registers."""
        block, stored, last = self._block, self._block.operand(1), self._terms[-1:]
        choose = partial(emit.select, block.sums.equals(0))
        sums = stored._replace(
            address=choose(stored.address, block.sums),
            row_stride=choose(stored.row_stride, block.sums_stride),
        )
        packs = codes.PACKS and last and last[0].operation.startswith("encode")
        in_lines = block.columns & -_LINE if packs and 4 * LANES == _LINE else None
        for column in emit.loop(in_lines, step=_LINE) if in_lines else ():
            self._encode_lines(sums, column)
        for column, mask in emit.vectors(block.columns, start=in_lines or 0):
            finish = partial(self._finish, sums, self._constants(column, mask), column, mask)
            paired = block.rows & -2 if packs and mask is None else None
            for row in emit.loop(paired, step=2) if paired else ():
                finish([row, row + 1])
            for row in emit.loop(block.rows, start=paired or 0):
                finish([row])
        return emit.constant(0)

    def _encode_lines(self, sums: Operand, first: Value) -> None:
        """Four vectors of codes fill a cache line, and take one store and one prefetch."""
        columns = [first + offset for offset in range(0, _LINE, LANES)]
        constants = [self._constants(column, None) for column in columns]
        for row in emit.loop(self._block.rows):
            self._start_row(row)
            operands = [
                _evaluate(self._terms, self._given(sums, row, column) | own, is_last_left=True)
                for column, own in zip(columns, constants, strict=True)
            ]
            emit.store(self._out.row(row) + first, codes.encode_packed(self._result, operands))
            self._prefetch_below(row, first, _LINE)

    def _finish(
        self,
        sums: Operand,
        constants: dict[int, Value],
        column: Value,
        mask: Value | None,
        rows: list[Value],
    ) -> None:
        results, is_pair = [], len(rows) == 2
        for row in rows:
            self._start_row(row)
            given = self._given(sums, row, column, mask) | constants
            results.append(_evaluate(self._terms, given, is_last_left=is_pair))
        ys = results[0][-1:]
        if is_pair:
            packed = codes.encode_packed(self._result, results)
            ys = [codes.unpack(packed, index) for index in (0, 1)]
        for row, y in zip(rows, ys, strict=True):
            self._write(row, column, y, mask)
            self._prefetch_below(row, column, 1)

    def _given(
        self, sums: Operand, row: Value, column: Value, mask: Value | None = None
    ) -> dict[int, Value]:
        return {0: self._read(0, sums.row(row), column, mask)} | self._tensors(row, column, mask)

    def _prefetch_below(self, row: Value, column: Value, columns: int) -> None:
        """The caller's next block lies just below. It arrives while that is summed."""
        streams = [(x.operand, self._dtypes[index]) for index, x in self._streams.items()]
        for x, dtype in [(self._out, self._result), *streams]:
            start = x.row(row + self._block.rows) + column * ITEM_BYTES[dtype]
            for offset in range(0, columns * ITEM_BYTES[dtype], _LINE):
                emit.prefetch(start + offset)

    def _start_row(self, row: Value) -> None:
        with emit.when(row < self._spread_rows):
            for x in self._streams.values():
                x.spread(row)

    def _constants(self, column: Value, mask: Value | None) -> dict[int, Value]:
        own = {i: self._read(i, start, column, mask) for i, start in self._columns.items()}
        return self._scalars | own

    def _tensors(self, row: Value, column: Value, mask: Value | None) -> dict[int, Value]:
        return {index: x.read(row, column, mask) for index, x in self._streams.items()}

    def _read(self, index: int, start: Value, column: Value, mask: Value | None) -> Value:
        return read(start + column * ITEM_BYTES[self._dtypes[index]], self._dtypes[index], mask)

    def _write(self, row: Value, column: Value, y: Value, mask: Value | None) -> None:
        write(self._out.row(row) + column * ITEM_BYTES[self._result], y, self._result, mask)


class _Stream:
    """An operand whose rows are either contiguous or one repeated value.

    Such a value is spread over a vector on the stack, so that one loop reads both kinds.
    """

    def __init__(self, x: Operand, dtype: str) -> None:
        self.operand, self._dtype, self._repeats = x, dtype, x.column_stride.equals(0)
        self._vector = emit.Variable(emit.constant(0, ir.VectorType(ELEMENTS[dtype], LANES)))
        self._start = emit.select(self._repeats, self._vector.address, x.address)
        self._row_stride = emit.select(self._repeats, 0, x.row_stride)

    def rows_to_spread(self, rows: Value) -> Value:
        return emit.select(
            self._repeats, emit.select(self.operand.row_stride.equals(0), 1, rows), 0
        )

    def spread(self, row: Value) -> None:
        self._vector.value = emit.splat(
            emit.load(self.operand.row(row), kind=ELEMENTS[self._dtype])
        )

    def read(self, row: Value, column: Value, mask: Value | None) -> Value:
        offset = row * self._row_stride + column * self.operand.column_stride
        return read(self._start + offset, self._dtype, mask)


def _evaluate(
    terms: Formula, operands: dict[int, Value], *, is_last_left: bool = False
) -> list[Value]:
    """The result comes last. If the last term is left to the caller, these are its inputs."""
    values: list[Value] = []
    for index, (operation, arguments) in enumerate(terms, 1):
        if operation == "literal":
            values.append(emit.floats(arguments[0]))
            continue
        inputs = [values[i] if i >= 0 else operands[~i] for i in map(int, arguments)]
        if is_last_left and index == len(terms):
            return inputs
        values.append(OPERATIONS[operation](*inputs))
    return values or [operands[0]]
