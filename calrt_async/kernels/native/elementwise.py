"""Generates one pass over memory for any element-wise formula."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir

from calrt_async.kernels.formula import Formula
from calrt_async.kernels.native import emit, functions
from calrt_async.kernels.native.emit import FLOATS, INTS, LANES, Value
from calrt_async.kernels.native.sweep import Block, Operand, block_function

ELEMENTS = {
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
    "bool": 1,
}  # fmt: skip
_HALVES = ir.VectorType(emit.F16, LANES)


def to_float(x: Value) -> Value:
    if x.is_float:
        return x
    return x.convert("uitofp" if x.type.element == emit.I1 else "sitofp", FLOATS)


def _to_bfloat16(x: Value) -> Value:
    """Round to the upper half of the bits, with ties to even."""
    bits = x.convert("bitcast", INTS)
    nearest = emit.select(functions.is_nan(x), 0x7FC00000, bits + 0x7FFF + (bits >> 16 & 1))
    return (nearest & -0x10000).convert("bitcast", FLOATS)


# Each term rounds by itself, so that fusing nodes changes none of their results.
OPERATIONS: dict[str, Callable[..., Value]] = {
    "add": partial(emit.rounded, "fadd"),
    "sub": partial(emit.rounded, "fsub"),
    "mul": partial(emit.rounded, "fmul"),
    "div": partial(emit.rounded, "fdiv"),
    "multiply_add": functions.multiply_add,
    "neg": operator.neg,
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": lambda x, y: x.equals(y),
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "where": emit.select,
    "at_least": emit.at_least,
    "at_most": emit.at_most,
    "maximum": functions.maximum,
    "minimum": functions.minimum,
    "is_nan": functions.is_nan,
    "exp": functions.exp,
    "expm1_negative": functions.expm1_negative,
    "erf": functions.erf,
    "tanh": functions.tanh,
    "sigmoid": functions.sigmoid,
    "abs": partial(functions.builtin, "fabs"),
    "sqrt": partial(functions.builtin, "sqrt"),
    "floor": partial(functions.builtin, "floor"),
    "ceil": partial(functions.builtin, "ceil"),
    "round": partial(functions.builtin, "rint"),
    "float": to_float,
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
    elif dtype == "bool":
        x = x.convert("zext", kind)
    elif dtype != "float32":
        x = (x.convert("fptosi", INTS) if x.is_float else x).convert("trunc", kind)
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


def formula(terms: Formula, operands: tuple[tuple[str, str], ...], result: str) -> Any:
    """`operands` gives each one's dtype, and how it varies.

    That is "full", "row" (only from row to row), "column", "fixed" (not at all), or "sums" for the
    block that the calling kernel has just accumulated.
    """

    def generate(block: Block) -> None:
        out = block.operand(0)
        stored = iter(range(1, len(operands) + 1))
        sources = [
            Operand(block.sums, block.sums_stride, block.sums)
            if varies == "sums"
            else block.operand(next(stored))
            for _, varies in operands
        ]
        values: dict[int, Value] = {}
        kinds = [varies for _, varies in operands]
        upcoming = [(out, result)] * ("sums" in kinds) + [
            (x, dtype)
            for x, (dtype, varies) in zip(sources, operands, strict=True)
            if varies == "full" and "sums" in kinds
        ]

        def fetch(kinds: tuple[str, ...], get: Callable[[Operand, str], Value]) -> None:
            for index, (dtype, varies) in enumerate(operands):
                if varies in kinds:
                    values[index] = get(sources[index], dtype)

        fetch(("fixed",), lambda x, dtype: read_one(x.address, dtype))
        for row in emit.loop(block.rows):
            fetch(("row",), lambda x, dtype, row=row: read_one(x.row(row), dtype))  # type: ignore[misc]
            for column, mask in emit.vectors(block.columns):
                fetch(("full", "column", "sums"), partial(_read_at, row, column, mask))
                y = _evaluate(terms, [values[index] for index in range(len(operands))])
                write(out.row(row) + column * ITEM_BYTES[result], y, result, mask)
                # The caller's next block lies just below. Its lines arrive while that is summed.
                for x, dtype in upcoming:
                    emit.prefetch(x.row(row + block.rows) + column * ITEM_BYTES[dtype])

    return block_function(generate)


def _read_at(row: Value, column: Value, mask: Value | None, x: Operand, dtype: str) -> Value:
    return read(x.row(row) + column * ITEM_BYTES[dtype], dtype, mask)


def _evaluate(terms: Formula, operands: list[Value]) -> Value:
    values: list[Value] = []
    for operation, arguments in terms:
        if operation == "literal":
            values.append(emit.floats(arguments[0]))
        else:
            inputs = [values[i] if i >= 0 else operands[~i] for i in map(int, arguments)]
            values.append(OPERATIONS[operation](*inputs))
    return values[-1] if terms else operands[0]
