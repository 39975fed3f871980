"""The steps that prepare features, as formulas, gathers and look-ups."""

import numpy as np

from calrt_async.compiler.classic_ops import Features
from calrt_async.compiler.draft import Editor
from calrt_async.compiler.passes.classic.parts import Rules, converted, emit, look_up
from calrt_async.core.dtypes import BOOL, FLOAT32, INDICES, INT64, NUMBERS, STRING
from calrt_async.kernels.classic import NUMBER_TYPES
from calrt_async.ops import elementwise as math
from calrt_async.ops.layout import Concat
from calrt_async.ops.ml import features, tables
from calrt_async.ops.reductions import ReduceL1, ReduceL2, ReduceMax
from calrt_async.ops.slicing import Gather
from calrt_async.ops.views import Reshape, Unsqueeze

_NORMS = {"MAX": ReduceMax, "L1": ReduceL1, "L2": ReduceL2}
_WHOLE_FLOATS = 1 << 24


def _fitted(edit: Editor, x: str, *lists: tuple[float, ...]) -> list[str]:
    """`x`, and constants that each hold one value, or one for each of its features."""
    for width in {len(values) for values in lists} - {1}:
        x = edit.emit(Features(width=width), x, like=x)
    return [x, *[edit.scope.constant(np.array(values, FLOAT32).squeeze()) for values in lists]]


def _scaler(edit: Editor, op: features.Scaler, x: str) -> str | None:
    if not edit.scope.has_dtype(x, FLOAT32, *INDICES):
        return None
    x, offset, scale = _fitted(edit, converted(edit, x, FLOAT32), op.offset, op.scale)
    return edit.emit(math.Mul(), edit.emit(math.Sub(), x, offset, like=x), scale, like=x)


def _imputer(edit: Editor, op: features.Imputer, x: str) -> str | None:
    if not edit.scope.has_dtype(x, FLOAT32):
        return None
    x, imputed, marker = _fitted(edit, x, op.imputed_value_floats, (op.replaced_value_float,))
    if np.isnan(op.replaced_value_float):
        missing = edit.emit(math.IsNaN(), x, dtype=BOOL, like=x)
    else:
        missing = edit.emit(math.Equal(), x, marker, dtype=BOOL, like=x)
    return edit.emit(math.Where(), missing, imputed, x, like=x)


def _binarizer(edit: Editor, op: features.Binarizer, x: str) -> str | None:
    if not edit.scope.has_dtype(x, FLOAT32):
        return None
    x, threshold = _fitted(edit, x, (op.threshold,))
    return converted(edit, edit.emit(math.Greater(), x, threshold, dtype=BOOL, like=x), FLOAT32)


def _normalizer(edit: Editor, op: features.Normalizer, x: str) -> str | None:
    if op.norm not in _NORMS or not edit.scope.has_dtype(x, *NUMBERS):
        return None
    x, shape = converted(edit, x, FLOAT32), edit.scope.shape(x)
    x, zero, one = _fitted(edit, edit.emit(Features(are_rows=True), x, like=x), (0,), (1,))
    norms = emit(edit, _NORMS[op.norm]((-1,)), x, dtype=FLOAT32, shape=shape and (*shape[:-1], 1))
    is_zero = edit.emit(math.Equal(), norms, zero, dtype=BOOL, like=norms)
    return edit.emit(math.Div(), x, edit.emit(math.Where(), is_zero, one, norms, like=norms))


def _extractor(
    edit: Editor, _op: features.ArrayFeatureExtractor, x: str, indices: str
) -> str | None:
    scope, shape = edit.scope, edit.scope.shape(x)
    if not shape or scope.has_dtype(x, STRING) or not scope.has_dtype(indices, *INDICES):
        return None
    if len(shape) == 1:
        x = emit(edit, Unsqueeze((0,)), x, dtype=scope.dtype(x), shape=(1, *shape))
    flat = scope.constant([-1], INT64)
    indices = emit(edit, Reshape(), indices, flat, dtype=scope.dtype(indices), shape=(None,))
    return edit.emit(Gather(axis=-1), x, indices, dtype=scope.dtype(x))


def _vectorizer(edit: Editor, op: features.FeatureVectorizer, *inputs: str) -> str | None:
    widths = [(edit.scope.shape(x) or ())[1:] for x in inputs]
    are_numbers = all(edit.scope.has_dtype(x, *NUMBERS) for x in inputs)
    if widths != [(width,) for width in op.inputdimensions] or not are_numbers:
        return None
    return edit.emit(Concat(axis=1), *[converted(edit, x, FLOAT32) for x in inputs], dtype=FLOAT32)


def _one_hot(edit: Editor, op: tables.OneHotEncoder, x: str) -> str | None:
    scope, count, shape = edit.scope, len(op.table.keys), edit.scope.shape(x)
    if count > _WHOLE_FLOATS or not scope.has_dtype(x, *([STRING] if op.cats_strings else NUMBERS)):
        return None
    places = look_up(edit, op.table, x if op.cats_strings else converted(edit, x, INT64))
    column, row = (None if shape is None else (*shape, size) for size in (1, count))
    places = emit(edit, Unsqueeze((-1,)), places, dtype=FLOAT32, shape=column)
    every_place = scope.constant(np.arange(count), FLOAT32)
    hot = emit(edit, math.Equal(), places, every_place, dtype=BOOL, shape=row)
    return converted(edit, hot, FLOAT32)


def _label_encoder(edit: Editor, op: tables.LabelEncoder, x: str) -> str | None:
    return look_up(edit, op.table, x) if edit.scope.has_dtype(x, *NUMBER_TYPES) else None


RULES: Rules = {
    features.ArrayFeatureExtractor: _extractor,
    features.Binarizer: _binarizer,
    features.FeatureVectorizer: _vectorizer,
    features.Imputer: _imputer,
    features.Normalizer: _normalizer,
    features.Scaler: _scaler,
    tables.LabelEncoder: _label_encoder,
    tables.OneHotEncoder: _one_hot,
}
