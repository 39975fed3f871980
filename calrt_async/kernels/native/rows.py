"""Block functions that combine many elements: softmax, normalisation and reductions."""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir

from calrt_async.kernels.native import doubles, emit, functions
from calrt_async.kernels.native.elements import ELEMENTS, ITEM_BYTES
from calrt_async.kernels.native.emit import (
    LANES,
    Value,
    Variable,
    across,
    floats,
    load,
    loop,
    select,
    store,
    vectors,
)
from calrt_async.kernels.native.sweep import Block, block_function

Combine = Callable[[Value, Value], Value]
REDUCTIONS: dict[str, tuple[Combine, float]] = {
    "sum": (operator.add, 0.0),
    "product": (operator.mul, 1.0),
    "max": (functions.maximum, -math.inf),
    "min": (functions.minimum, math.inf),
}
_CHAINS = 4  # independent accumulators, to hide the latency of each addition
_ROWS_AT_ONCE = 8


def fold(
    count: Value,
    term: Callable[[Value, Value | None], Value],
    combine: Combine,
    identity: float,
    kind: Any = emit.FLOATS,
) -> Value:
    """Combine `term(index, mask)` over `count` elements, leaving the result in every lane."""
    totals = [Variable(emit.constant(identity, kind)) for _ in range(_CHAINS)]
    unrolled = count & -(_CHAINS * LANES)
    for index in loop(unrolled, step=_CHAINS * LANES):
        for chain, total in enumerate(totals):
            total.value = combine(total.value, term(index + chain * LANES, None))
    first, second, third, fourth = (total.value for total in totals)
    total = Variable(combine(combine(first, second), combine(third, fourth)))
    for index, mask in vectors(count - unrolled):
        value = term(unrolled + index, mask)
        total.value = combine(total.value, value if mask is None else select(mask, value, identity))
    return across(total.value, combine)


def _exponentiate(out: Value, x: Value, count: Value, highest: Value) -> Value:
    """Store `exp(x - highest)` and return its sum."""
    total = Variable(floats(0))
    for index, mask in vectors(count):
        y = functions.exp_negative(load(x + 4 * index, mask) - highest)
        store(out + 4 * index, y, mask)
        total.value += y if mask is None else select(mask, y, 0.0)
    return across(total.value, operator.add)


def _elements(row: Value, dtype: str = "float32") -> Callable[[Value, Value | None], Value]:
    return lambda index, mask: load(row + ITEM_BYTES[dtype] * index, mask, _vector(dtype))


def _vector(dtype: str) -> Any:
    return ir.VectorType(ELEMENTS[dtype], LANES)


def softmax() -> Any:
    def generate(block: Block) -> None:
        out, x = block.operands(2)
        for row in loop(block.rows):
            highest = fold(block.columns, _elements(x.row(row)), emit.at_least, -math.inf)
            scale = 1.0 / _exponentiate(out.row(row), x.row(row), block.columns, highest)
            for index, mask in vectors(block.columns):
                address = out.row(row) + 4 * index
                store(address, load(address, mask) * scale, mask)

    return block_function(generate)


def log_softmax() -> Any:
    def one_row(out: Value, x: Value, count: Value) -> None:
        element = _elements(x)
        highest = fold(count, element, emit.at_least, -math.inf)
        # A maximum's term is exactly 1. Summing those apart keeps the digits of a tiny rest.
        peaks, rest = Variable(floats(0)), Variable(floats(0))
        for index, mask in vectors(count):
            shifted = element(index, mask) - highest
            shifted = shifted if mask is None else select(mask, shifted, -math.inf)
            peaks.value = select(shifted.equals(0), peaks.value + 1.0, peaks.value)
            rest.value += select(shifted.equals(0), 0.0, functions.exp_negative(shifted))
        others = across(peaks.value, operator.add) - 1.0 + across(rest.value, operator.add)
        logarithm = doubles.log1p(others)
        for index, mask in vectors(count):
            store(out + 4 * index, element(index, mask) - highest - logarithm, mask)

    def generate(block: Block) -> None:
        out, x = block.operands(2)
        for row in loop(block.rows):
            one_row(out.row(row), x.row(row), block.columns)

    return block_function(generate)


