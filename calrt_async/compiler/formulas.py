"""Element-wise operators as terms of a kernel formula, which computes in float32."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from calrt_async.compiler.internal_ops import (
    INT8,
    INT32,
    UINT8,
    Affine,
    Centre,
    Encode,
    Quotient,
    Snap,
    Total,
    Whole,
)
from calrt_async.core.dtypes import BOOL, FLOAT32, HALVES, INT64, ONNX_DTYPES
from calrt_async.kernels.formula import Formula, Term
from calrt_async.kernels.target import target
from calrt_async.ops import activations, elementwise
from calrt_async.ops.base import Operator
from calrt_async.ops.cast import Cast

FLOAT16 = np.dtype(np.float16)


class Composer:
    """Collects terms. `Symbol`s add to it as they are combined."""

    def __init__(self) -> None:
        self._terms: dict[Term, int] = {}

    def operand(self, index: int) -> "Symbol":
        return Symbol(self, ~index)

    def term(self, operation: str, *arguments: Any) -> "Symbol":
        if operation != "literal":
            arguments = tuple(self._symbol(x).index for x in arguments)
        return Symbol(self, self._terms.setdefault(Term(operation, arguments), len(self._terms)))

    def finish(self, result: "Symbol") -> Formula:
        return tuple(self._terms)[: max(result.index + 1, 0)]

    def _symbol(self, x: Any) -> "Symbol":
        return x if isinstance(x, Symbol) else self.term("literal", float(x))


def _infix(operation: str, *, swap: bool = False) -> Callable[..., "Symbol"]:
    return lambda x, y: x.composer.term(operation, *((y, x) if swap else (x, y)))


class Symbol:
    def __init__(self, composer: Composer, index: int) -> None:
        self.composer, self.index = composer, index

    __add__ = __radd__ = _infix("add")
    __mul__ = __rmul__ = _infix("mul")
    __sub__, __rsub__ = _infix("sub"), _infix("sub", swap=True)
    __truediv__, __rtruediv__ = _infix("div"), _infix("div", swap=True)
    __lt__, __gt__ = _infix("less"), _infix("less", swap=True)
    __le__, __ge__ = _infix("less_equal"), _infix("less_equal", swap=True)


def apply(operation: str, *arguments: Any) -> Symbol:
    return next(x for x in arguments if isinstance(x, Symbol)).composer.term(operation, *arguments)


def _clip(x: Symbol, low: Any, high: Any) -> Symbol:
    x = x if low is None else apply("at_least", x, low)
    return x if high is None else apply("at_most", x, high)


def _gelu(op: activations.Gelu, x: Symbol) -> Symbol:
    if op.approximate == "tanh":
        inner = x * apply("multiply_add", x * x, 0.044715, 1) * math.sqrt(2 / math.pi)
        odd = apply("tanh", inner)
    else:
        odd = apply("erf", x * math.sqrt(0.5))
    return x * apply("multiply_add", odd, 0.5, 0.5)


def _mish(_op: Operator, x: Symbol) -> Symbol:
    """tanh(log(1 + e)) is a ratio of polynomials in e."""
    e = apply("exp", apply("at_most", x, 20))
    n = e * (e + 2)
    return x * (n / (n + 2))


def _half_power(x: Symbol) -> Symbol:
    """Unlike a square root, it is +0 at -0 and infinite at minus infinity."""
    return apply("where", apply("equal", x, -math.inf), math.inf, apply("abs", apply("sqrt", x)))


def _sign(_op: Operator, x: Symbol) -> Symbol:
    return apply("where", x > 0, 1, apply("where", x < 0, -1, apply("abs", x)))


def _is_infinite(op: elementwise.IsInf, x: Symbol) -> Symbol:
    never = x > math.inf
    above = apply("equal", x, math.inf) if op.detect_positive else never
    return apply("or", above, apply("equal", x, -math.inf) if op.detect_negative else never)


def _encode(op: Encode, x: Symbol, zero: Symbol) -> Symbol:
    return apply(f"{'snap' if type(op) is Snap else 'encode'}_{op.dtype}", x, apply("float", zero))


def _named(operation: str) -> Callable[..., Symbol]:
    return lambda _, *inputs: apply(operation, *inputs)


def _chained(operation: str) -> Callable[..., Symbol]:
    return lambda _, *inputs: reduce(partial(apply, operation), inputs)


ON_FLOATS: dict[type[Operator], Callable[..., Symbol]] = {
    Affine: _named("multiply_add"),
    Quotient: lambda _, x, high, low: apply("multiply_add", x, high, x * low),
    elementwise.Add: _named("add"),
    elementwise.Sub: _named("sub"),
    elementwise.Mul: _named("mul"),
    elementwise.Div: _named("div"),
    elementwise.Neg: _named("neg"),
    elementwise.Abs: _named("abs"),
    elementwise.Sqrt: _named("sqrt"),
    elementwise.Exp: _named("exp"),
    elementwise.Log: _named("log"),
    elementwise.Log1p: _named("log1p"),
    elementwise.Sin: _named("sin"),
    elementwise.Cos: _named("cos"),
    elementwise.Sign: _sign,
    elementwise.Erf: _named("erf"),
    elementwise.Tanh: _named("tanh"),
    elementwise.Floor: _named("floor"),
    elementwise.Ceil: _named("ceil"),
    elementwise.Round: _named("round"),
    elementwise.Reciprocal: lambda _, x: 1 / x,
    elementwise.Sum: _chained("add"),
    elementwise.Mean: lambda op, *inputs: _chained("add")(op, *inputs) / len(inputs),
    elementwise.Max: _chained("maximum"),
    elementwise.Min: _chained("minimum"),
    activations.Relu: lambda _, x: _clip(x, 0, None),
    activations.Sigmoid: _named("sigmoid"),
    activations.Swish: lambda op, x: x * apply("sigmoid", x * op.alpha),
    activations.HardSigmoid: lambda op, x: _clip(x * op.alpha + op.beta, 0, 1),
    activations.HardSwish: lambda _, x: x * _clip(x * (1 / 6) + 0.5, 0, 1),
    activations.LeakyRelu: lambda op, x: apply("where", x < 0, x * op.alpha, x),
    activations.PRelu: lambda _, x, slope: apply("where", x < 0, x * slope, x),
    activations.Elu: lambda op, x: apply("where", x < 0, apply("expm1_negative", x) * op.alpha, x),
    activations.Selu: lambda op, x: (
        apply("where", x > 0, x, apply("expm1_negative", x) * op.alpha) * op.gamma
    ),
    activations.ThresholdedRelu: lambda op, x: apply("where", x > op.alpha, x, 0),
    activations.Softplus: _named("softplus"),
    activations.Softsign: lambda _, x: x / (apply("abs", x) + 1),
    activations.Gelu: _gelu,
    activations.Mish: _mish,
    activations.Clip: lambda op, x, low=None, high=None: _clip(
        x, *(op.bounds() if op.opset < 11 else (low, high))
    ),
}
TESTS: dict[type[Operator], Callable[..., Symbol]] = {
    elementwise.Less: lambda _, x, y: x < y,
    elementwise.LessOrEqual: lambda _, x, y: x <= y,
    elementwise.Greater: lambda _, x, y: x > y,
    elementwise.GreaterOrEqual: lambda _, x, y: x >= y,
    elementwise.Equal: _named("equal"),
    elementwise.IsNaN: _named("is_nan"),
    elementwise.IsInf: _is_infinite,
}
_LOGIC: dict[type[Operator], Callable[..., Symbol]] = {
    elementwise.And: _named("and"),
    elementwise.Or: _named("or"),
    elementwise.Xor: _named("xor"),
    elementwise.Not: _named("not"),
}
_POWERS: dict[float, Callable[[Symbol], Symbol]] = {
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: _half_power,
    -0.5: lambda x: 1 / _half_power(x),
    -1: lambda x: 1 / x,
}
_READABLE = (FLOAT32, INT64, INT32, INT8, UINT8, BOOL)

OPERATORS = (
    *ON_FLOATS, *TESTS, *_LOGIC, elementwise.Pow, elementwise.Where, Cast,
    Centre, Total, Encode, Snap, Whole,
)  # fmt: skip


def expression(
    op: Operator, dtypes: Sequence[np.dtype], exponent: Any = None
) -> tuple[Callable[..., Symbol], np.dtype] | None:
    """A function from input symbols to the result, and the result's dtype; None if there is none.

    `dtypes` are those of the inputs that are present. `exponent` is Pow's, if it is one constant.
    """
    kind, kinds = type(op), set(dtypes)
    for table, takes, gives in (
        (ON_FLOATS, FLOAT32, FLOAT32),
        (TESTS, FLOAT32, BOOL),
        (_LOGIC, BOOL, BOOL),
    ):
        if kind in table and kinds == {takes}:
            return partial(table[kind], op), gives
    if kind is elementwise.Pow and dtypes[0] == FLOAT32 and exponent in _POWERS:
        return (lambda x, _: _POWERS[exponent](x), FLOAT32) if dtypes[1] in _READABLE else None
    if kind is elementwise.Where and list(dtypes) == [BOOL, FLOAT32, FLOAT32]:
        return partial(apply, "where"), FLOAT32
    if kind is Centre and kinds <= set(_READABLE):
        return lambda x, zero: apply("float", x) - apply("float", zero), FLOAT32
    if kind is Total:
        return lambda x, y: apply("float", x + y), FLOAT32
    if isinstance(op, Encode) and dtypes[0] == FLOAT32 and dtypes[1] in _READABLE:
        return partial(_encode, op), FLOAT32 if kind is Snap else op.dtype
    if isinstance(op, Whole) and kinds == {FLOAT32}:
        return lambda x: x, op.dtype
    return _conversion(dtypes[0], ONNX_DTYPES.get(op.to)) if type(op) is Cast else None


def _conversion(source: np.dtype, to: Any) -> tuple[Callable[..., Symbol], np.dtype] | None:
    halves = HALVES if target().converts_halves else HALVES - {FLOAT16}
    if to == FLOAT32 and (source in _READABLE or source in halves):
        return partial(apply, "float"), FLOAT32
    if to in halves and source == FLOAT32:
        return partial(apply, to.name), to
    if to == BOOL and source in _READABLE:
        return lambda x: apply("not", apply("equal", apply("float", x), 0)), BOOL
    return None
