"""Support vector machines as products and formulas."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from calrt_async.compiler.classic_ops import Couple, Distances
from calrt_async.compiler.draft import Editor
from calrt_async.compiler.passes.classic.parts import Rules, converted, emit
from calrt_async.compiler.passes.classic.scores import (
    affine,
    as_rows,
    best_label,
    both_sides,
    transformed,
)
from calrt_async.core.dtypes import BOOL, FLOAT32, NUMBERS
from calrt_async.core.tensors import TensorType
from calrt_async.errors import ModelError
from calrt_async.kernels.classic import DISTANCE_VECTORS
from calrt_async.kernels.target import target
from calrt_async.ops import elementwise as math
from calrt_async.ops.activations import Sigmoid
from calrt_async.ops.base import Operator
from calrt_async.ops.ml import svm

_MOST_CLASSES = 32  # since every vector gets a weight for every pair of them
_DEGREES = range(1, 9)


def _support_vectors(edit: Editor, op: Any, x: str, count: int) -> np.ndarray | None:
    """None leaves it to the operator, which also says what is wrong with a model."""
    width = len(op.support_vectors) // max(count, 1)
    try:
        op.infer_types(TensorType(FLOAT32, (1, width)))
    except ModelError:
        return None
    has_formula = op.kernel_type != "POLY" or op.kernel_params[2] in _DEGREES
    is_usual = has_formula and edit.scope.has_dtype(x, *NUMBERS)
    return np.reshape(op.support_vectors, (count, width)) if is_usual else None


def _margins(edit: Editor, op: Any, x: str, vectors: np.ndarray, weights: np.ndarray) -> str:
    """`weights` has a row for each vector, and a column for each margin."""
    gamma, offset, degree = op.kernel_params
    x = as_rows(edit, converted(edit, x, FLOAT32), vectors.shape[1])
    if op.kernel_type == "LINEAR":
        return affine(edit, x, vectors.T @ weights, op.rho)
    if op.kernel_type == "RBF":
        points = np.pad(
            vectors.T, ((0, 0), (0, -len(vectors) % (DISTANCE_VECTORS * target().lanes)))
        )
        measure, points_name = Distances(len(vectors)), edit.scope.constant(points, FLOAT32)
        y = emit(edit, measure, x, points_name, dtype=FLOAT32, shape=(None, len(vectors)))
        y = _apply(edit, math.Exp(), _apply(edit, math.Mul(), y, -gamma))
    else:
        y = _apply(edit, math.Mul(), affine(edit, x, vectors.T), gamma)
        y = _apply(edit, math.Add(), y, offset)
        if op.kernel_type == "SIGMOID":
            y = _apply(edit, math.Tanh(), y)
        else:
            y = reduce(lambda a, b: edit.emit(math.Mul(), a, b, like=a), [y] * int(degree))
    return affine(edit, y, weights, op.rho)


def _apply(edit: Editor, op: Operator, x: str, *numbers: Any, dtype: np.dtype = FLOAT32) -> str:
    constants = [edit.scope.constant(each, FLOAT32) for each in numbers]
    return edit.emit(op, x, *constants, dtype=dtype, like=x)


def _regressor(edit: Editor, op: svm.SVMRegressor, x: str) -> str | None:
    if (vectors := _support_vectors(edit, op, x, op.n_supports)) is None:
        return None
    y = _margins(edit, op, x, vectors, np.array(op.coefficients)[:, None])
    if op.one_class:
        y = _apply(edit, math.Where(), _apply(edit, math.Greater(), y, 0, dtype=BOOL), 1, -1)
    return transformed(edit, y, op.post_transform)


def _classifier(edit: Editor, op: svm.SVMClassifier, x: str) -> Sequence[str] | None:
    vectors, classes = _support_vectors(edit, op, x, sum(op.vectors_per_class)), len(op.labels)
    if vectors is None or not 2 <= classes <= _MOST_CLASSES:
        return None
    first, second = np.triu_indices(classes, 1)
    # A vector has a coefficient against each of the other classes, which leave its own out.
    against = np.reshape(op.coefficients, (classes - 1, -1)).T
    owner = np.repeat(np.arange(classes), op.vectors_per_class)[:, None]
    weights = np.where(
        owner == first, against[:, second - 1], against[:, first] * (owner == second)
    )
    margins = _margins(edit, op, x, vectors, weights)

    # The second of a pair has its vote, unless the first takes it away.
    ballots = np.eye(classes)
    wins = converted(edit, _apply(edit, math.Greater(), margins, 0, dtype=BOOL), FLOAT32)
    votes = affine(edit, wins, ballots[first] - ballots[second], range(classes))
    if op.prob_a:
        y = _apply(edit, math.Mul(), margins, np.negative(op.prob_a))
        odds = _apply(edit, Sigmoid(), _apply(edit, math.Sub(), y, op.prob_b))
        scores = emit(edit, Couple(classes), odds, dtype=FLOAT32, shape=(None, classes))
    else:
        scores = both_sides(edit, margins) if classes == 2 else margins
    return best_label(edit, votes, op.labels), transformed(edit, scores, op.post_transform)


RULES: Rules = {svm.SVMClassifier: _classifier, svm.SVMRegressor: _regressor}
