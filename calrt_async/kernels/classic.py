"""The tables that the kernels of classic machine learning read, and their records."""

from typing import Any, Final, NamedTuple

import numpy as np

from calrt_async.kernels.target import target

NUMBER_TYPES: Final = tuple(map(np.dtype, ("float32", "float64", "int32", "int64")))
"""What these kernels read. A record's `source` is a place in this list."""

NAN_KEY: Final = 2**63 - 1

GROUP_TREES: Final = 8
"""Trees that are walked side by side, since each step of one waits for two loads."""

SCAN_VECTORS: Final = 8
DISTANCE_VECTORS: Final = 4

# A word's hash is FNV-1a, cut to 63 bits so that its order is that of an int64.
HASH_START, HASH_FACTOR, HASH_MASK = 0x4BF29CE484222325, 0x100000001B3, 2**63 - 1
STARTS_CHARACTER, CONTINUES_CHARACTER = 1, 2


def order_keys(numbers: np.ndarray) -> np.ndarray:
    """int64s in the order of the numbers. Both zeros get one key, and NaN gets the highest."""
    if numbers.dtype.kind != "f":
        return numbers.astype(np.int64)
    bits = np.where(numbers == 0, 0.0, numbers.astype(np.float64)).view(np.int64)
    return np.where(np.isnan(numbers), NAN_KEY, np.where(bits < 0, bits ^ NAN_KEY, bits))


class ForestRecord(NamedTuple):
    """A row is first turned into unsigned keys, so that every branch asks the same question.

    Is the key above my bound? If so, the walk goes on to the second of two adjacent nodes, and
    otherwise to the first. A leaf asks about key 0, which is 0, and leads to itself.
    """

    out: int
    wide_out: int
    """Whether it is float64."""
    x: int
    source: int
    row_stride: int
    column_stride: int
    rows: int
    task_rows: int
    block_rows: int
    """Whose keys and scores are in scratch memory together."""
    base: int
    """A float64 to add to each score."""
    targets: int
    divisor: int
    sources: int
    """For each key after the first: its feature, and the key that stands for NaN."""
    key_count: int
    nodes: int
    """Node `n` has its bound at word `n`, and at word `n + 2` two halves: the offset of its key,
    and the first node to go on to. A leaf's bound is where its vote for target 0 would lie."""
    groups: int
    """Each is a `TreeGroup`, followed by `GROUP_TREES` roots."""
    group_count: int
    votes: int
    """float64s. A leaf has one for each target of its group."""
    tests: int
    """The `TreeTest`s of the groups that can be scanned."""
    scans: int
    """How many those are. If any, a block is `scan_rows()` of float32."""


class TreeGroup(NamedTuple):
    depth: Any
    first_target: Any
    end_target: Any
    first_test: Any
    """Or -1, if it can only be walked."""


class TreeTest(NamedTuple):
    """Small trees are quicker to *scan*: vectors of rows meet every branch, parents first.

    A row holds the first leaf that is left to it, known by where its votes lie. The fields are
    int32, as are the keys. Each tree starts with a test whose `bound` counts the rest, and whose
    `below` is its first leaf.
    """

    key: int
    bound: int
    below: int
    above: int
    """The first leaves on either side."""


def scan_rows() -> int:
    return SCAN_VECTORS * target().lanes


class GramsRecord(NamedTuple):
    """Wave `w` counts the n-grams that skip `w` tokens at each step."""

    out: int
    columns: int
    tokens: int
    """Dense rows of int32: a token's node in the trie, or -1."""
    length: int
    rows: int
    task_rows: int
    tasks: int
    trie: int
    """A `GramNode` for each, and one more that ends the last one's children."""


class GramNode(NamedTuple):
    token: int
    """Siblings are in the order of these."""
    column: int
    """Of the n-gram that ends here, or -1."""
    first_child: int


class LexiconRecord(NamedTuple):
    kinds: int
    """For each byte, 0 if it is no part of a word. Otherwise, its place in a character."""
    least: int
    """Characters in a word."""
    entries: int
    """A `LexiconEntry` for each word, by rising hash, and one more that matches no word."""
    buckets: int
    """For each value of a hash's top bits, the first entry that has it or a higher one."""
    shift: int
    spellings: int


class LexiconEntry(NamedTuple):
    hash: int
    spelling: int
    length: int
    number: int
