"""The controls that an application reaches as `device.simulator`."""

import math

from calrt_async.backend.faults import Fault
from calrt_async.backend.npu.ledger import SimulatorStats
from calrt_async.backend.npu.simulated_device import LOOSE_CONNECTOR, PULLED_OUT, SimulatedDevice
from calrt_async.core.arguments import real_number, whole_number


class Simulator:
    """Makes a simulated device fail, and says what it has done. Any thread may call it.

    A scripted fault lets `after` of its chances pass and then strikes `times` in a row;
    `times=None` lasts until `clear_faults`.
    """

    def __init__(self, npu: SimulatedDevice) -> None:
        self._device = npu
        self._faults = npu.faults

    @property
    def plugged(self) -> bool:
        return self._device.is_plugged()

    def unplug(self, *, after: int | None = None) -> None:
        """Pull the device out now, or during the request that follows `after` more of them."""
        if after is None:
            self._device.unplug()
        else:
            _script(self._faults.unplug, after, 1, PULLED_OUT)

    def replug(self) -> None:
        """Put the device back, empty. Loaded models configure themselves again; buffers do not."""
        self._device.replug()

    def stall(self, seconds: float = math.inf, *, times: int | None = 1, after: int = 0) -> None:
        """Make requests hang. One that would outlast the watchdog fails with `DeviceError`."""
        _script(self._faults.stall, after, times, real_number("seconds", seconds))

    def corrupt(self, *, times: int | None = 1, after: int = 0) -> None:
        """Damage bursts on the link. Each is sent again, until the retries run out."""
        _script(self._faults.corrupt, after, times)

    def exhaust_memory(self, *, times: int | None = 1, after: int = 0) -> None:
        """Make requests, loads and allocations fail with `DeviceMemoryError`."""
        _script(self._faults.exhaust_memory, after, times)

    def randomize(
        self,
        *,
        seed: int = 0,
        unplug: float = 0.0,
        stall: float = 0.0,
        corrupt: float = 0.0,
        exhaust_memory: float = 0.0,
        stall_seconds: float = math.inf,
    ) -> None:
        """Give each kind of fault a probability per chance, in place of any that it had.

        A random unplug is a loose connector: the device comes straight back, empty.
        """
        seed = whole_number("seed", seed, least=-math.inf)
        severities = {
            "unplug": LOOSE_CONNECTOR,
            "stall": real_number("stall_seconds", stall_seconds),
        }
        rates = {
            "unplug": real_number("unplug", unplug, most=1),
            "stall": real_number("stall", stall, most=1),
            "corrupt": real_number("corrupt", corrupt, most=1),
            "exhaust_memory": real_number("exhaust_memory", exhaust_memory, most=1),
        }
        for kind, fault in self._faults.by_name().items():
            # Devices that are given the same seed must not all fail in step.
            own_seed = f"{seed} {self._device.name} {kind}"
            fault.randomize(rates[kind], seed=own_seed, severity=severities.get(kind, 1.0))

    def clear_faults(self) -> None:
        """Forget every scripted and random fault. An unplugged device stays unplugged."""
        for fault in self._faults.by_name().values():
            fault.clear()

    def stats(self) -> SimulatorStats:
        counts = {kind: fault.count for kind, fault in self._faults.by_name().items()}
        return self._device.ledger.stats(counts)


def _script(fault: Fault, after: int, times: int | None, severity: float = 1.0) -> None:
    fault.script(
        after=whole_number("after", after, least=0),
        times=None if times is None else whole_number("times", times, least=0),
        severity=severity,
    )
