"""Support vector machines, in the layout of libsvm."""

from functools import cached_property
from typing import Final

import attrs
import numpy as np

from calrt_async.core import dtypes
from calrt_async.core.limits import check_size
from calrt_async.core.tensors import TensorType
from calrt_async.errors import ModelError, UnsupportedError
from calrt_async.ops.base import Operator, operator
from calrt_async.ops.checks import require_at_least, require_choice
from calrt_async.ops.ml import DOMAIN
from calrt_async.ops.ml.scores import TRANSFORMS, count_rows, label_array

_LEAST_PROBABILITY: Final = 1e-7
_COUPLING_ROUNDS: Final = 100


@attrs.frozen(kw_only=True)
class _Machine(Operator):
    coefficients: tuple[float, ...]
    kernel_params: tuple[float, ...] = (0.0, 0.0, 0.0)
    kernel_type: str = "LINEAR"
    post_transform: str = "NONE"
    rho: tuple[float, ...]
    support_vectors: tuple[float, ...] = ()

    def __attrs_post_init__(self) -> None:
        require_choice("kernel_type", self.kernel_type, ("LINEAR", "POLY", "RBF", "SIGMOID"))
        require_choice("post_transform", self.post_transform, TRANSFORMS)
        if not self.support_vectors:
            raise UnsupportedError("a machine without support vectors is not implemented")

    @cached_property
    def _vectors(self) -> np.ndarray:
        return np.array(self.support_vectors)

    @cached_property
    def _weights(self) -> np.ndarray:
        return np.array(self.coefficients)

    def _check_sizes(self, x: TensorType, vectors: int, classes: int) -> None:
        check_size((count_rows(x), max(vectors, classes * classes)), 8)
        for name, items, expected in (
            ("support_vectors", self.support_vectors, vectors * x.shape[-1]),
            ("coefficients", self.coefficients, vectors * (classes - 1)),
            ("rho", self.rho, classes * (classes - 1) // 2),
            ("kernel_params", self.kernel_params, 3),
        ):
            if len(items) != expected:
                raise ModelError(f"{name} has {len(items)} values; expected {expected}")

    def _similarities(self, x: np.ndarray) -> np.ndarray:
        """The kernel between each row and each support vector."""
        rows, vectors = np.atleast_2d(x).astype(np.float64), self._vectors.reshape(-1, x.shape[-1])
        gamma, offset, degree = self.kernel_params
        dots = rows @ vectors.T
        match self.kernel_type:
            case "POLY":
                return (gamma * dots + offset) ** degree
            case "SIGMOID":
                return np.tanh(gamma * dots + offset)
            case "RBF":
                squares = np.square(rows).sum(axis=1)[:, None] + np.square(vectors).sum(axis=1)
                return np.exp(-gamma * (squares - 2 * dots))
        return dots


@operator("SVMRegressor", domain=DOMAIN)
@attrs.frozen(kw_only=True)
class SVMRegressor(_Machine):
    n_supports: int = 0
    one_class: int = 0

    def infer_types(self, x: TensorType) -> tuple[TensorType, ...]:
        self._check_sizes(x, self.n_supports, classes=2)
        return (TensorType(dtypes.FLOAT32, (count_rows(x), 1)),)

    def compute(self, x: np.ndarray) -> np.ndarray:
        y = self._similarities(x) @ self._weights[:, None] + self.rho
        y = np.where(y > 0, 1, -1) if self.one_class else y
        return TRANSFORMS[self.post_transform](y).astype(np.float32)


@operator("SVMClassifier", domain=DOMAIN)
@attrs.frozen(kw_only=True)
class SVMClassifier(_Machine):
    """Each pair of classes votes. The scores are probabilities, or else each pair's margin."""

    classlabels_ints: tuple[int, ...] = ()
    classlabels_strings: tuple[str, ...] = ()
    prob_a: tuple[float, ...] = ()
    prob_b: tuple[float, ...] = ()
    vectors_per_class: tuple[int, ...] = ()

    @cached_property
    def labels(self) -> np.ndarray:
        return label_array(self.classlabels_strings, self.classlabels_ints)

    def infer_types(self, x: TensorType) -> tuple[TensorType, ...]:
        classes, pairs, rows = len(self.labels), len(self.rho), count_rows(x)
        require_at_least("vectors_per_class", self.vectors_per_class, 0)
        self._check_sizes(x, sum(self.vectors_per_class), classes)
        if len(self.vectors_per_class) != classes:
            raise ModelError(f"vectors_per_class must have {classes} values")
        if (len(self.prob_a), len(self.prob_b)) not in ((0, 0), (pairs, pairs)):
            raise ModelError(f"prob_a and prob_b must have {pairs} values each")
        columns = classes if self.prob_a or classes == 2 else pairs
        return TensorType(self.labels.dtype, (rows,)), TensorType(dtypes.FLOAT32, (rows, columns))

    def compute(self, x: np.ndarray) -> tuple[np.ndarray, ...]:
        classes, bounds = len(self.labels), np.cumsum(self.vectors_per_class)[:-1]
        similarities = np.split(self._similarities(x), bounds, axis=1)
        weights = np.split(self._weights.reshape(classes - 1, -1), bounds, axis=1)
        # What the vectors of each class add against each of the others, which leave it out.
        shares = np.stack([k @ w.T for k, w in zip(similarities, weights, strict=True)], axis=1)
        first, second = np.triu_indices(classes, 1)
        margins = shares[:, first, second - 1] + shares[:, second, first] + self.rho

        def duels(outcomes: np.ndarray) -> np.ndarray:
            table = np.zeros((len(margins), classes, classes))
            table[:, first, second], table[:, second, first] = outcomes, 1 - outcomes
            return table

        winners = duels(margins > 0).sum(axis=2).argmax(axis=1)
        if self.prob_a:
            odds = 1 / (1 + np.exp(margins * self.prob_a + self.prob_b))
            scores = _couple(duels(odds.clip(_LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)))
        else:
            scores = np.hstack([-margins, margins]) if classes == 2 else margins
        return self.labels[winners], TRANSFORMS[self.post_transform](scores).astype(np.float32)


def _couple(beats: np.ndarray) -> np.ndarray:
    """Class probabilities from pairwise ones, by the second method of Wu, Lin and Weng (2004).

    It stops where libsvm does, a little short of the optimum, to agree with the trained model.
    """
    rows, classes, _ = beats.shape
    form = -beats * beats.mT + np.eye(classes) * np.square(beats).sum(axis=1)[:, None]
    p = np.full((rows, classes), 1 / classes)

    def residuals() -> np.ndarray:
        image = np.einsum("nij,nj->ni", form, p)
        return (p * image).sum(axis=1, keepdims=True) - image

    for _ in range(_COUPLING_ROUNDS):
        moving = np.abs(residuals()).max(axis=1) >= 0.005 / classes
        if not moving.any():
            break
        for index in range(classes):
            p[:, index] += moving * residuals()[:, index] / form[:, index, index]
            p /= p.sum(axis=1, keepdims=True)
    return p
