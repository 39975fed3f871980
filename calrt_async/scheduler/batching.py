"""Merging requests along their first axis, and splitting the results again."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

if TYPE_CHECKING:
    from calrt_async.compiler.row_independence import RowIndependence


class Unmergeable(Exception):
    """The members of this batch have to run one by one."""


@attrs.frozen
class Batching:
    max_rows: int
    max_wait: float
    independence: RowIndependence

    def classify(self, inputs: Sequence[Any]) -> tuple[Hashable | None, int]:
        """A key that mergeable requests share, or None for one that runs alone; and its rows."""
        if not all(isinstance(x, np.ndarray) and x.ndim for x in inputs):
            return None, 0
        counts = {len(x) for x in inputs}
        if len(counts) != 1 or not 0 < (rows := counts.pop()) < self.max_rows:
            return None, 0
        return tuple((x.dtype, x.shape[1:]) for x in inputs), rows

    def merge(self, requests: Sequence[Sequence[np.ndarray]]) -> list[np.ndarray]:
        if not self.independence.holds_for(requests[0]):
            raise Unmergeable
        return [np.concatenate(parts) for parts in zip(*requests, strict=True)]


def split(outputs: dict[str, Any], rows: Sequence[int]) -> list[dict[str, Any]]:
    """Each member's rows, copied so that no result keeps or reveals another's."""
    total = sum(rows)
    if any(_count_rows(y) != total for y in outputs.values()):
        raise Unmergeable
    parts, start = [], 0
    for count in rows:
        parts.append({name: y[start : start + count].copy() for name, y in outputs.items()})
        start += count
    return parts


def _count_rows(y: Any) -> int | None:
    """The only list that the proof lets through is ZipMap's, with a dictionary for each row."""
    return len(y) if isinstance(y, list) or (isinstance(y, np.ndarray) and y.ndim) else None
