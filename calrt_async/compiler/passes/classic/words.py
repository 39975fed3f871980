"""Cuts texts into words and numbers those in one kernel, so that no word becomes a `str`."""

import attrs
import numpy as np

from calrt_async.core.dtypes import INT32, INT64
from calrt_async.core.limits import check_size
from calrt_async.kernels.words import Lexicon, make_lexicon
from calrt_async.ops.base import Operator
from calrt_async.ops.ml.tables import Table
from calrt_async.ops.tokens import Tokenizer, list_texts


@attrs.frozen(eq=False)
class NumberWords(Operator):
    """A `Tokenizer` and then a look-up. It runs on the host, as the text decides its shape."""

    dynamic = True

    lexicon: Lexicon
    padding: int

    def compute(self, x: np.ndarray) -> np.ndarray:
        numbers, counts = self.lexicon.number(list_texts(x))
        if x.size == 1:
            return numbers[: counts[0]].reshape(*x.shape, -1)
        check_size(shape := (*x.shape, int(counts.max(initial=0))), numbers.itemsize)
        y = np.full(shape, self.padding, INT32)
        y[np.arange(shape[-1], dtype=INT64) < counts.reshape(*x.shape, 1)] = numbers[: counts.sum()]
        return y


def number_words(tokenizer: Tokenizer, table: Table) -> NumberWords | None:
    """None unless tokens are simply runs of certain bytes, and the table numbers them in turn."""
    words = tokenizer.as_words()
    is_numbering = table.values.dtype == INT32 and np.array_equal(
        table.values, range(len(table.keys))
    )
    if words is None or not is_numbering or table.default != -1:
        return None
    lexicon = make_lexicon(table.keys.tolist(), words.members, words.least)
    return lexicon and NumberWords(lexicon, table.find([tokenizer.pad_value], ()).item())
