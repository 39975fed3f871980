"""What lies between the host and a simulated device."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np

from calrt_async.backend.faults import Fault
from calrt_async.errors import DeviceError


class LinkSettings(Protocol):
    @property
    def retries(self) -> int: ...


class Link:
    """A direct connection that costs no time. A transport overrides `transfer`."""

    half_duplex = False

    def __init__(self, name: str, settings: LinkSettings, corruption: Fault) -> None:
        self.name = name
        self.retries = settings.retries
        self.corruption = corruption

    def transfer(
        self,
        sources: Sequence[np.ndarray],
        targets: Sequence[np.ndarray],
        nbytes: int,
        to_device: bool,
    ) -> float:
        """Carry each source into its target, and return the modelled seconds that this took.

        A source and its target are contiguous and alike in type; `nbytes` is the size of all the
        sources. Threads call this at the same time.
        """
        if self.corruption.armed:
            self.count_replays()
        for index, source in enumerate(sources):
            targets[index][...] = source
        return 0.0

    def count_replays(self) -> int:
        """How often a burst is damaged before it arrives, where hardware replays it unseen."""
        for replays in range(self.retries + 1):
            if not self.corruption.strike():
                return replays
        raise self.failure()

    def failure(self) -> DeviceError:
        """The error for a transfer that has used up its retries."""
        return DeviceError(
            f"{self.name}: a transfer was still corrupt after {self.retries} retries"
        )

    @staticmethod
    def split(
        sources: Sequence[np.ndarray], targets: Sequence[np.ndarray], limit: int
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Cut a transfer into matching pieces of at most `limit` bytes."""
        for source, target in zip(sources, targets, strict=True):
            if source.nbytes <= limit:
                yield source, target
                continue
            source_bytes = source.reshape(-1).view(np.uint8)
            target_bytes = target.reshape(-1).view(np.uint8)
            for start in range(0, source.nbytes, limit):
                yield source_bytes[start : start + limit], target_bytes[start : start + limit]
