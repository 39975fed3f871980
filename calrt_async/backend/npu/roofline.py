"""How long the NPU takes for a plan."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Final

if TYPE_CHECKING:
    from calrt_async.backend.npu.settings import NpuSettings
    from calrt_async.backend.types import PowerMode
    from calrt_async.planning.plan import Work

CLOCK_SCALE: Final = {"balance": 0.75, "high_performance": 1.0}
LAUNCH_CYCLES: Final = 1000


class Roofline:
    """Each step takes its launch, then its arithmetic or its memory traffic, whichever is longer.

    The power mode scales the chip's clock, and leaves the DDR's alone.
    """

    def __init__(self, settings: NpuSettings, mode: PowerMode) -> None:
        self._flops_per_second = settings.tops * 1e12 * CLOCK_SCALE[mode]
        self._bytes_per_second = settings.ddr_gb_per_s * 1e9
        self._launch = LAUNCH_CYCLES / (settings.sram_mhz * 1e6 * CLOCK_SCALE[mode])
        self._known: weakref.WeakKeyDictionary[Work, float] = weakref.WeakKeyDictionary()

    def seconds(self, work: Work) -> float:
        seconds = self._known.get(work)
        if seconds is None:
            seconds = self._known[work] = sum(
                self._launch
                + max(step.flops / self._flops_per_second, step.nbytes / self._bytes_per_second)
                for step in work.steps
            )
        return seconds