def normalize(centred: bool) -> Any:
    """Layer normalisation, or RMS if not `centred`. Operands: output, x, scale, bias, epsilon."""

    def generate(block: Block) -> None:
        out, x, scale, bias = block.operands(4)
        epsilon = emit.splat_bits(block.setting(4))
        count = emit.splat(block.columns.convert("sitofp", emit.F32))

        def deviations(row: Value, mean: Value) -> Callable[[Value, Value | None], Value]:
            element = _elements(x.row(row))
            return (lambda index, mask: element(index, mask) - mean) if centred else element

        def factor_of(row: Value, mean: Value) -> Value:
            def square(index: Value, mask: Value | None) -> Value:
                deviation = deviations(row, mean)(index, mask)
                return deviation * deviation

            variance = fold(block.columns, square, operator.add, 0.0) / count
            return 1.0 / functions.builtin("sqrt", variance + epsilon)

        def write(row: Value, mean: Value, factor: Value) -> None:
            for index, mask in vectors(block.columns):
                y = deviations(row, mean)(index, mask) * factor
                y = emit.rounded("fmul", y, load(scale.address + 4 * index, mask))
                store(out.row(row) + 4 * index, y + load(bias.address + 4 * index, mask), mask)

        # Each stage waits long for its sum and division, so each works on a row of its own.
        newer_mean, older_mean, older_factor = (Variable(floats(0)) for _ in range(3))
        for row in loop(block.rows + 2):
            mean, factor = older_mean.value, older_factor.value
            older_mean.value = newer_mean.value
            if centred:
                with emit.when(row < block.rows):
                    total = fold(block.columns, _elements(x.row(row)), operator.add, 0.0)
                    newer_mean.value = total / count
            with emit.when((row >= 1) & (row <= block.rows)):
                older_factor.value = factor_of(row - 1, older_mean.value)
            with emit.when(row >= 2):
                write(row - 2, mean, factor)

    return block_function(generate)


def _reduction(kind: str, dtype: str) -> tuple[Combine, float]:
    """Among integers, the extremes of the type stand in for infinities."""
    combine, identity = REDUCTIONS[kind]
    if "float" in dtype:
        return combine, identity
    limit = 2 ** (8 * ITEM_BYTES[dtype] - 1)
    return combine, min(max(identity, -limit), limit - 1)


def _divided(total: Value, divisor: Value) -> Value:
    return total / divisor if total.type == divisor.type else total


def reduce_along(kind: str, dtype: str) -> Any:
    """One result for each row. Operands: output, x, a divisor for float32."""
    combine, identity = _reduction(kind, dtype)

    def generate(block: Block) -> None:
        out, x = block.operands(2)
        divisor = emit.splat_bits(block.setting(2))
        for row in loop(block.rows):
            element = _elements(x.row(row), dtype)
            total = fold(block.columns, element, combine, identity, _vector(dtype))
            store(out.row(row), emit.first_lane(_divided(total, divisor)))

    return block_function(generate)


def reduce_down(kind: str, dtype: str) -> Any:
    """One result for each column. Operands: output, x, a divisor for float32."""
    (combine, identity), item = _reduction(kind, dtype), ITEM_BYTES[dtype]

    def generate(block: Block) -> None:
        out, x = block.operands(2)
        divisor, total = emit.splat_bits(block.setting(2)), _elements(out.address, dtype)

        def absorb(first: Value, count: int) -> None:
            for index, mask in vectors(block.columns):
                values = [_elements(x.row(first + i), dtype)(index, mask) for i in range(count)]
                while len(values) > 1:
                    values = list(map(combine, values[::2], values[1::2]))
                store(out.address + item * index, combine(total(index, mask), values[0]), mask)

        for index, mask in vectors(block.columns):
            store(out.address + item * index, emit.constant(identity, _vector(dtype)), mask)
        grouped = block.rows & -_ROWS_AT_ONCE
        for row in loop(grouped, step=_ROWS_AT_ONCE):
            absorb(row, _ROWS_AT_ONCE)
        for row in loop(block.rows, start=grouped):
            absorb(row, 1)
        for index, mask in vectors(block.columns):
            store(out.address + item * index, _divided(total(index, mask), divisor), mask)

    return block_function(generate)
