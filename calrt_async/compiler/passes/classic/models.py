"""Linear models and tree ensembles: raw scores, and then their labels and transforms."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from calrt_async.compiler.classic_ops import WalkForest
from calrt_async.compiler.draft import Editor
from calrt_async.compiler.passes.classic.forest_tables import lay_out
from calrt_async.compiler.passes.classic.parts import Rules, converted, emit
from calrt_async.compiler.passes.classic.scores import (
    affine,
    as_rows,
    best_label,
    both_sides,
    transformed,
)
from calrt_async.core.dtypes import FLOAT32, FLOATS, HALVES, NUMBERS
from calrt_async.kernels.classic import NUMBER_TYPES
from calrt_async.ops import elementwise as math
from calrt_async.ops.ml import linear, trees
from calrt_async.ops.ml.scores import TRANSFORMS

_FLOAT64 = np.dtype(np.float64)


def _classify(
    edit: Editor, scores: str, labels: np.ndarray, transform: str, *, is_probability: bool = False
) -> Sequence[str]:
    """As `ops.ml.scores.classify`."""
    scope = edit.scope
    if scope.shape(scores) == (None, 1) and len(labels) == 2:
        scores = both_sides(edit, scores)
        if is_probability:
            scores = edit.emit(math.Add(), scores, scope.constant([1, 0], FLOAT32), like=scores)
    return best_label(edit, scores, labels), transformed(edit, scores, transform)


def _linear_scores(edit: Editor, op: Any, x: str, allowed: Sequence[int]) -> str | None:
    """None leaves it to the operator, which also says what is wrong with a model."""
    scope, count = edit.scope, len(op.coefficients)
    declared = (scope.shape(x) or (None,))[-1]
    fitting = [
        columns
        for columns in allowed
        if count >= columns > 0 and not count % columns and len(op.intercepts) in (0, columns)
        if not isinstance(declared, int) or declared * columns == count
    ]
    if len(fitting) != 1 or op.post_transform not in TRANSFORMS or not scope.has_dtype(x, *NUMBERS):
        return None
    weights = np.array(op.coefficients, FLOAT32).reshape(fitting[0], -1).T
    x = as_rows(edit, converted(edit, x, FLOAT32), len(weights))
    return affine(edit, x, weights, op.intercepts)


def _linear_regressor(edit: Editor, op: linear.LinearRegressor, x: str) -> str | None:
    scores = _linear_scores(edit, op, x, (op.targets,))
    return scores and transformed(edit, scores, op.post_transform)


def _linear_classifier(edit: Editor, op: linear.LinearClassifier, x: str) -> Sequence[str] | None:
    scores = _linear_scores(edit, op, x, op.possible_columns)
    return scores and _classify(edit, scores, op.labels, op.post_transform)


def _forest_scores(edit: Editor, op: Any, x: str, base: np.ndarray, result: np.dtype) -> str | None:
    scope, forest = edit.scope, op.forest
    if not scope.has_dtype(x, *NUMBERS):
        return None
    tables = lay_out(forest, may_scan=scope.has_dtype(x, FLOAT32, *HALVES))
    if tables is None:
        return None
    if not scope.has_dtype(x, *NUMBER_TYPES):
        x = converted(edit, x, FLOAT32 if scope.has_dtype(x, *HALVES) else _FLOAT64)
    walk = WalkForest(
        source=np.dtype(scope.dtype(x)),
        result=result,
        features=int(forest.features.max(initial=-1)) + 1,
        combine={"MIN": "min", "MAX": "max"}.get(forest.aggregate, "sum"),
        divisor=len(forest.roots) if forest.aggregate == "AVERAGE" else 1,
        visits=tables.visits,
        scans=tables.scans,
    )
    base = np.zeros(forest.targets) + (base if base.size else 0)
    constants = map(scope.constant, (base, *tables.arrays))
    return emit(
        edit, walk, as_rows(edit, x), *constants, dtype=result, shape=(None, forest.targets)
    )


def _tree_regressor(edit: Editor, op: trees.TreeEnsembleRegressor, x: str) -> str | None:
    scores = _forest_scores(edit, op, x, op.base, FLOAT32)
    return scores and transformed(edit, scores, op.post_transform)


def _tree_classifier(
    edit: Editor, op: trees.TreeEnsembleClassifier, x: str
) -> Sequence[str] | None:
    scores = _forest_scores(edit, op, x, op.base, FLOAT32)
    return scores and _classify(
        edit, scores, op.labels, op.post_transform, is_probability=op.scores_probability
    )


def _tree_ensemble(edit: Editor, op: trees.TreeEnsemble, x: str) -> str | None:
    dtype = np.dtype(edit.scope.dtype(x))
    if dtype not in FLOATS:
        return None
    scores = _forest_scores(edit, op, x, np.empty(0), FLOAT32 if dtype in HALVES else dtype)
    transform = list(TRANSFORMS)[op.post_transform]
    return scores and converted(edit, transformed(edit, scores, transform), dtype)


RULES: Rules = {
    linear.LinearClassifier: _linear_classifier,
    linear.LinearRegressor: _linear_regressor,
    trees.TreeEnsemble: _tree_ensemble,
    trees.TreeEnsembleClassifier: _tree_classifier,
    trees.TreeEnsembleRegressor: _tree_regressor,
}
