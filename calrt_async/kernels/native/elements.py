"""What the terms of an element-wise formula compute, and how each dtype is read and written."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir

from calrt_async.kernels.native import codes, doubles, emit, functions
from calrt_async.kernels.native.doubles import DOUBLES, LONGS
from calrt_async.kernels.native.emit import FLOATS, INTS, LANES, Value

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
    "encode_uint8": partial(codes.encode, "uint8"),
    "encode_int8": partial(codes.encode, "int8"),
    "snap_uint8": partial(codes.snap, "uint8"),
    "snap_int8": partial(codes.snap, "int8"),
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
