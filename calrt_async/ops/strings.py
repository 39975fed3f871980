"""Text. A string tensor is an array of `str` objects."""

from collections.abc import Callable
from typing import Any, Final

import attrs
import numpy as np

from calrt_async.core import dtypes
from calrt_async.core.limits import check_size
from calrt_async.core.tensors import TensorType
from calrt_async.errors import ModelError
from calrt_async.ops.base import Operator, operator
from calrt_async.ops.checks import require_choice, require_dtype, require_rank
from calrt_async.ops.extras import import_extra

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
        compared = _CASES["NONE" if self.is_case_sensitive else "LOWER"]
        unwanted = set(map(compared, self.stopwords))
        change = _CASES[self.case_change_action]
        kept = [change(word) for word in x.flat if compared(word) not in unwanted]
        return np.array(kept or [""], object, ndmin=x.ndim)


@operator("RegexFullMatch", since=20)
@attrs.frozen(kw_only=True)
class RegexFullMatch(Operator):
    """Uses RE2, as specified. Python's own engine can backtrack for ever, holding the GIL."""

    pattern: str = ""
    _expression: Any = attrs.field(init=False, eq=False)

    @_expression.default
    def _compile(self) -> Any:
        re2 = import_extra("re2")
        options = re2.Options()
        options.log_errors = False
        try:
            return re2.compile(self.pattern, options)
        except re2.error as error:
            raise ModelError(f"{self.pattern!r} is not an RE2 pattern: {error}") from error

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

    def infer_types(self, x: TensorType) -> tuple[TensorType, ...]:
        require_choice("mode", self.mode, ("TF", "IDF", "TFIDF"))
        require_dtype(x, frozenset({dtypes.STRING}) if self.pool_strings else dtypes.INDICES)
        require_rank(x, 1, 2)
        if len(self.weights) not in (0, len(self.ngram_indexes)):
            raise ModelError(f"expected {len(self.ngram_indexes)} weights")
        return (TensorType(dtypes.FLOAT32, (*x.shape[:-1], max(self.ngram_indexes) + 1)),)

    def compute(self, x: np.ndarray) -> np.ndarray:
        rows = np.atleast_2d(x).tolist()
        counts = np.zeros((len(rows), max(self.ngram_indexes) + 1), np.float32)
        for row, tokens in zip(counts, rows, strict=True):
            np.add.at(row, self._find_columns(tokens), 1)
        if self.mode == "IDF":
            counts = np.minimum(counts, 1)
        if self.mode != "TF" and self.weights:
            counts[:, self.ngram_indexes] *= np.array(self.weights, np.float32)
        return counts.reshape(*x.shape[:-1], counts.shape[1])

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
        require_dtype(TensorType.of(x), frozenset({dtypes.STRING}))
