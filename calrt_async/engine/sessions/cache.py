"""A decoder's keys and values, in pages that successive states share.

No position is ever written twice: a step that would do so gets a copy of the page. So a cache never
changes, whatever becomes of the steps that start from it.
"""

import threading
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from calrt_async.core.tensors import address_of
from calrt_async.engine.sessions.storage import DeviceStorage, Lease
from calrt_async.kernels.pages import POSITIONS, Part


class Page:
    __slots__ = ("claimed", "lease")

    def __init__(self, lease: Lease, claimed: int) -> None:
        self.lease = lease
        self.claimed = claimed
        """The positions that have been written, or that a running step is to write."""


class Row(NamedTuple):
    pages: tuple[Page, ...]
    addresses: np.ndarray
    end: int

    @classmethod
    def of(cls, pages: tuple[Page, ...], end: int) -> "Row":
        return cls(pages, np.array([address_of(x.lease.data) for x in pages], np.int64), end)


class Cache(NamedTuple):
    rows: tuple[Row, ...]
    length: int
    """That of the tensors which it stands for. Past a row's own end, they hold zeros."""

    def prefix(self, positions: int) -> "Cache":
        count = _pages_for(positions)
        rows = [Row(x.pages[:count], x.addresses[:count], min(x.end, positions)) for x in self.rows]
        return Cache(tuple(rows), positions)

    def read(self, part: Part) -> np.ndarray:
        x = np.zeros((len(self.rows), part.groups, self.length, part.depth), part.dtype)
        for row, own in zip(self.rows, x, strict=True):
            for start, page in zip(range(0, row.end, POSITIONS), row.pages, strict=False):
                count = min(POSITIONS, row.end - start)
                own[:, start : start + count] = part.view(page.lease.data)[:, :count]
        return x


class Pager:
    """Makes and extends the caches of one layout."""

    def __init__(self, storage: DeviceStorage, page_bytes: int) -> None:
        self._storage, self._page_bytes = storage, page_bytes
        self._lock = threading.Lock()

    def filled(self, tensors: Mapping[Part, np.ndarray], rows: int, length: int) -> Cache:
        cache = Cache(tuple([self.extended(Row.of((), 0), 0, length) for _ in range(rows)]), length)
        for part, x in tensors.items():
            for row, own in zip(cache.rows, x, strict=True):
                for start, page in zip(range(0, length, POSITIONS), row.pages, strict=True):
                    piece = own[:, start : start + POSITIONS]
                    part.view(page.lease.data)[:, : piece.shape[1]] = piece
        return cache

    def extended(self, row: Row, start: int, count: int) -> Row:
        """The row up to `start`, which is not past its end, with room of its own for more."""
        end, (whole, used) = start + count, divmod(start, POSITIONS)
        pages = row.pages[:whole]
        if used:
            pages += (self._own(row.pages[whole], used, min(used + count, POSITIONS)),)
        for first in range(len(pages) * POSITIONS, end, POSITIONS):
            pages += (Page(self._storage.lease(self._page_bytes), min(end - first, POSITIONS)),)
        return Row(pages, row.addresses, end) if pages == row.pages else Row.of(pages, end)

    def _own(self, page: Page, start: int, end: int) -> Page:
        with self._lock:
            if page.claimed == start:
                page.claimed = end
                return page
        copy = Page(self._storage.lease(self._page_bytes), end)
        copy.lease.data[:] = page.lease.data
        return copy


def _pages_for(positions: int) -> int:
    return -(-positions // POSITIONS)
