"""Linear models."""

from functools import cached_property

import attrs
import numpy as np

from calrt_async.core import dtypes
from calrt_async.core.tensors import TensorType
from calrt_async.errors import ModelError
from calrt_async.ops.base import Operator, operator
from calrt_async.ops.checks import require_choice
from calrt_async.ops.ml import DOMAIN
from calrt_async.ops.ml.scores import (
    TRANSFORMS,
    classifier_types,
    classify,
    count_rows,
    label_array,
)


@attrs.frozen(kw_only=True)
class _Linear(Operator):
    coefficients: tuple[float, ...]
    intercepts: tuple[float, ...] = ()
    post_transform: str = "NONE"

    @cached_property
    def _weights(self) -> np.ndarray:
        return np.array(self.coefficients, np.float32)

    def _check_columns(self, x: TensorType, allowed: tuple[int, ...]) -> None:
        require_choice("post_transform", self.post_transform, TRANSFORMS)
        count_rows(x)
        columns, excess = divmod(len(self.coefficients), max(x.shape[-1], 1))
        if (
            excess
            or not columns
            or columns not in allowed
            or len(self.intercepts) not in (0, columns)
        ):
            raise ModelError(
                f"{len(self.coefficients)} coefficients and {len(self.intercepts)} intercepts "
                f"do not fit {x.shape[-1]} features and {allowed[0]} outputs"
            )

    def _scores(self, x: np.ndarray) -> np.ndarray:
        scores = np.atleast_2d(x).astype(np.float32) @ self._weights.reshape(-1, x.shape[-1]).T
        return scores + np.array(self.intercepts or 0, np.float32)


@operator("LinearRegressor", domain=DOMAIN)
@attrs.frozen(kw_only=True)
class LinearRegressor(_Linear):
    targets: int = 1

    def infer_types(self, x: TensorType) -> tuple[TensorType, ...]:
        self._check_columns(x, (self.targets,))
        return (TensorType(dtypes.FLOAT32, (count_rows(x), self.targets)),)

    def compute(self, x: np.ndarray) -> np.ndarray:
        return TRANSFORMS[self.post_transform](self._scores(x)).astype(np.float32)


@operator("LinearClassifier", domain=DOMAIN)
@attrs.frozen(kw_only=True)
class LinearClassifier(_Linear):
    classlabels_ints: tuple[int, ...] = ()
    classlabels_strings: tuple[str, ...] = ()
    multi_class: int = 0

    @cached_property
    def labels(self) -> np.ndarray:
        return label_array(self.classlabels_strings, self.classlabels_ints)

    @property
    def possible_columns(self) -> tuple[int, ...]:
        return (2, 1) if len(self.labels) == 2 else (len(self.labels),)

    def infer_types(self, x: TensorType) -> tuple[TensorType, ...]:
        self._check_columns(x, self.possible_columns)
        return classifier_types(x, self.labels)

    def compute(self, x: np.ndarray) -> tuple[np.ndarray, ...]:
        return classify(self._scores(x), self.labels, self.post_transform)
