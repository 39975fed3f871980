"""What the operators of classic machine learning become, where no other kernel will do."""

from typing import Any

import attrs
import numpy as np

from calrt_async.compiler.internal_ops import KernelOnly
from calrt_async.core.dtypes import FLOAT32
from calrt_async.core.tensors import TensorType
from calrt_async.errors import ModelError
from calrt_async.ops.checks import require_dtype, require_rank


@attrs.frozen(kw_only=True)
class Features(KernelOnly):
    """Its input as it is, but for shapes that an operator refuses and its parts would broadcast."""

    width: int | None = None
    are_rows: bool = False
    """Whether it must be one row, or a matrix."""

    def infer_types(self, x: TensorType) -> tuple[TensorType, ...]:
        if self.are_rows:
            require_rank(x, 1, 2)
        if self.width is not None and x.shape[-1:] != (self.width,):
            raise ModelError(f"{self.width} features do not fit an input of shape {list(x.shape)}")
        return (TensorType(x.dtype, x.shape),)


@attrs.frozen(kw_only=True)
class WalkForest(KernelOnly):
    """Each row's scores. Inputs: a matrix, and the tables that `ForestRecord` describes."""

    source: np.dtype
    result: np.dtype
    features: int
    """The fewest that a row must have."""
    combine: str
    divisor: int
    visits: int
    """Of nodes and votes, at most, for one row."""
    scans: int
    """Groups of trees that have tests."""

    def infer_types(self, x: TensorType, base: TensorType, *_: Any) -> tuple[TensorType, ...]:
        require_dtype(x, (self.source,))
        if x.shape[1] < self.features:
            raise ModelError(f"the trees read feature {self.features - 1} of only {x.shape[1]}")
        return (TensorType(self.result, (x.shape[0], base.size)),)


@attrs.frozen(kw_only=True)
class LookUp(KernelOnly):
    """Inputs: numbers, rising keys as `order_keys` gives them, and values that end in a default."""

    source: np.dtype
    is_strict: bool
    """Whether a number that is not among the keys is an error."""

    def infer_types(self, x: TensorType, _: Any, values: TensorType) -> tuple[TensorType, ...]:
        require_dtype(x, (self.source,))
        return (TensorType(values.dtype, x.shape),)


@attrs.frozen(kw_only=True)
class CountGrams(KernelOnly):
    """Inputs: rows of numbered tokens, and the trie that `GramsRecord` describes."""

    columns: int
    longest: int
    most_skipped: int

    def infer_types(self, tokens: TensorType, _trie: TensorType) -> tuple[TensorType, ...]:
        require_rank(tokens, 1, 2)
        return (TensorType(FLOAT32, (*tokens.shape[:-1], self.columns)),)


@attrs.frozen
class Distances(KernelOnly):
    """Squared, from each row to `count` points. Those are the columns of a padded constant."""

    count: int

    def infer_types(self, x: TensorType, _points: TensorType) -> tuple[TensorType, ...]:
        require_dtype(x, (FLOAT32,))
        return (TensorType(FLOAT32, (x.shape[0], self.count)),)


@attrs.frozen
class Couple(KernelOnly):
    """Each class's probability, from the odds between each pair of classes."""

    classes: int

    def infer_types(self, odds: TensorType) -> tuple[TensorType, ...]:
        return (TensorType(FLOAT32, (odds.shape[0], self.classes)),)
