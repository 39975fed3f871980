"""How long the NPU takes for a plan."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Final

if TYPE_CHECKING:
    from calrt_async.backend.npu.settings import NpuSettings
    from calrt_async.backend.types import OnStep, PowerMode
    from calrt_async.planning.plan import StepInfo, Work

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
            seconds = self._known[work] = sum(map(self.step_seconds, work.steps))
        return seconds

    def step_seconds(self, step: StepInfo) -> float:
        arithmetic = step.flops / self._flops_per_second
        return self._launch + max(arithmetic, step.nbytes / self._bytes_per_second)


class Meter:
    """Adds up the modelled time of one request's plans, and gives a trace each step's part."""

    def __init__(self, roofline: Roofline, report: OnStep | None) -> None:
        self.seconds = 0.0
        self.on_step = None if report is None else self._hold
        self._roofline, self._report = roofline, report
        self._held: list[tuple[StepInfo, float, float]] = []

    def __enter__(self) -> Meter:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._report is not None:
            self._share_out(self._report, ())  # a plan that fails is not charged

    def on_work(self, work: Work) -> None:
        self.seconds += self._roofline.seconds(work)
        if self._report is not None:
            self._share_out(self._report, work.steps)

    def _share_out(self, report: OnStep, charged: Sequence[StepInfo]) -> None:
        """A step in a loop is charged once for all its trips, which share that among them."""
        cost = self._roofline.step_seconds
        due: dict[tuple[str, str], float] = defaultdict(float)
        alone = due.copy()
        for step in charged:
            due[step.name, step.kind] += cost(step)
        held, self._held = self._held, []
        for step, _, _ in held:
            alone[step.name, step.kind] += cost(step)
        for step, start, end in held:
            key = step.name, step.kind
            report(step, start, end, modelled=cost(step) * due[key] / alone[key])

    def _hold(self, step: StepInfo, start: float, end: float) -> None:
        self._held.append((step, start, end))
