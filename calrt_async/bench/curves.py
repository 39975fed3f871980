"""The HTML report's curves of latency against throughput, as data. The template draws them."""

import math
from collections.abc import Callable, Iterator, Sequence

import attrs

from calrt_async.bench.report import DeviceResult, Interval, Report, ScenarioResult
from calrt_async.bench.text import figure, milliseconds

_MOST_TICKS = 7
_PADDING = 1.15


@attrs.frozen(kw_only=True)
class Point:
    rate: float
    latency: float
    """In ms, like its interval."""
    rate_interval: Interval | None
    latency_interval: Interval | None
    label: str
    hint: str


@attrs.frozen
class Line:
    name: str
    colour: int
    points: Sequence[Point]


@attrs.frozen
class Axis:
    """Logarithmic, since devices and loads differ by factors."""

    title: str
    low: float
    high: float

    @classmethod
    def around(cls, title: str, values: Sequence[float]) -> "Axis":
        return cls(title, min(values) / _PADDING, max(values) * _PADDING)

    def place(self, value: float) -> float:
        """From 0 to 1."""
        inside = min(max(value, self.low), self.high)
        return math.log(inside / self.low) / math.log(self.high / self.low)

    def ticks(self) -> list[tuple[float, str]]:
        powers = range(math.floor(math.log10(self.low)), math.floor(math.log10(self.high)) + 1)
        for steps in ((1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 8), (1, 1.5, 2, 3, 5, 7), (1, 2, 5), (1,)):
            values = [step * 10.0**power for power in powers for step in steps]
            values = [x for x in values if self.low <= x <= self.high]
            if len(values) <= _MOST_TICKS:
                break
        return [(self.place(x), f"{x:,.10g}") for x in values]


@attrs.frozen
class Curve:
    title: str
    x: Axis
    y: Axis
    lines: Sequence[Line]


def sweep_curves(report: Report) -> list[Curve]:
    """A line for each device and batch size. With one number of callers, it joins the batches."""
    runs = [run for result in report.results for run in result.sweep]
    by_batch = len({run.concurrency for run in runs}) == 1 and any(run.batch for run in runs)
    x_title = "rows a second" if any(run.batch for run in runs) else "requests a second"

    def lines(result: DeviceResult, name: str) -> Iterator[tuple[str, list[Point]]]:
        if by_batch:
            yield result.label, [_point(run, name, str(run.batch)) for run in result.sweep]
            return
        for batch in dict.fromkeys(run.batch for run in result.sweep):
            points = [_point(x, name, str(x.concurrency)) for x in result.sweep if x.batch == batch]
            yield result.label + (f", batch of {batch}" if batch else ""), points

    title = f"by {'batch size' if by_batch else 'number of callers'}"
    return [x for name in ("p50", "p99") for x in _curve(report, name, title, x_title, lines)]


def rate_curves(report: Report) -> list[Curve]:
    def lines(result: DeviceResult, name: str) -> Iterator[tuple[str, list[Point]]]:
        trials = result.highest_rate.trials if result.highest_rate else ()
        yield result.label, [_point(run, name, "") for run in trials]

    return _curve(report, "p99", "under Poisson arrivals", "offered requests a second", lines)


def _curve(
    report: Report,
    name: str,
    title: str,
    x_title: str,
    lines_of: Callable[[DeviceResult, str], Iterator[tuple[str, list[Point]]]],
) -> list[Curve]:
    drawable = [
        (label, kept)
        for result in report.results
        for label, points in lines_of(result, name)
        if (kept := [x for x in points if min(x.rate, x.latency) > 0])
    ]
    lines = [Line(label, number, points) for number, (label, points) in enumerate(drawable)]
    points = [point for line in lines for point in line.points]
    if not points:
        return []
    x = Axis.around(x_title, [point.rate for point in points])
    y = Axis.around(f"{name}, ms", [point.latency for point in points])
    return [Curve(f"Measured {name} {title}", x, y, lines)]


def _point(run: ScenarioResult, name: str, label: str) -> Point:
    size, seconds = run.batch or 1, run.figures[name]
    rate = run.offered_rate or run.throughput * size
    return Point(
        rate=rate,
        latency=seconds * 1e3,
        rate_interval=None if run.offered_rate else _scaled(run.intervals.get("throughput"), size),
        latency_interval=_scaled(run.intervals.get(name), 1e3),
        label=label,
        hint=f"{figure(rate)} a second, {milliseconds(seconds)} ms",
    )


def _scaled(interval: Interval | None, factor: float) -> Interval | None:
    return interval and Interval(interval.low * factor, interval.high * factor)
