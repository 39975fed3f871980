"""Arithmetic, logic and comparisons, element by element, with numpy-style broadcasting."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any, ClassVar, TypeVar

import attrs
import numpy as np

from calrt_async.core.dtypes import (
    BOOL,
    BOOLS,
    FLOATS,
    INTEGERS,
    NARROW_FLOATS,
    NUMBERS,
    SIGNED,
    STRING,
    widen,
)
from calrt_async.core.tensors import TensorType
from calrt_async.errors import InputError
from calrt_async.ops.base import Operator, operator
from calrt_async.ops.checks import broadcast, require_choice, require_dtype, require_same_dtype


class Elementwise(Operator):
    """Each output element depends only on the input elements that broadcast to its place."""

    __slots__ = ()
    accepts: ClassVar[frozenset[np.dtype]] = FLOATS
    gives: ClassVar[np.dtype | None] = None
    """The output's type, where it is not that of the inputs."""

    def formula(self, *inputs: Any) -> Any:
        """The result, for inputs that are widened to float32 if they were shorter floats."""
        raise NotImplementedError

    def check(self, *inputs: TensorType) -> None:
        require_dtype(inputs[0], self.accepts)
        require_same_dtype(*inputs)

    def infer_types(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        dtype = inputs[0].dtype if self.gives is None else self.gives
        return (TensorType(dtype, broadcast(*[x.shape for x in inputs])),)

    def _apply(self, *inputs: np.ndarray) -> np.ndarray:
        dtype = inputs[0].dtype if self.gives is None else self.gives
        return np.asarray(self.formula(*map(widen, inputs))).astype(dtype, copy=False)


class Unary(Elementwise):
    __slots__ = ()

    def compute(self, x: np.ndarray) -> np.ndarray:
        return self._apply(x)


class Binary(Elementwise):
    __slots__ = ()

    def compute(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return self._apply(a, b)


class Variadic(Elementwise):
    __slots__ = ()

    def compute(self, first: np.ndarray, *others: np.ndarray) -> np.ndarray:
        return self._apply(first, *others)


ElementwiseT = TypeVar("ElementwiseT", bound=Elementwise)


def define(
    base: type[ElementwiseT],
    op_type: str,
    since: int,
    formula: Callable[..., Any],
    accepts: frozenset[np.dtype] = FLOATS,
    gives: np.dtype | None = None,
) -> type[ElementwiseT]:
    """The class for an operator that has no attributes."""
    members = {"__slots__": (), "accepts": accepts, "gives": gives}
    cls = type(op_type, (base,), {**members, "formula": staticmethod(formula)})
    return operator(op_type, since=since)(cls)


def erf(x: np.ndarray) -> np.ndarray:
    values = np.fromiter(map(math.erf, x.flat), np.float64, x.size)
    return values.reshape(x.shape).astype(x.dtype)


def _require_divisor(b: np.ndarray) -> None:
    if b.dtype in INTEGERS and np.count_nonzero(b) != b.size:
        raise InputError("integer division by zero")


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if a.dtype not in INTEGERS:
        return a / b
    _require_divisor(b)
    # ONNX rounds towards zero, and numpy downwards: they agree once the remainder is gone.
    return (a - np.fmod(a, b)) // b


def _sum(*inputs: np.ndarray) -> np.ndarray:
    return reduce(np.add, inputs)


Abs = define(Unary, "Abs", 6, np.abs, NUMBERS)
Neg = define(Unary, "Neg", 6, np.negative, FLOATS | SIGNED)
Sign = define(Unary, "Sign", 9, np.sign, NUMBERS)
Ceil = define(Unary, "Ceil", 6, np.ceil)
Floor = define(Unary, "Floor", 6, np.floor)
Round = define(Unary, "Round", 11, np.rint)
Reciprocal = define(Unary, "Reciprocal", 6, np.reciprocal)
Sqrt = define(Unary, "Sqrt", 6, np.sqrt)
Exp = define(Unary, "Exp", 6, np.exp)
Expm1 = define(Unary, "Expm1", 29, np.expm1)
Log = define(Unary, "Log", 6, np.log)
Log1p = define(Unary, "Log1p", 29, np.log1p)
Erf = define(Unary, "Erf", 9, erf, NUMBERS)
Sin = define(Unary, "Sin", 7, np.sin)
Cos = define(Unary, "Cos", 7, np.cos)
Tan = define(Unary, "Tan", 7, np.tan)
Asin = define(Unary, "Asin", 7, np.arcsin)
Acos = define(Unary, "Acos", 7, np.arccos)
Atan = define(Unary, "Atan", 7, np.arctan)
Sinh = define(Unary, "Sinh", 9, np.sinh)
Cosh = define(Unary, "Cosh", 9, np.cosh)
Tanh = define(Unary, "Tanh", 6, np.tanh)
Asinh = define(Unary, "Asinh", 9, np.arcsinh)
Acosh = define(Unary, "Acosh", 9, np.arccosh)
Atanh = define(Unary, "Atanh", 9, np.arctanh)
IsNaN = define(Unary, "IsNaN", 9, np.isnan, FLOATS | NARROW_FLOATS, BOOL)

Add = define(Binary, "Add", 7, np.add, NUMBERS)
Sub = define(Binary, "Sub", 7, np.subtract, NUMBERS)
Mul = define(Binary, "Mul", 7, np.multiply, NUMBERS)
Div = define(Binary, "Div", 7, _divide, NUMBERS)

Max = define(Variadic, "Max", 6, lambda *inputs: reduce(np.maximum, inputs), NUMBERS)
Min = define(Variadic, "Min", 6, lambda *inputs: reduce(np.minimum, inputs), NUMBERS)
Sum = define(Variadic, "Sum", 6, _sum)
Mean = define(Variadic, "Mean", 6, lambda *inputs: _sum(*inputs) / len(inputs))

Equal = define(Binary, "Equal", 7, np.equal, NUMBERS | {BOOL, STRING}, BOOL)
Less = define(Binary, "Less", 7, np.less, NUMBERS, BOOL)
LessOrEqual = define(Binary, "LessOrEqual", 12, np.less_equal, NUMBERS, BOOL)
Greater = define(Binary, "Greater", 7, np.greater, NUMBERS, BOOL)
GreaterOrEqual = define(Binary, "GreaterOrEqual", 12, np.greater_equal, NUMBERS, BOOL)

Not = define(Unary, "Not", 1, np.logical_not, BOOLS)
And = define(Binary, "And", 7, np.logical_and, BOOLS)
Or = define(Binary, "Or", 7, np.logical_or, BOOLS)
Xor = define(Binary, "Xor", 7, np.logical_xor, BOOLS)

BitwiseNot = define(Unary, "BitwiseNot", 18, np.invert, INTEGERS)
BitwiseAnd = define(Binary, "BitwiseAnd", 18, np.bitwise_and, INTEGERS)
BitwiseOr = define(Binary, "BitwiseOr", 18, np.bitwise_or, INTEGERS)
BitwiseXor = define(Binary, "BitwiseXor", 18, np.bitwise_xor, INTEGERS)


@operator("BitShift", since=11)
@attrs.frozen
class BitShift(Binary):
    accepts = INTEGERS
    direction: str

    def __attrs_post_init__(self) -> None:
        require_choice("direction", self.direction, ("LEFT", "RIGHT"))

    def formula(self, x: np.ndarray, amount: np.ndarray) -> np.ndarray:
        return x << amount if self.direction == "LEFT" else x >> amount


@operator("IsInf", since=10)
@attrs.frozen
class IsInf(Unary):
    accepts = FLOATS | NARROW_FLOATS
    gives = BOOL
    detect_negative: int = 1
    detect_positive: int = 1

    def formula(self, x: np.ndarray) -> np.ndarray:
        return np.isinf(x) & np.where(x < 0, bool(self.detect_negative), bool(self.detect_positive))


@operator("Mod", since=10)
@attrs.frozen
class Mod(Binary):
    accepts = NUMBERS
    fmod: int = 0

    def __attrs_post_init__(self) -> None:
        require_choice("fmod", self.fmod, (0, 1))

    def formula(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        _require_divisor(b)
        return np.fmod(a, b) if self.fmod else np.mod(a, b)


@operator("Pow", since=7)
class Pow(Binary):
    """The exponent may have another type than the base."""

    __slots__ = ()

    def check(self, *inputs: TensorType) -> None:
        for x in inputs:
            require_dtype(x, NUMBERS)

    def formula(self, base: np.ndarray, exponent: np.ndarray) -> np.ndarray:
        if base.dtype not in INTEGERS or exponent.dtype not in INTEGERS:
            return np.power(base, exponent)
        # numpy refuses negative integer powers. They round to 0 unless the base is 1 or -1.
        power = np.power(base.astype(np.uint64), np.abs(exponent).astype(np.uint64))
        return np.where((exponent < 0) & (np.abs(base) != 1), 0, power)


@operator("Where", since=9)
class Where(Elementwise):
    __slots__ = ()

    def check(self, *inputs: TensorType) -> None:
        require_dtype(inputs[0], BOOLS)
        require_same_dtype(*inputs[1:])

    def infer_types(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        return (TensorType(inputs[1].dtype, broadcast(*[x.shape for x in inputs])),)

    def compute(self, condition: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return np.where(condition, x, y)
