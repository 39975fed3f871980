"""What every simulated device has, whatever it computes with: a plug, faults and a ledger."""

from __future__ import annotations

import threading
import time
from typing import TYPE_CHECKING

import attrs

from calrt_async.backend.faults import Fault
from calrt_async.backend.npu.ledger import Ledger
from calrt_async.errors import DeviceError, DeviceLostError, DeviceMemoryError
from calrt_async.planning.plan import StepInfo

if TYPE_CHECKING:
    from calrt_async.backend.types import Host, Request

# The severities of an unplug.
LOOSE_CONNECTOR = 1.0
PULLED_OUT = 2.0


@attrs.frozen
class Faults:
    unplug: Fault = attrs.field(factory=Fault)
    stall: Fault = attrs.field(factory=Fault)
    corrupt: Fault = attrs.field(factory=Fault)
    exhaust_memory: Fault = attrs.field(factory=Fault)

    def by_name(self) -> dict[str, Fault]:
        return attrs.asdict(self, recurse=False)


class SimulatedDevice:
    """The device behind a `Simulator`. A subclass asks it at each chance for a fault.

    The modelled stages of up to `overlap` requests overlap. With `pace`, results keep to that
    clock. `watchdog` is the stall, in seconds, that becomes an error.
    """

    half_duplex = False
    """Whether uploads and downloads share one bus, from the next reset on."""

    def __init__(
        self,
        name: str,
        host: Host,
        *,
        watchdog: float,
        pace: bool = False,
        overlap: int = 1,
    ) -> None:
        self.name = name
        self.faults = Faults()
        self.power_cycle = 0
        """Changes whenever the memory is lost. Work notes it first, for `require_power`."""
        self.ledger = Ledger(overlap, half_duplex=self.half_duplex)
        self._host = host
        self._watchdog, self._pace = watchdog, pace
        self._overlap = overlap
        self._plugged = True
        self._plug_lock = threading.RLock()

    # Power and plug

    def reset(self) -> None:
        self.require_power()
        self.lose_memory(keep_peak=False)
        self.ledger = Ledger(self._overlap, half_duplex=self.half_duplex)
        for fault in self.faults.by_name().values():
            fault.count = 0

    def is_plugged(self) -> bool:
        with self._plug_lock:  # so that a loose connector is never seen half-way
            return self._plugged

    def unplug(self) -> None:
        with self._plug_lock:
            if self._plugged:
                self._plugged = False
                self.lose_memory()
                self._host.device_lost()

    def replug(self) -> None:
        with self._plug_lock:
            if not self._plugged:
                self._plugged = True
                self._host.device_returned()

    def lose_memory(self, *, keep_peak: bool = True) -> None:
        """A subclass extends this to empty its memory."""
        self.power_cycle += 1

    def require_power(self, *, since: int | None = None) -> None:
        """Raise `DeviceLostError` if the device is out, or has left the power cycle `since`."""
        if not self._plugged or since not in (None, self.power_cycle):
            raise DeviceLostError(f"{self.name} was unplugged")

    # Chances for a fault

    def admit(self, request: Request, *, since: int) -> float:
        """Raise the fault that strikes this request, or return for how long it stalls."""
        self.require_power(since=since)
        faults = self.faults
        if not (faults.unplug.armed or faults.stall.armed or faults.exhaust_memory.armed):
            return 0.0
        if severity := faults.unplug.strike():
            with self._plug_lock:
                # If the plug was pulled meanwhile, a loose connector must not put it back.
                self.require_power(since=since)
                self.unplug()
                if severity == LOOSE_CONNECTOR:
                    self.replug()
            self.require_power(since=since)
        self.admit_allocation()
        stall, watchdog = faults.stall.strike(), self._watchdog
        if stall >= watchdog:
            request.not_before = time.monotonic() + watchdog
            raise DeviceError(f"{self.name} stalled: its watchdog fired after {watchdog:g} s")
        return stall

    def admit_allocation(self) -> None:
        """Raise the fault that strikes a load or the allocation of a buffer."""
        self.require_power()
        if self.faults.exhaust_memory.strike():
            raise DeviceMemoryError(f"{self.name} is out of memory (an injected fault)")

    # Accounts

    def record_copy(self, *, nbytes: int, seconds: float, to_device: bool) -> None:
        """Count a transfer of weights, or to or from a buffer."""
        self.ledger.add_copy(nbytes, seconds, to_device)

    def record_request(
        self,
        request: Request,
        *,
        arrival: float,
        stall: float,
        nbytes: tuple[int, int],
        seconds: tuple[float, float, float],
    ) -> None:
        """Count a finished request, give it its modelled time, and hold its result back if due.

        `nbytes` went in and out, `seconds` model the upload, compute and download, and `arrival`
        is by `time.monotonic`.
        """
        upload, compute, download = seconds
        compute += stall
        if stall and request.on_step is not None:
            now = time.perf_counter()
            request.on_step(StepInfo("stall", "stall", 0, 0), now, now, modelled=stall)
        request.modelled_time = upload + compute + download
        self.ledger.add_request(*nbytes, upload, compute, download)
        if self._pace:
            request.not_before = self.ledger.pace(arrival, upload, compute, download)
        elif stall:
            request.not_before = time.monotonic() + stall
