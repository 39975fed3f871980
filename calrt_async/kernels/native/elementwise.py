"""Generates one pass over memory for any element-wise formula."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir

from calrt_async.kernels.formula import Formula, Role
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
        out, *sources = block.operands(1 + len(operands))
        dtypes, roles = zip(*operands, strict=True)
        ahead: list[tuple[Operand, str]] = []
        if roles[0] == "sums":
            choose, stored = partial(emit.select, block.sums.equals(0)), sources[0]
            sources[0] = stored._replace(
                address=choose(stored.address, block.sums),
                row_stride=choose(stored.row_stride, block.sums_stride),
            )
            ahead = [(sources[i], dtypes[i]) for i, role in enumerate(roles) if role == "tensor"]
            ahead.append((out, result))
        streams, scalars = {}, {}
        for index, role in enumerate(roles):
            if role == "tensor":
                streams[index] = _Stream(sources[index], dtypes[index])
            elif role == "scalar":
                scalars[index] = read_one(sources[index].address, dtypes[index])

        def fetch(index: int, row: Value, column: Value, mask: Value | None) -> Value:
            x, (dtype, role) = sources[index], operands[index]
            if role == "scalar":
                return scalars[index]
            if role == "tensor":
                return streams[index].read(row, column, mask)
            start = x.address if role == "columns" else x.row(row)
            return read(start + column * ITEM_BYTES[dtype], dtype, mask)

        spread_rows, zeros = emit.constant(0), emit.Variable(emit.first_lanes(emit.constant(0)))
        for x in streams.values():
            spread_rows = emit.at_least(spread_rows, x.rows_to_spread(block.rows))

        for row in emit.loop(block.rows):
            with emit.when(row < spread_rows):
                for x in streams.values():
                    x.spread(row)
            for column, mask in emit.vectors(block.columns):
                values = [fetch(i, row, column, mask) for i in range(len(operands))]
                if divides:
                    zeros.value |= values[1].equals(0) & (-1 if mask is None else mask)
                y = _evaluate(terms, values)
                write(out.row(row) + column * ITEM_BYTES[result], y, result, mask)
                # The caller's next block lies just below. Its lines arrive while that is summed.
                for upcoming, dtype in ahead:
                    emit.prefetch(upcoming.row(row + block.rows) + column * ITEM_BYTES[dtype])
        return emit.any_lane(zeros.value).convert("zext", emit.I64)

    return block_function(generate)


class _Stream:
    """An operand whose rows are either contiguous or one repeated value.

    Such a value is spread over a vector on the stack, so that one loop reads both kinds.
    """

    def __init__(self, x: Operand, dtype: str) -> None:
        self._x, self._dtype, self._repeats = x, dtype, x.column_stride.equals(0)
        self._vector = emit.Variable(emit.constant(0, ir.VectorType(ELEMENTS[dtype], LANES)))
        self._start = emit.select(self._repeats, self._vector.address, x.address)
        self._row_stride = emit.select(self._repeats, 0, x.row_stride)

    def rows_to_spread(self, rows: Value) -> Value:
        return emit.select(self._repeats, emit.select(self._x.row_stride.equals(0), 1, rows), 0)

    def spread(self, row: Value) -> None:
        self._vector.value = emit.splat(emit.load(self._x.row(row), kind=ELEMENTS[self._dtype]))

    def read(self, row: Value, column: Value, mask: Value | None) -> Value:
        offset = row * self._row_stride + column * self._x.column_stride
        return read(self._start + offset, self._dtype, mask)


def _evaluate(terms: Formula, operands: list[Value]) -> Value:
    values: list[Value] = []
    for operation, arguments in terms:
        if operation == "literal":
            values.append(emit.floats(arguments[0]))
        else:
            inputs = [values[i] if i >= 0 else operands[~i] for i in map(int, arguments)]
            values.append(OPERATIONS[operation](*inputs))
    return values[-1] if terms else operands[0]
