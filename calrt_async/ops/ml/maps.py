"""Operators between tensors and maps, which are dictionaries at run time."""

from collections.abc import Callable
from functools import cache, cached_property
from itertools import repeat
from typing import Any, Final

import attrs
import numpy as np

from calrt_async.core import dtypes
from calrt_async.core.limits import check_size
from calrt_async.core.tensors import Map
from calrt_async.errors import InputError, ModelError
from calrt_async.ops.base import Operator, operator
from calrt_async.ops.cast import cast
from calrt_async.ops.checks import require_at_least, require_choice
from calrt_async.ops.ml import DOMAIN
from calrt_async.ops.ml.scores import label_array

_LONGEST_DISPLAY: Final = 15  # Python builds a longer one item by item
_CASTS: Final[dict[str, np.dtype]] = {
    "TO_FLOAT": dtypes.FLOAT32,
    "TO_INT64": dtypes.INT64,
    "TO_STRING": dtypes.STRING,
}


@operator("ZipMap", domain=DOMAIN)
@attrs.frozen(kw_only=True)
class ZipMap(Operator):
    """Gives a dictionary from label to score for each row."""

    dynamic = True

    classlabels_int64s: tuple[int, ...] = ()
    classlabels_strings: tuple[str, ...] = ()

    def compute(self, scores: np.ndarray) -> list[dict[Any, float]]:
        labels, shape = self.classlabels_strings or self.classlabels_int64s, scores.shape
        if len(shape) > 2 or shape[-1:] != (len(labels),) or not labels:
            raise ModelError(f"scores of shape {list(shape)} have not {len(labels)} columns")
        return self._zipper(scores if len(shape) == 2 else scores[None])

    @cached_property
    def _zipper(self) -> Callable[[np.ndarray], list[dict[Any, float]]]:
        labels = self.classlabels_strings or self.classlabels_int64s
        if len(labels) > _LONGEST_DISPLAY:
            return lambda x: [*map(dict, map(zip, repeat(labels), x.tolist()))]
        return _display(len(labels))(*labels)


@operator("DictVectorizer", domain=DOMAIN)
@attrs.frozen(kw_only=True)
class DictVectorizer(Operator):
    """Gives one row. Keys outside the vocabulary are passed over, as scikit-learn does."""

    dynamic = True

    int64_vocabulary: tuple[int, ...] = ()
    string_vocabulary: tuple[str, ...] = ()

    @cached_property
    def _vocabulary(self) -> np.ndarray:
        return label_array(self.string_vocabulary, self.int64_vocabulary)

    @cached_property
    def _columns(self) -> dict[Any, list[int]]:
        columns: dict[Any, list[int]] = {}
        for column, key in enumerate(self._vocabulary.tolist()):
            columns.setdefault(key, []).append(column)
        return columns

    def compute(self, x: Map) -> np.ndarray:
        _require_map(x, self._vocabulary.dtype)
        y, columns = _blank_row(len(self._vocabulary), x.value_dtype, ""), self._columns
        for key, value in x.items():
            for column in columns.get(key, ()):
                y[0, column] = value
        return y


@operator("CastMap", domain=DOMAIN)
@attrs.frozen(kw_only=True)
class CastMap(Operator):
    """Gives one row: the values in the order of their keys, or each in its key's column."""

    dynamic = True

    cast_to: str = "TO_FLOAT"
    map_form: str = "DENSE"
    max_map: int = 1

    def __attrs_post_init__(self) -> None:
        require_choice("cast_to", self.cast_to, _CASTS)
        require_choice("map_form", self.map_form, ("DENSE", "SPARSE"))
        if self.map_form == "SPARSE":
            require_at_least("max_map", (self.max_map,), 1)
            check_size((self.max_map,), 8)

    def compute(self, x: Map) -> np.ndarray:
        _require_map(x, dtypes.INT64)
        keys, dtype = sorted(x), _CASTS[self.cast_to]
        values = np.array([[x[key] for key in keys]], x.value_dtype)
        if dtype.hasobject and not values.dtype.hasobject:  # with six decimals, unlike Cast
            values = np.char.mod("%f", values).astype(object)
        values = cast(values, dtype)
        if self.map_form == "DENSE":
            return values
        if keys and keys[0] < 0:
            raise InputError(f"key {keys[0]} is negative, and so has no column")
        kept, y = (
            [key for key in keys if key < self.max_map],
            _blank_row(self.max_map, dtype, "0.f"),
        )
        y[:, kept] = values[:, : len(kept)]
        return y


@cache
def _display(count: int) -> Callable[..., Any]:
    """A function from labels to one that spells out each row's dictionary.

    That takes under half as long as `dict(zip(...))`. Only `count` goes into the source.
    """
    keys, values = ([f"{letter}{index}" for index in range(count)] for letter in "kv")
    items = ", ".join(map("{}: {}".format, keys, values))
    rows = "x.tolist() if len(x) < 8 else zip(*x.T.tolist())"
    return eval(
        f"lambda {', '.join(keys)}: lambda x: [{{{items}}} for [{', '.join(values)}] in ({rows})]"
    )


def _blank_row(width: int, dtype: np.dtype, text: str) -> np.ndarray:
    return np.full((1, width), text, dtype) if dtype.hasobject else np.zeros((1, width), dtype)


def _require_map(x: Any, keys: np.dtype) -> None:
    if type(x) is not Map or x.key_dtype != keys:
        raise ModelError(f"the input must be a map from {'strings' if keys.hasobject else keys}")
