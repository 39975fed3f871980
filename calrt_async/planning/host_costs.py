"""Rough guesses, in nanoseconds, at the calls between plans whose time their inputs foretell."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Final

import numpy as np

from calrt_async.compiler.passes.classic.words import NumberWords
from calrt_async.ops import shapes, views
from calrt_async.ops.base import Operator
from calrt_async.ops.layout import Concat
from calrt_async.ops.ml import features, maps, tables
from calrt_async.ops.patterns import PlainPattern
from calrt_async.ops.slicing import Gather, Slice
from calrt_async.ops.strings import StringNormalizer
from calrt_async.ops.tokens import MurmurHash3, Tokenizer

_CALL_NS: Final = 1500
_ITEM_NS: Final = 100  # to look up or to make one Python object
_MOVE_NS: Final = 10  # to copy a reference to one
_CASE_NS, _WORDS_NS, _TOKENS_NS = 1, 4, 20  # for each character of a text
_MOST_TEXTS: Final = 100  # which bounds their padding too

_LOOK_UPS: Final = {
    tables.CategoryMapper, tables.FirstLabelEncoder, tables.LabelEncoder, tables.Translate,
    maps.ZipMap,
}  # fmt: skip
_GATHERS: Final = {Gather, features.ArrayFeatureExtractor}
_VIEWS: Final = {views.Flatten, views.Reshape, views.Squeeze, views.Unsqueeze, Slice}


def of_conversion(op: Operator) -> Callable[[Any], float] | None:
    """For an operator that checks its one input itself, and gives a result of its own."""
    if type(op) in _LOOK_UPS:
        return lambda x: _CALL_NS + _ITEM_NS * x.size
    if type(op) is shapes.Shape:
        return lambda _: _CALL_NS
    if type(op) is maps.DictVectorizer:
        width = len(op.string_vocabulary or op.int64_vocabulary)
        return lambda x: _CALL_NS + 2 * _ITEM_NS * len(x) + width // 4
    if type(op) in (StringNormalizer, MurmurHash3):
        return lambda x: _of_texts(x, _CASE_NS)
    if type(op) is NumberWords:
        return lambda x: _of_texts(x, _WORDS_NS)
    if type(op) is Tokenizer and all(type(each) is PlainPattern for each in op.patterns):
        each = _TOKENS_NS * len(op.patterns) or _ITEM_NS
        return lambda x: _of_texts(x, each)
    return None


def is_move(op: Operator, constant: Sequence[bool]) -> bool:
    """Whether it only moves elements, and takes any input of types that it has taken once."""
    return type(op) is Concat or type(op) in _GATHERS or (type(op) in _VIEWS and all(constant[1:]))


def of_move(op: Operator, inputs: Sequence[np.ndarray]) -> float:
    sizes = [x.size for x in inputs]
    if type(op) in _GATHERS:
        data = inputs[0]
        axis = getattr(op, "axis", -1)
        sizes[0] //= max(data.shape[axis], 1) if -data.ndim <= axis < data.ndim else 1
        return _CALL_NS + _MOVE_NS * math.prod(sizes)
    return _CALL_NS + _MOVE_NS * sum(sizes)


def _of_texts(x: np.ndarray, each_character: int) -> float:
    if not x.dtype.hasobject or x.size > _MOST_TEXTS:
        return math.inf
    return _CALL_NS + 2 * _ITEM_NS * x.size + each_character * sum(map(len, x.flat))
