"""What classifiers and regressors share: their rows, and turning raw scores into results."""

from collections.abc import Sequence

import numpy as np

from calrt_async.compiler.classic_ops import Features
from calrt_async.compiler.draft import Editor
from calrt_async.compiler.passes.classic.parts import emit, look_up
from calrt_async.core.dtypes import BOOL, FLOAT32, INT64
from calrt_async.ops import elementwise as math
from calrt_async.ops.activations import Sigmoid
from calrt_async.ops.matmul import MatMul
from calrt_async.ops.ml.scores import Probit
from calrt_async.ops.ml.tables import Table
from calrt_async.ops.reductions import ArgMax
from calrt_async.ops.softmax import Softmax
from calrt_async.ops.views import Flatten


def as_rows(edit: Editor, x: str, width: int | None = None) -> str:
    x = edit.emit(Features(width=width, are_rows=True), x, like=x)
    return emit(edit, Flatten(axis=-1), x, dtype=edit.scope.dtype(x), shape=(None, width))


def transformed(edit: Editor, scores: str, transform: str) -> str:
    if transform == "SOFTMAX_ZERO":
        zero, lowest = (edit.scope.constant(x, edit.scope.dtype(scores)) for x in (0, -np.inf))
        is_zero = edit.emit(math.Equal(), scores, zero, dtype=BOOL, like=scores)
        scores = edit.emit(math.Where(), is_zero, lowest, scores, like=scores)
    if transform == "NONE":
        return scores
    op = Sigmoid() if transform == "LOGISTIC" else Probit() if transform == "PROBIT" else Softmax()
    return edit.emit(op, scores, like=scores)


def affine(edit: Editor, x: str, weights: np.ndarray, bias: Sequence[float] = ()) -> str:
    matrix = edit.scope.constant(weights, FLOAT32)
    y = emit(edit, MatMul(), x, matrix, dtype=FLOAT32, shape=(None, weights.shape[1]))
    return edit.emit(math.Add(), y, edit.scope.constant(bias, FLOAT32), like=y) if bias else y


def both_sides(edit: Editor, margins: str) -> str:
    """A column's negative, and then the column."""
    signs = edit.scope.constant([-1, 1], FLOAT32)
    return emit(edit, math.Mul(), margins, signs, dtype=FLOAT32, shape=(None, 2))


def best_label(edit: Editor, scores: str, labels: np.ndarray) -> str:
    best = emit(edit, ArgMax(axis=1, keepdims=0), scores, dtype=INT64, shape=(None,))
    places = np.arange(len(labels), dtype=INT64)
    return (
        best if np.array_equal(labels, places) else look_up(edit, Table(places, labels, None), best)
    )
