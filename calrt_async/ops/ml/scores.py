"""What classifiers and regressors share: their input, and turning raw scores into results."""

from collections.abc import Callable
from statistics import NormalDist
from typing import Final

import numpy as np

from calrt_async.core import dtypes
from calrt_async.core.tensors import TensorType
from calrt_async.errors import ModelError
from calrt_async.ops.base import Operator
from calrt_async.ops.checks import require_dtype, require_rank


def _softmax(scores: np.ndarray, counted: np.ndarray | bool = True) -> np.ndarray:
    powers = np.exp(scores - scores.max(axis=1, keepdims=True)) * counted
    return powers / powers.sum(axis=1, keepdims=True)


def _probit(p: float) -> float:
    return NormalDist().inv_cdf(p) if 0 < p < 1 else {0.0: -np.inf, 1.0: np.inf}.get(p, np.nan)


TRANSFORMS: Final[dict[str, Callable[[np.ndarray], np.ndarray]]] = {
    "NONE": lambda scores: scores,
    "SOFTMAX": _softmax,
    "LOGISTIC": lambda scores: 1 / (1 + np.exp(-scores)),
    "SOFTMAX_ZERO": lambda scores: _softmax(scores, scores != 0),
    "PROBIT": np.vectorize(_probit, otypes=[np.float64]),
}
"""The values of `post_transform`, in the order of their numbers."""


class Probit(Operator):
    """The one transform that no standard operator spells."""

    def infer_types(self, scores: TensorType) -> tuple[TensorType, ...]:
        return (TensorType(scores.dtype, scores.shape),)

    def compute(self, scores: np.ndarray) -> np.ndarray:
        return TRANSFORMS["PROBIT"](scores).astype(scores.dtype)


def count_rows(x: TensorType) -> int:
    """A vector is one row of features."""
    require_dtype(x, dtypes.NUMBERS)
    require_rank(x, 1, 2)
    return x.shape[0] if x.rank == 2 else 1


def label_array(strings: tuple[str, ...], integers: tuple[int, ...]) -> np.ndarray:
    if bool(strings) == bool(integers):
        raise ModelError("labels must be given either as strings or as integers")
    return np.array(strings, object) if strings else np.array(integers, np.int64)


def classifier_types(x: TensorType, labels: np.ndarray) -> tuple[TensorType, ...]:
    rows = count_rows(x)
    return TensorType(labels.dtype, (rows,)), TensorType(dtypes.FLOAT32, (rows, len(labels)))


def classify(scores: np.ndarray, labels: np.ndarray, transform: str) -> tuple[np.ndarray, ...]:
    """A single column is the margin of the second class over the first."""
    if scores.shape[1] == 1 and len(labels) == 2:
        scores = np.hstack([-scores, scores])
    return labels[scores.argmax(axis=1)], TRANSFORMS[transform](scores).astype(np.float32)
