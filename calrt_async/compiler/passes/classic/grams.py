"""TfIdfVectorizer as a look-up of its tokens, a walk through a trie, and a formula."""

import numpy as np

from calrt_async.compiler.classic_ops import CountGrams
from calrt_async.compiler.draft import Editor
from calrt_async.compiler.passes.classic.parts import Rules, converted, look_up
from calrt_async.core.dtypes import FLOAT32, INDICES, INT64, STRING
from calrt_async.kernels.classic import GramNode
from calrt_async.ops import elementwise as math
from calrt_async.ops.ml.tables import Table
from calrt_async.ops.strings import TfIdfVectorizer


def _tf_idf(edit: Editor, op: TfIdfVectorizer, x: str) -> str | None:
    scope, grams = edit.scope, op.counted_grams()
    if not grams or not scope.has_dtype(x, *([STRING] if op.pool_strings else INDICES)):
        return None
    tokens = list(dict.fromkeys(token for gram in grams for token in gram))
    keys = np.array(tokens, STRING if op.pool_strings else INT64)
    table = Table(keys, np.arange(len(keys), dtype=np.int32), -1)
    numbered = look_up(edit, table, converted(edit, x, keys.dtype))
    longest = max(map(len, grams))
    skipped = max(op.max_skip_count, 0) if longest > 1 else 0
    count = CountGrams(columns=op.width, longest=longest, most_skipped=skipped)
    y = edit.emit(count, numbered, scope.constant(_trie(grams, table)), dtype=FLOAT32)
    if op.mode == "IDF":
        y = edit.emit(math.Min(), y, scope.constant(1, FLOAT32), dtype=FLOAT32)
    if op.mode != "TF" and op.weights:
        y = edit.emit(math.Mul(), y, scope.constant(op.column_weights()), dtype=FLOAT32)
    return y


def _trie(grams: dict[tuple, int], table: Table) -> np.ndarray:
    """Level by level, the first of which has a node for every token."""
    count = len(table.keys)
    spelt = table.look_up(np.array([token for gram in grams for token in gram], table.keys.dtype))
    lengths = np.array([len(gram) for gram in grams])
    starts = lengths.cumsum() - lengths
    reached, going, total = spelt[starts].astype(INT64), np.arange(len(grams)), count
    edges = [np.arange(-count, 0)]  # each is `parent * count + token`
    for depth in range(1, lengths.max()):
        going = going[lengths[going] > depth]
        steps = reached[going] * count + spelt[starts[going] + depth]
        level, places = np.unique(steps, return_inverse=True)
        reached[going], total = total + places, total + len(level)
        edges.append(level)
    parents, tokens = np.divmod(np.concatenate(edges), count)
    columns = np.full(total + 1, -1)
    columns[reached] = list(grams.values())
    fields = {
        "token": np.append(tokens, -1),
        "column": columns,
        "first_child": np.searchsorted(parents, np.arange(total + 1)),
    }
    return np.stack([fields[name] for name in GramNode._fields], axis=1, dtype=INT64)


RULES: Rules = {TfIdfVectorizer: _tf_idf}
