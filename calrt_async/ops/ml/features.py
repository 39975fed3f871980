"""The steps of a pipeline that prepare numeric features."""

import attrs
import numpy as np

from calrt_async.core import dtypes
from calrt_async.core.tensors import TensorType
from calrt_async.errors import ModelError
from calrt_async.ops.base import Operator, operator
from calrt_async.ops.checks import require_choice, require_dtype, require_rank
from calrt_async.ops.ml import DOMAIN
from calrt_async.ops.slicing import require_in_range


@operator("ArrayFeatureExtractor", domain=DOMAIN)
@attrs.frozen
class ArrayFeatureExtractor(Operator):
    def infer_types(self, x: TensorType, indices: TensorType) -> tuple[TensorType, ...]:
        require_rank(x, 1)
        require_dtype(indices, dtypes.INDICES)
        return (TensorType(x.dtype, (*(x.shape[:-1] or (1,)), indices.size)),)

    def compute(self, x: np.ndarray, indices: np.ndarray) -> np.ndarray:
        require_in_range(indices, x.shape[-1])
        return np.atleast_2d(x).take(indices.ravel(), axis=-1)


@operator("Binarizer", domain=DOMAIN)
@attrs.frozen(kw_only=True)
class Binarizer(Operator):
    threshold: float = 0.0

    def compute(self, x: np.ndarray) -> np.ndarray:
        return (x > self.threshold).astype(x.dtype)


@operator("Scaler", domain=DOMAIN)
@attrs.frozen(kw_only=True)
class Scaler(Operator):
    offset: tuple[float, ...] = (0.0,)
    scale: tuple[float, ...] = (1.0,)

    def compute(self, x: np.ndarray) -> np.ndarray:
        offset, scale = (_by_feature(v, x, dtypes.FLOAT32) for v in (self.offset, self.scale))
        return ((x - offset) * scale).astype(np.float32, copy=False)


@operator("Imputer", domain=DOMAIN)
@attrs.frozen(kw_only=True)
class Imputer(Operator):
    imputed_value_floats: tuple[float, ...] = ()
    imputed_value_int64s: tuple[int, ...] = ()
    replaced_value_float: float = 0.0
    replaced_value_int64: int = 0

    def compute(self, x: np.ndarray) -> np.ndarray:
        if x.dtype in dtypes.INTEGERS:
            missing = x == self.replaced_value_int64
            return np.where(missing, _by_feature(self.imputed_value_int64s, x, x.dtype), x)
        marker = self.replaced_value_float
        missing = np.isnan(x) if np.isnan(marker) else x == marker
        return np.where(missing, _by_feature(self.imputed_value_floats, x, x.dtype), x)


@operator("Normalizer", domain=DOMAIN)
@attrs.frozen(kw_only=True)
class Normalizer(Operator):
    norm: str = "MAX"

    def check(self, x: TensorType) -> None:
        require_choice("norm", self.norm, ("MAX", "L1", "L2"))
        require_rank(x, 1, 2)

    def compute(self, x: np.ndarray) -> np.ndarray:
        x = x.astype(np.float32)
        if self.norm == "MAX":
            norms = x.max(axis=-1, keepdims=True)
        else:
            norms = np.linalg.norm(x, 1 if self.norm == "L1" else 2, axis=-1, keepdims=True)
        return np.divide(x, norms, out=x, where=norms != 0)


@operator("FeatureVectorizer", domain=DOMAIN)
@attrs.frozen(kw_only=True)
class FeatureVectorizer(Operator):
    """Joins inputs side by side, each cut or padded to its stated width."""

    inputdimensions: tuple[int, ...]

    def infer_types(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        rows = {x.shape[0] if x.rank > 1 else 1 for x in inputs}
        if len(rows) != 1 or len(inputs) != len(self.inputdimensions):
            raise ModelError(f"expected {len(self.inputdimensions)} inputs with equally many rows")
        return (TensorType(dtypes.FLOAT32, (*rows, sum(self.inputdimensions))),)

    def compute(self, *inputs: np.ndarray) -> np.ndarray:
        parts = []
        for x, width in zip(map(np.atleast_2d, inputs), self.inputdimensions, strict=True):
            part = x.reshape(len(x), np.prod(x.shape[1:]))[:, :width].astype(np.float32)
            parts.append(np.pad(part, [(0, 0), (0, width - part.shape[1])]))
        return np.hstack(parts)


def _by_feature(values: tuple[float, ...], x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if len(values) != 1 and (len(values),) != x.shape[-1:]:
        raise ModelError(f"{len(values)} values do not fit an input of shape {list(x.shape)}")
    return np.array(values, dtype).squeeze()
