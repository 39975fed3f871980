"""A device's slots and its health. The dispatcher's lock guards both."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from calrt_async.scheduler.stats import Health, Meter

if TYPE_CHECKING:
    from calrt_async.devices.open_device import OpenDevice

MAX_STRIKES = 3
"""Failures in a row that take a device out of its pools."""

FIRST_PROBE_DELAY = 0.25
LONGEST_PROBE_DELAY = 4.0
"""Seconds from one probe of a device that is out to the next. They double up to this."""


class Slots:
    def __init__(self, device: OpenDevice) -> None:
        self.device = device
        self.count = device.info.slots or device.threads
        self.taken: set[object] = set()
        """The runs that hold one."""
        self.last_started = 0.0
        self.meter = Meter()
        self.strikes = 0
        self._out_since: float | None = None
        self._next_probe = self._probe_delay = 0.0

    @property
    def load(self) -> tuple[int, float]:
        return len(self.taken), self.last_started

    @property
    def health(self) -> Health:
        return "lost" if self.device.lost else "healthy" if self._out_since is None else "out"

    def has_room(self) -> bool:
        return len(self.taken) < self.count and not (self.device.lost or self.device.suspensions)

    def is_trusted(self) -> bool:
        """Whether a request that could go elsewhere may come here: as usual, or as a probe."""
        if self._out_since is None:
            return True
        return not self.taken and time.perf_counter() >= self._next_probe

    def take(self, run: object, now: float) -> None:
        self.taken.add(run)
        self.last_started = now
        if self._out_since is not None and now >= self._next_probe:
            self._probe_delay = min(2 * self._probe_delay, LONGEST_PROBE_DELAY)
            self._next_probe = now + self._probe_delay

    def strike(self) -> bool:
        """Count a failure that is the device's own. Return whether that takes it out."""
        self.strikes += 1
        if self._out_since is not None or self.strikes < MAX_STRIKES:
            return False
        self._out_since, self._probe_delay = time.perf_counter(), FIRST_PROBE_DELAY
        self._next_probe = self._out_since + FIRST_PROBE_DELAY
        return True

    def acquit(self, started: float) -> bool:
        """Count a success of work that `started` then. Return whether that brings it back."""
        if self._out_since is not None and started < self._out_since:
            return False
        was_out, self._out_since, self.strikes = self._out_since is not None, None, 0
        return was_out
