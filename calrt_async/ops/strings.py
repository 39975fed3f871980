"""Text. A string tensor is an array of `str` objects."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, Final

import attrs
import numpy as np

from calrt_async.core import dtypes
from calrt_async.core.limits import check_size
from calrt_async.core.tensors import TensorType
from calrt_async.errors import ModelError
from calrt_async.ops.base import Operator, operator
from calrt_async.ops.checks import require_choice, require_dtype, require_rank
from calrt_async.ops.patterns import compile_re2

_CASES: Final[dict[str, Callable[[str], str]]] = {
    "NONE": str,
    "LOWER": str.lower,
    "UPPER": str.upper,
}


@operator("StringConcat", since=20)
@attrs.frozen
class StringConcat(Operator):
    # Doubling a string in a loop must meet the size limit, and only the data tells the size.
    dynamic = True

    def compute(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        _require_strings(x, y)
        check_size(np.broadcast_shapes(x.shape, y.shape), x.itemsize)
        lengths = np.vectorize(len, otypes=[np.int64])
        check_size((int((lengths(x) + lengths(y)).sum()),))
        return np.asarray(x + y, object)


@operator("StringSplit", since=20)
@attrs.frozen(kw_only=True)
class StringSplit(Operator):
    dynamic = True

    delimiter: str = ""
    maxsplit: int = -1

    def compute(self, x: np.ndarray) -> tuple[np.ndarray, ...]:
        _require_strings(x)
        pieces = [text.split(self.delimiter or None, self.maxsplit) for text in x.flat]
        counts = np.array([len(row) for row in pieces], np.int64)
        width = int(counts.max(initial=0))
        check_size((*x.shape, width), x.itemsize)
        table = np.full((x.size, width), "", object)
        for row, found in zip(table, pieces, strict=True):
            row[: len(found)] = found
        return table.reshape(*x.shape, width), counts.reshape(x.shape)


@operator("StringNormalizer", since=10)
@attrs.frozen(kw_only=True)
class StringNormalizer(Operator):
    """Letter case follows Unicode's default rules, whatever the locale."""

    dynamic = True

    case_change_action: str = "NONE"
    is_case_sensitive: int = 0
    locale: str = ""
    stopwords: tuple[str, ...] = ()

    def __attrs_post_init__(self) -> None:
        require_choice("case_change_action", self.case_change_action, tuple(_CASES))

    def compute(self, x: np.ndarray) -> np.ndarray:
        _require_strings(x)
        if x.ndim == 0 or x.shape[:-1] not in ((), (1,)):
            raise ModelError(f"the input has shape {list(x.shape)}; expected [C] or [1, C]")
        return np.array(self.normalize(x.ravel().tolist()) or [""], object, ndmin=x.ndim)

    def normalize(self, words: list[str]) -> list[str]:
        if unwanted := self._unwanted:
            words = [word for word in words if self._compared(word) not in unwanted]
        return list(map(_CASES[self.case_change_action], words))

    @cached_property
    def _unwanted(self) -> set[str]:
        return set(map(self._compared, self.stopwords))

    def _compared(self, word: str) -> str:
        return word if self.is_case_sensitive else word.lower()


@operator("RegexFullMatch", since=20)
@attrs.frozen(kw_only=True)
class RegexFullMatch(Operator):
    pattern: str = ""
    _expression: Any = attrs.field(init=False, eq=False)

    @_expression.default
    def _compile(self) -> Any:
        return compile_re2(self.pattern)

    def compute(self, x: np.ndarray) -> np.ndarray:
        _require_strings(x)
        matches = [self._expression.fullmatch(text) is not None for text in x.flat]
        return np.array(matches, bool).reshape(x.shape)


@operator("TfIdfVectorizer", since=9)
@attrs.frozen(kw_only=True)
class TfIdfVectorizer(Operator):
    max_gram_length: int
    max_skip_count: int
    min_gram_length: int
    mode: str
    ngram_counts: tuple[int, ...]
    ngram_indexes: tuple[int, ...]
    pool_int64s: tuple[int, ...] = ()
    pool_strings: tuple[str, ...] = ()
    weights: tuple[float, ...] = ()
    _columns: dict[tuple, int] = attrs.field(init=False, eq=False)

    @_columns.default
    def _index_pool(self) -> dict[tuple, int]:
        pool = self.pool_strings or self.pool_int64s
        bounds = zip(self.ngram_counts, (*self.ngram_counts[1:], len(pool)), strict=False)
        grams = [
            pool[start : start + length]
            for length, (first, stop) in enumerate(bounds, 1)
            for start in range(len(pool))[first:stop:length]
        ]
        if not grams or len(grams) != len(self.ngram_indexes) or min(self.ngram_indexes) < 0:
            raise ModelError(f"ngram_indexes must give a column to each of {len(grams)} n-grams")
        return dict(zip(grams, self.ngram_indexes, strict=True))

    def __attrs_post_init__(self) -> None:
        require_choice("mode", self.mode, ("TF", "IDF", "TFIDF"))
        check_size((self.width,), 4)
        if len(self.weights) not in (0, len(self.ngram_indexes)):
            raise ModelError(f"expected {len(self.ngram_indexes)} weights")

    @cached_property
    def width(self) -> int:
        return max(self.ngram_indexes) + 1

    def counted_grams(self) -> dict[tuple, int]:
        """The column of each n-gram whose length is asked for."""
        lengths = range(self.min_gram_length, self.max_gram_length + 1)
        return {gram: column for gram, column in self._columns.items() if len(gram) in lengths}

    def column_weights(self) -> np.ndarray:
        weights = np.ones(self.width, np.float32)
        weights[list(self.ngram_indexes)] = self.weights
        return weights

    def infer_types(self, x: TensorType) -> tuple[TensorType, ...]:
        require_dtype(x, frozenset({dtypes.STRING}) if self.pool_strings else dtypes.INDICES)
        require_rank(x, 1, 2)
        return (TensorType(dtypes.FLOAT32, (*x.shape[:-1], self.width)),)

    def compute(self, x: np.ndarray) -> np.ndarray:
        rows = np.atleast_2d(x).tolist()
        counts = np.zeros((len(rows), self.width), np.float32)
        for row, tokens in zip(counts, rows, strict=True):
            np.add.at(row, self._find_columns(tokens), 1)
        if self.mode == "IDF":
            counts = np.minimum(counts, 1)
        if self.mode != "TF" and self.weights:
            counts *= self.column_weights()
        return counts.reshape(*x.shape[:-1], self.width)

    def _find_columns(self, tokens: list[Any]) -> list[int]:
        found = []
        longest = min(self.max_gram_length, len(self.ngram_counts))
        for length in range(max(self.min_gram_length, 1), longest + 1):
            skips = min(self.max_skip_count, len(tokens)) if length > 1 else 0
            for gap in range(1, skips + 2):
                grams = zip(*(tokens[place * gap :] for place in range(length)), strict=False)
                found += [self._columns[gram] for gram in grams if gram in self._columns]
        return found


def _require_strings(*inputs: np.ndarray) -> None:
    for x in inputs:
        if x.dtype is not dtypes.STRING:
            require_dtype(TensorType.of(x), frozenset({dtypes.STRING}))
