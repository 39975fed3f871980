"""Holding a report to limits and to a baseline. What cannot be checked does not pass."""

from collections.abc import Iterator

import attrs

from calrt_async.bench.differences import Change, changes, other_work, same_host, slowdown_text
from calrt_async.bench.report import Check, DeviceResult, Report
from calrt_async.bench.text import figure, milliseconds, percent

DEFAULT_ALLOWANCE = 0.05
EVERY_DEVICE = "all"
_ROUNDING = 1e-9
_BLIND = 2.0
"""If all of a device's intervals reach this far past the allowance, they excuse nothing."""


@attrs.frozen(kw_only=True)
class Gate:
    max_error: float | None = None
    max_p99: float | None = None
    at_rate: bool = False
    """Whether `max_p99` is for the Poisson arrivals, and not for the single stream."""
    baseline: Report | None = None
    allowance: float = DEFAULT_ALLOWANCE
    named: bool = False
    """Whether the user chose the devices, and so expects something of each."""

    @property
    def is_set(self) -> bool:
        return (self.max_error, self.max_p99, self.baseline) != (None, None, None)

    def check(self, report: Report) -> tuple[Check, ...]:
        if not self.is_set:
            return ()
        earlier = {x.label: x for x in self.baseline.results} if self.baseline else {}
        earlier = {label: x for label, x in earlier.items() if x.scenarios}
        fault = self._why_incomparable(report, earlier)
        checks = [] if fault is None else [Check(device=EVERY_DEVICE, passed=False, text=fault)]
        for result in report.results:
            before = earlier.get(result.label)
            found = list(self._within_limits(result, report, expected=before is not None))
            if self.baseline and fault is None and result.failure is None:
                found += self._against(before, result, same_host(self.baseline, report))
            checks += [Check(device=result.label, passed=ok, text=text) for ok, text in found]
        if fault is None and not self.named:
            gone = earlier.keys() - {x.label for x in report.results}
            text = "it is in the baseline, but was not measured; name the devices to leave it out"
            checks += [Check(device=label, passed=False, text=text) for label in sorted(gone)]
        nothing = Check(device=EVERY_DEVICE, passed=False, text="no device could be checked")
        return tuple(checks) or (nothing,)

    def _why_incomparable(self, report: Report, earlier: dict[str, DeviceResult]) -> str | None:
        if self.baseline is None:
            return None
        if difference := other_work(self.baseline, report):
            return f"the baseline is of {difference}"
        if earlier.keys().isdisjoint(x.label for x in report.results):
            return (
                f"no device in common with the baseline, which has {', '.join(earlier) or 'none'}"
            )
        return None

    def _within_limits(
        self, result: DeviceResult, report: Report, *, expected: bool
    ) -> Iterator[tuple[bool, str]]:
        if result.failure is not None:
            if result.has_run or self.named or expected:
                yield False, result.fault
            return
        if result.has_nan:
            yield False, "its outputs hold NaN"
        elif self.max_error is not None:
            yield _error(result, self.max_error, report.reference)
        if self.max_p99 is not None:
            yield _p99(result, self.max_p99, self.at_rate)

    def _against(
        self, before: DeviceResult | None, result: DeviceResult, same_host: bool
    ) -> Iterator[tuple[bool, str]]:
        if before is None:
            if self.named:
                yield False, "the baseline has no result for it"
            return
        found = list(changes(before, result, same_host=same_host))
        measured = [x.slowdown.interval for x in found if x.figure != "modelled"]
        blind = all(x and x.high > _BLIND * (1 + self.allowance) for x in measured)
        yield from (self._regression(change, blind) for change in found)
        yield from self._lost_work(before.device_share, result.device_share)
        old, new = before.scenario("concurrent"), result.scenario("concurrent")
        if old and new and old.concurrency != new.concurrency:
            yield False, f"the baseline's throughput is for --concurrency {old.concurrency}"
        elif not found:
            yield False, "the baseline has no figure to compare with"

    def _lost_work(self, before: float | None, after: float | None) -> Iterator[tuple[bool, str]]:
        """Work that moves to the host lowers the modelled time, and would pass as a gain."""
        if before and after is not None and after < before * (1 - self.allowance) - _ROUNDING:
            yield False, f"its share of the work fell from {percent(before)} to {percent(after)}"

    def _regression(self, change: Change, blind: bool) -> tuple[bool, str]:
        interval, most = change.slowdown.interval, 1 + self.allowance + _ROUNDING
        text = f"{change.title}: {slowdown_text(change)}"
        if (change.slowdown.value if interval is None else interval.low) > most:
            return False, f"{text}; {self.allowance * 100:g}% is allowed"
        if blind and change.slowdown.value > most:
            return False, f"{text}, which is too noisy to pass; raise --duration"
        if interval and interval.high > most:
            text += f"; over {self.allowance * 100:g}% is neither shown nor ruled out"
        return True, text


def _error(result: DeviceResult, limit: float, reference: str | None) -> tuple[bool, str]:
    error, where = result.error, f" on {result.worst_input}" if result.worst_input else ""
    if error is None or error.relative is None:
        return False, f"its error has no measure{where}: {error.mismatch if error else 'unknown'}"
    if result.label == reference and not error.relative:
        return True, "it is the reference, so its error is 0"
    passed = error.relative <= limit
    text = f"error {error.relative:.3g}{where} is {'within' if passed else 'over'} {limit:g}"
    if result.device_share is not None and result.device_share < 1:
        text += f", with {percent(result.device_share)} of the work on the device"
    return passed, text


def _p99(result: DeviceResult, limit: float, at_rate: bool) -> tuple[bool, str]:
    run = result.scenario("poisson" if at_rate else "single")
    if run is None:
        return False, "its p99 was not measured"
    load = f"at {figure(run.offered_rate)} a second" if at_rate else "of a single stream"
    if run.unfinished:
        return False, f"it is overloaded {load}: {run.unfinished:,} requests were given up"
    passed = run.latency.p99 <= limit
    text = f"p99 {load} is {milliseconds(run.latency.p99)} ms"
    if interval := run.intervals.get("p99"):
        text += f" ({milliseconds(interval.low)} to {milliseconds(interval.high)})"
    return passed, f"{text}, {'within' if passed else 'over'} {limit * 1e3:g} ms"
