"""Element-wise operators that compute in integers or float64, as formulas of their own.

They never fuse. Planning can so still work out those that decide shapes, and all models share the
few kernels.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from calrt_async.compiler.formulas import ON_FLOATS, TESTS, Symbol, apply
from calrt_async.compiler.internal_ops import INT8, INT32, UINT8
from calrt_async.core.dtypes import BOOL, FLOAT32, INT64, ONNX_DTYPES
from calrt_async.ops import activations, elementwise
from calrt_async.ops.base import Operator
from calrt_async.ops.cast import Cast

FLOAT64 = np.dtype(np.float64)
COMPUTED = (FLOAT32, FLOAT64, INT64, INT32)
"""Kernels do arithmetic in these types."""
STORED = (*COMPUTED, INT8, UINT8, BOOL)
"""Formulas can pass values of these types on unchanged."""

_ARITHMETIC = (
    elementwise.Add, elementwise.Sub, elementwise.Mul, elementwise.Neg, elementwise.Abs,
    elementwise.Max, elementwise.Min, elementwise.Sum, activations.Clip,
)  # fmt: skip
_ORDERINGS = (
    elementwise.Less, elementwise.LessOrEqual, elementwise.Greater, elementwise.GreaterOrEqual,
)  # fmt: skip
_ON_INTEGERS: dict[type[Operator], Callable[..., Symbol]] = {
    elementwise.BitwiseAnd: lambda _, x, y: apply("and", x, y),
    elementwise.BitwiseOr: lambda _, x, y: apply("or", x, y),
    elementwise.BitwiseXor: lambda _, x, y: apply("xor", x, y),
    elementwise.BitwiseNot: lambda _, x: apply("not", x),
    elementwise.Div: lambda _, x, y: apply("quotient", x, y),
    elementwise.Mod: lambda op, x, y: apply("remainder" if op.fmod else "modulo", x, y),
}

OPERATORS = tuple(_ON_INTEGERS)
"""Those that `formulas.OPERATORS` may lack."""


def expression(
    op: Operator, dtypes: Sequence[np.dtype]
) -> tuple[Callable[..., Symbol], np.dtype] | None:
    """Like `formulas.expression`."""
    kind, dtype = type(op), dtypes[-1]
    if dtype not in STORED:
        return None
    if type(op) is Cast:
        return _conversion(dtype, ONNX_DTYPES.get(op.to))
    if kind is elementwise.Where:
        return (partial(apply, "where"), dtype) if list(dtypes) == [BOOL, dtype, dtype] else None
    if kind is elementwise.Pow or len(set(dtypes)) > 1:
        return None
    if kind is elementwise.Equal or (kind in _ORDERINGS and dtype != BOOL):
        return partial(TESTS[kind], op), BOOL
    if dtype not in COMPUTED or getattr(op, "opset", 11) < 11:
        return None
    if kind in _ARITHMETIC or (dtype == FLOAT64 and kind in (elementwise.Div, elementwise.Sqrt)):
        return partial(ON_FLOATS[kind], op), dtype
    if kind in _ON_INTEGERS and dtype.kind == "i":
        return partial(_ON_INTEGERS[kind], op), dtype
    return None


def _conversion(source: np.dtype, to: Any) -> tuple[Callable[..., Symbol], np.dtype] | None:
    if to is None or to not in STORED or (source, to) == (FLOAT64, BOOL):
        return None
    if to.kind == "f":
        return partial(apply, "double" if to == FLOAT64 else "float"), to
    if source.kind == "f":
        return partial(apply, "int64" if to == INT64 else "int32"), to
    return lambda x: x, to
