"""What the rules for classic machine learning share."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from calrt_async.compiler.classic_ops import LookUp
from calrt_async.compiler.draft import Editor
from calrt_async.compiler.passes.classic.words import number_words
from calrt_async.core.dtypes import ONNX_NUMBERS
from calrt_async.core.tensors import Dimension
from calrt_async.kernels.classic import NUMBER_TYPES, order_keys
from calrt_async.ops.base import Operator
from calrt_async.ops.cast import Cast
from calrt_async.ops.ml.tables import Table, Translate
from calrt_async.ops.tokens import Tokenizer
from calrt_async.ops.views import Flatten, Reshape, Squeeze, Unsqueeze

Rules = dict[type[Operator], Callable[..., str | Sequence[str] | None]]
"""Each takes the editor, the operator and its inputs, whose dtypes are known."""

_SPARSEST = 16  # places for a key, up to which gaps are filled so that the kernel need not search


def emit(
    edit: Editor, op: Operator, *inputs: str, dtype: Any, shape: tuple[Dimension, ...] | None
) -> str:
    return edit.emit(op, *inputs, like=edit.scope.declare(np.dtype(dtype), shape))


def converted(edit: Editor, x: str, dtype: np.dtype) -> str:
    if edit.scope.has_dtype(x, dtype):
        return x
    return edit.emit(Cast(to=ONNX_NUMBERS[dtype]), x, dtype=dtype, like=x)


def look_up(edit: Editor, table: Table, x: str) -> str:
    """By a kernel if there are numbers on both sides, and otherwise on the host."""
    scope, keys, values = edit.scope, table.keys, table.values
    is_native = keys.dtype in NUMBER_TYPES and values.dtype in NUMBER_TYPES and keys.size
    if not (is_native and scope.has_dtype(x, keys.dtype)):
        return _translate(edit, table, x)
    # Backwards, since the last of equal keys counts.
    rising, places = np.unique(order_keys(keys)[::-1], return_index=True)
    default = np.array([0 if table.is_strict else table.default], values.dtype)
    values, span = values[::-1][places], int(rising[-1]) - int(rising[0]) + 1
    if not table.is_strict and span <= _SPARSEST * len(rising):
        filled = default.repeat(span)
        filled[rising - rising[0]] = values
        rising, values = rising[0] + np.arange(span), filled
    found = scope.constant(np.concatenate([values, default]))
    op = LookUp(source=keys.dtype, is_strict=table.is_strict)
    return edit.emit(op, x, scope.constant(rising), found, dtype=values.dtype, like=x)


def _translate(edit: Editor, table: Table, x: str, *, reshapes: int = 4) -> str:
    """As early as can be, since a plan reshapes numbers for nothing."""
    dtype = table.values.dtype
    if not dtype.hasobject:
        if reshapes and (view := edit.made_by(x, Flatten, Reshape, Squeeze, Unsqueeze, uses=1)):
            numbers = _translate(edit, table, view.inputs[0], reshapes=reshapes - 1)
            return edit.emit(view.op, numbers, *view.inputs[1:], dtype=dtype, like=x)
        cut = edit.made_by(x, Tokenizer, uses=1)
        if cut and (op := number_words(cast(Tokenizer, cut.op), table)):
            return edit.emit(op, *cut.inputs, dtype=dtype, like=x)
    return edit.emit(Translate(table), x, dtype=dtype, like=x)
