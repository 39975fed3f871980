"""A vocabulary in which a kernel finds the words of texts."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Final, NamedTuple

import numpy as np

from calrt_async.core.tensors import address_of
from calrt_async.kernels.classic import (
    CONTINUES_CHARACTER,
    HASH_FACTOR,
    HASH_MASK,
    HASH_START,
    STARTS_CHARACTER,
    LexiconEntry,
    LexiconRecord,
)
from calrt_async.kernels.loader import kernel

NUMBER_WORDS: Final = ("keys.number_words",)


class Lexicon(NamedTuple):
    run: Callable[..., int]
    record: np.ndarray
    tables: tuple[np.ndarray, ...]
    """What the record points into."""

    def number(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """Each word's place in the vocabulary or -1, text after text, and how many each text has.

        The first array may be longer than that.
        """
        encoded = [text.encode("utf-8", "surrogatepass") for text in texts]
        content, counts = b"".join(encoded), np.array([*map(len, encoded)], np.int64)
        numbers = np.empty((len(content) + len(texts)) // 2, np.int32)
        self.run(
            address_of(self.record), content, address_of(counts), len(texts), address_of(numbers)
        )
        return numbers, counts


def make_lexicon(vocabulary: Sequence[str], members: Sequence[bool], least: int) -> Lexicon | None:
    """`members` says which bytes words are made of. None if two words have one hash."""
    encoded = [word.encode("utf-8", "surrogatepass") for word in vocabulary]
    hashes, lengths = (np.array([*map(f, encoded)], np.int64) for f in (_hash, len))
    if len(np.unique(hashes)) < len(hashes):
        return None
    columns = hashes, lengths.cumsum() - lengths, lengths, np.arange(len(hashes))
    last = LexiconEntry(hash=HASH_MASK, spelling=0, length=-1, number=-1)
    entries = np.vstack([np.stack(columns, axis=1)[np.argsort(hashes)], last], dtype=np.int64)
    bits = len(hashes).bit_length() + 1
    buckets = np.searchsorted(np.sort(hashes) >> 63 - bits, np.arange(2**bits + 1)).astype(np.int64)
    places = np.where(np.arange(256) >> 6 == 2, CONTINUES_CHARACTER, STARTS_CHARACTER)
    kinds, spellings = (places * members).astype(np.uint8), np.frombuffer(b"".join(encoded), "u1")
    record = LexiconRecord(
        kinds=address_of(kinds), least=least, entries=address_of(entries),
        buckets=address_of(buckets), shift=63 - bits, spellings=address_of(spellings),
    )  # fmt: skip
    run = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 5)(kernel(*NUMBER_WORDS))
    return Lexicon(run, np.array(record, np.int64), (kinds, entries, buckets, spellings))


def _hash(word: bytes) -> int:
    total = HASH_START
    for byte in word:
        total = (total ^ byte) * HASH_FACTOR & HASH_MASK
    return total
