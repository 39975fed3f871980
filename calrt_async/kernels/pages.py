"""The pages in which a session's cache lies, and how a step tells kernels where they are.

A page holds `POSITIONS` consecutive positions of one row. It has a *part* for the keys, and one
for the values, of every layer. Positions past a row's end may hold anything, NaNs too.
"""

from typing import Final, NamedTuple

import numpy as np

POSITIONS: Final = 64


class RowRecord(NamedTuple):
    """One row of a step."""

    pages: int
    """An array of addresses, with enough pages for the new keys."""
    start: int
    """Where the new keys go."""
    length: int
    """How many keys queries may see, the new ones included."""


class MaskRecord(NamedTuple):
    """One row's float32 mask. Each of its lines is contiguous, and covers the row's length."""

    address: int
    heads: int
    """1, or as many as the queries have. Any other number is the kernel's to refuse."""
    head_stride: int
    query_stride: int


class Part(NamedTuple):
    offset: int
    """In bytes from the start of a page. A multiple of 64."""
    dtype: np.dtype
    groups: int
    depth: int
    holds_keys: bool

    @property
    def nbytes(self) -> int:
        return self.groups * POSITIONS * self.depth * self.dtype.itemsize

    def view(self, page: np.ndarray) -> np.ndarray:
        """This part of a page's bytes, as `[groups, POSITIONS, depth]`."""
        return np.ndarray((self.groups, POSITIONS, self.depth), self.dtype, page, self.offset)
