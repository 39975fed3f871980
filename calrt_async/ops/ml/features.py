"""The steps of a pipeline around its model: preparing features, and naming results."""

from functools import cached_property
from typing import Any

import attrs
import numpy as np

from calrt_async.core import dtypes
from calrt_async.core.tensors import TensorType
from calrt_async.errors import InputError, ModelError
from calrt_async.ops.base import Operator, operator
from calrt_async.ops.checks import require_choice, require_dtype, require_rank
from calrt_async.ops.ml import DOMAIN
from calrt_async.ops.ml.scores import label_array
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


@operator("OneHotEncoder", domain=DOMAIN)
@attrs.frozen(kw_only=True)
class OneHotEncoder(Operator):
    cats_int64s: tuple[int, ...] = ()
    cats_strings: tuple[str, ...] = ()
    zeros: int = 1

    @cached_property
    def _categories(self) -> np.ndarray:
        return label_array(self.cats_strings, self.cats_int64s)

    def infer_types(self, x: TensorType) -> tuple[TensorType, ...]:
        require_dtype(x, {dtypes.STRING} if self.cats_strings else dtypes.NUMBERS)
        return (TensorType(dtypes.FLOAT32, (*x.shape, len(self._categories))),)

    def compute(self, x: np.ndarray) -> np.ndarray:
        hot = x.astype(self._categories.dtype)[..., None] == self._categories
        unknown = x[~hot.any(axis=-1)]
        if unknown.size and not self.zeros:
            raise InputError(f"{unknown.item(0)!r} is not a known category")
        return hot.astype(np.float32)


@operator("LabelEncoder", domain=DOMAIN, since=2)
@attrs.frozen(kw_only=True, eq=False)
class LabelEncoder(Operator):
    default_float: float = -0.0
    default_int64: int = -1
    default_string: str = "_Unused"
    default_tensor: np.ndarray | None = None
    keys_floats: tuple[float, ...] = ()
    keys_int64s: tuple[int, ...] = ()
    keys_strings: tuple[str, ...] = ()
    keys_tensor: np.ndarray | None = None
    values_floats: tuple[float, ...] = ()
    values_int64s: tuple[int, ...] = ()
    values_strings: tuple[str, ...] = ()
    values_tensor: np.ndarray | None = None

    @cached_property
    def _table(self) -> "_Table":
        keys = _given(self.keys_tensor, self.keys_floats, self.keys_strings, self.keys_int64s)
        values = _given(
            self.values_tensor, self.values_floats, self.values_strings, self.values_int64s
        )
        defaults = {"O": self.default_string, "f": self.default_float}
        default = defaults.get(values.dtype.kind, self.default_int64)
        if self.default_tensor is not None:
            default = self.default_tensor.item()
        return _Table(keys, values, default)

    def compute(self, x: np.ndarray) -> np.ndarray:
        return self._table.look_up(x)


@operator("CategoryMapper", domain=DOMAIN)
@attrs.frozen(kw_only=True)
class CategoryMapper(Operator):
    """Maps strings to integers or integers to strings, whichever it is given."""

    cats_int64s: tuple[int, ...]
    cats_strings: tuple[str, ...]
    default_int64: int = -1
    default_string: str = "_Unused"

    @cached_property
    def _tables(self) -> tuple["_Table", "_Table"]:
        strings, integers = np.array(self.cats_strings, object), np.array(self.cats_int64s)
        return (
            _Table(strings, integers, self.default_int64),
            _Table(integers, strings, self.default_string),
        )

    def compute(self, x: np.ndarray) -> np.ndarray:
        from_strings, from_integers = self._tables
        return (from_strings if x.dtype == dtypes.STRING else from_integers).look_up(x)


@operator("ZipMap", domain=DOMAIN)
@attrs.frozen(kw_only=True)
class ZipMap(Operator):
    """Gives a dictionary from label to score for each row."""

    dynamic = True

    classlabels_int64s: tuple[int, ...] = ()
    classlabels_strings: tuple[str, ...] = ()

    def compute(self, scores: np.ndarray) -> list[dict[Any, float]]:
        labels = self.classlabels_strings or self.classlabels_int64s
        if scores.ndim > 2 or scores.shape[-1:] != (len(labels),):
            raise ModelError(f"scores of shape {list(scores.shape)} have not {len(labels)} columns")
        return [dict(zip(labels, row, strict=True)) for row in np.atleast_2d(scores).tolist()]


class _Table:
    def __init__(self, keys: np.ndarray, values: np.ndarray, default: Any) -> None:
        if len(keys) != len(values):
            raise ModelError(f"there are {len(keys)} keys but {len(values)} values")
        self._entries = dict(zip(_keys(keys), values.tolist(), strict=True))
        self._key_dtype, self._value_dtype, self._default = keys.dtype, values.dtype, default

    def look_up(self, x: np.ndarray) -> np.ndarray:
        require_dtype(TensorType.of(x), {self._key_dtype})
        found = [self._entries.get(key, self._default) for key in _keys(x)]
        return np.array(found, self._value_dtype).reshape(x.shape)


def _keys(x: np.ndarray) -> list[Any]:
    """NaN differs from itself, so it is looked up as None."""
    return [key if key == key else None for key in x.ravel().tolist()]


def _given(
    tensor: np.ndarray | None,
    floats: tuple[float, ...],
    strings: tuple[str, ...],
    integers: tuple[int, ...],
) -> np.ndarray:
    if tensor is not None:
        return tensor.ravel()
    return np.array(floats, np.float32) if floats else label_array(strings, integers)


def _by_feature(values: tuple[float, ...], x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if len(values) != 1 and (len(values),) != x.shape[-1:]:
        raise ModelError(f"{len(values)} values do not fit an input of shape {list(x.shape)}")
    return np.array(values, dtype).squeeze()
