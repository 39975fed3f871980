"""Generates one pass over memory for any element-wise formula."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir

from calrt_async.kernels.formula import ROUNDER, Formula, Role
from calrt_async.kernels.native import doubles, emit, functions
from calrt_async.kernels.native.doubles import DOUBLES, LONGS
from calrt_async.kernels.native.emit import FLOATS, INTS, LANES, Value
from calrt_async.kernels.native.sweep import Block, Operand, block_function

ELEMENTS = {
    "float64": DOUBLES.element,
    "float32": emit.F32,
    "float16": emit.F16,
    "bfloat16": emit.I16,
    "int64": emit.I64,
    "int32": emit.I32,
    "int8": emit.I8,
    "uint8": emit.I8,
    "bool": emit.I8,
}
ITEM_BYTES = {
    "float32": 4, "float16": 2, "bfloat16": 2, "int64": 8, "int32": 4, "int8": 1, "uint8": 1,
    "bool": 1, "float64": 8,
}  # fmt: skip
_ROUNDER_BITS = int(np.float32(ROUNDER).view(np.int32))
_TALLEST = 96  # rows of sums that are finished a vector at a time, and so should stay in L1
_HALVES = ir.VectorType(emit.F16, LANES)


def to_float(x: Value, kind: Any = FLOATS) -> Value:
    if x.is_float:
        return x.convert("fptrunc" if kind == FLOATS else "fpext", kind)
    return x.convert("uitofp" if x.type.element == emit.I1 else "sitofp", kind)


def _to_integer(kind: Any, x: Value) -> Value:
    """Towards zero. NaN, and all else that is out of range, becomes the lowest integer."""
    limit = 2 ** (kind.element.width - 1)
    return emit.select(functions.builtin("fabs", x) < limit, x.convert("fptosi", kind), -limit)


def _arithmetic(name: str, x: Value, y: Value) -> Value:
    return emit.rounded(f"f{name}" if x.is_float else name, x, y)


def _magnitude(x: Value) -> Value:
    return functions.builtin("fabs", x) if x.is_float else emit.select(x < 0, -x, x)


def _quotient(x: Value, y: Value) -> Value:
    """Towards zero. The CPU traps on a divisor of zero, and may on -1."""
    return emit.select(y.equals(-1), -x, x // emit.select(y.equals(0) | y.equals(-1), 1, y))


def _remainder(x: Value, y: Value) -> Value:
    return x - _quotient(x, y) * y


def _modulo(x: Value, y: Value) -> Value:
    """With the sign of the divisor."""
    rest = _remainder(x, y)
    return emit.select(~rest.equals(0) & ((rest ^ y) < 0), rest + y, rest)


def _to_bfloat16(x: Value) -> Value:
    """Round to the upper half of the bits, with ties to even."""
    bits = x.convert("bitcast", INTS)
    nearest = emit.select(functions.is_nan(x), 0x7FC00000, bits + 0x7FFF + (bits >> 16 & 1))
    return (nearest & -0x10000).convert("bitcast", FLOATS)


# Each term rounds by itself, so that fusing nodes changes none of their results.
OPERATIONS: dict[str, Callable[..., Value]] = {
    "add": partial(_arithmetic, "add"),
    "sub": partial(_arithmetic, "sub"),
    "mul": partial(_arithmetic, "mul"),
    "div": partial(emit.rounded, "fdiv"),
    "quotient": _quotient,
    "remainder": _remainder,
    "modulo": _modulo,
    "multiply_add": functions.multiply_add,
    "neg": operator.neg,
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": lambda x, y: x.equals(y),
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "where": emit.select,
    "at_least": emit.at_least,
    "at_most": emit.at_most,
    "maximum": functions.maximum,
    "minimum": functions.minimum,
    "is_nan": functions.is_nan,
    "exp": functions.exp,
    "expm1_negative": functions.expm1_negative,
    "log": doubles.log,
    "log1p": doubles.log1p,
    "sin": doubles.sin,
    "cos": doubles.cos,
    "erf": functions.erf,
    "tanh": functions.tanh,
    "sigmoid": functions.sigmoid,
    "softplus": functions.softplus,
    "abs": _magnitude,
    "sqrt": partial(functions.builtin, "sqrt"),
    "floor": partial(functions.builtin, "floor"),
    "ceil": partial(functions.builtin, "ceil"),
    "round": partial(functions.builtin, "rint"),
    "low_bits": lambda x: x.convert("bitcast", INTS) - _ROUNDER_BITS,
    "float": to_float,
    "double": lambda x: to_float(x, DOUBLES),
    "int32": partial(_to_integer, INTS),
    "int64": partial(_to_integer, LONGS),
    "float16": lambda x: x.convert("fptrunc", _HALVES).convert("fpext", FLOATS),
    "bfloat16": _to_bfloat16,
}


def read(address: Value, dtype: str, mask: Value | None = None) -> Value:
    return _widen(emit.load(address, mask, ir.VectorType(ELEMENTS[dtype], LANES)), dtype)


def read_one(address: Value, dtype: str) -> Value:
    return _widen(emit.splat(emit.load(address, kind=ELEMENTS[dtype])), dtype)


def write(address: Value, x: Value, dtype: str, mask: Value | None) -> None:
    """Floats that go to bfloat16 or an integer type must already be values of it."""
    kind = ir.VectorType(ELEMENTS[dtype], LANES)
    if dtype == "float16":
        x = x.convert("fptrunc", kind)
    elif dtype == "bfloat16":
        x = (x.convert("bitcast", INTS) >> 16).convert("trunc", kind)
    elif x.type.element == emit.I1:
        x = x.convert("zext", kind)
    elif x.type != kind:
        x = x.convert("fptosi", INTS) if x.is_float else x
        x = x.convert("sext" if dtype == "int64" else "trunc", kind)
    emit.store(address, x, mask)


def _widen(x: Value, dtype: str) -> Value:
    match dtype:
        case "float16":
            return x.convert("fpext", FLOATS)
        case "bfloat16":
            return (x.convert("zext", INTS) << 16).convert("bitcast", FLOATS)
        case "int8" | "uint8":
            return x.convert("sext" if dtype == "int8" else "zext", INTS)
        case "bool":
            return ~x.equals(0)
    return x


def formula(terms: Formula, operands: tuple[tuple[str, Role], ...], result: str) -> Any:
    """`operands` gives each one's dtype and role. The one kernel serves every shape and layout.

    An integer division is a formula by itself, in which a divisor of zero is a fault.
    """
    divides = bool(terms) and terms[0].operation in ("quotient", "remainder", "modulo")

    def generate(block: Block) -> Value:
        out, (dtypes, roles) = block.operand(0), zip(*operands, strict=True)
        fixed: dict[int, Value] = {}
        streams: dict[int, _Stream] = {}
        for index, role in enumerate(roles):
            if role == "scalar":
                fixed[index] = read_one(block.setting(1 + index), dtypes[index])
            elif role == "tensor":
                streams[index] = _Stream(block.operand(1 + index), dtypes[index])
        spread_rows, zeros = emit.constant(0), emit.Variable(emit.first_lanes(emit.constant(0)))
        for x in streams.values():
            spread_rows = emit.at_least(spread_rows, x.rows_to_spread(block.rows))

        def start_row(row: Value) -> None:
            with emit.when(row < spread_rows):
                for x in streams.values():
                    x.spread(row)

        def compute(row: Value, column: Value, mask: Value | None, given: dict[int, Value]) -> None:
            given = given | fixed | {i: x.read(row, column, mask) for i, x in streams.items()}
            if divides:
                zeros.value |= given[1].equals(0) & (-1 if mask is None else mask)
            y = _evaluate(terms, given)
            write(out.row(row) + column * ITEM_BYTES[result], y, result, mask)

        columns = {i: block.operand(1 + i).address for i, x in enumerate(roles) if x == "columns"}

        def across(column: Value, mask: Value | None) -> dict[int, Value]:
            return {
                i: read(start + column * ITEM_BYTES[dtypes[i]], dtypes[i], mask)
                for i, start in columns.items()
            }

        if roles[0] != "sums":
            for row in emit.loop(block.rows):
                start_row(row)
                for column, mask in emit.vectors(block.columns):
                    compute(row, column, mask, across(column, mask))
            return emit.any_lane(zeros.value).convert("zext", emit.I64)

        # Sums come in narrow blocks. Going down them keeps each column's constants in registers.
        choose, stored = partial(emit.select, block.sums.equals(0)), block.operand(1)
        sums, stride = (
            choose(stored.address, block.sums),
            choose(stored.row_stride, block.sums_stride),
        )
        ahead = [(out, result), *[(x.operand, dtypes[i]) for i, x in streams.items()]]
        for top in emit.loop(block.rows, step=_TALLEST):
            for column, mask in emit.vectors(block.columns):
                constants = across(column, mask)
                for row in emit.loop(emit.at_most(top + _TALLEST, block.rows), start=top):
                    start_row(row)
                    total = read(
                        sums + row * stride + column * ITEM_BYTES[dtypes[0]], dtypes[0], mask
                    )
                    compute(row, column, mask, {0: total} | constants)
                    # The caller's next block lies just below. It arrives while that is summed.
                    for upcoming, dtype in ahead:
                        emit.prefetch(upcoming.row(row + block.rows) + column * ITEM_BYTES[dtype])
        return emit.constant(0)

    return block_function(generate)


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


def _evaluate(terms: Formula, operands: dict[int, Value]) -> Value:
    values: list[Value] = []
    for operation, arguments in terms:
        if operation == "literal":
            values.append(emit.floats(arguments[0]))
        else:
            inputs = [values[i] if i >= 0 else operands[~i] for i in map(int, arguments)]
            values.append(OPERATIONS[operation](*inputs))
    return values[-1] if terms else operands[0]
