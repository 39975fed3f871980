"""The HTML report's bar charts, as data. The template draws them."""

from collections.abc import Callable, Sequence

import attrs

from calrt_async.bench.report import Interval, Report, ScenarioName
from calrt_async.bench.tables import Runs, runs_of, share_text
from calrt_async.bench.text import figure, milliseconds


@attrs.frozen
class Bar:
    label: str
    parts: Sequence[float]
    """Stacked from the left, one for each entry of the chart's legend."""
    text: str
    interval: Interval | None = None
    """Of the first part."""


@attrs.frozen
class Chart:
    title: str
    legend: Sequence[str]
    bars: Sequence[Bar]
    palette: str
    """The class in the template's style sheet."""

    def width(self, part: float) -> float:
        """In per cent of the longest bar. Every axis starts at zero."""
        longest = max(sum(bar.parts) for bar in self.bars)
        return round(100 * part / longest, 2) if longest > 0 else 0

    def whisker(self, interval: Interval) -> tuple[float, float]:
        """How far its ends lie from the two sides, in per cent."""
        return min(self.width(interval.low), 100), round(max(100 - self.width(interval.high), 0), 2)


def charts_of(report: Report, scenario: ScenarioName) -> list[Chart]:
    makers: dict[ScenarioName, list[Callable[[Runs], Chart]]] = {
        "single": [_latency, _split],
        "concurrent": [_throughput, _latency],
        "poisson": [_latency, _split],
    }
    if report.new_tokens is not None:
        makers[scenario] = [_first_token, _token_rate]
    charts = [make(runs_of(report, scenario)) for make in makers[scenario]]
    return [chart for chart in charts if chart.bars]


def _latency(runs: Runs) -> Chart:
    bars = []
    for device, run in runs:
        p50, p90, p99 = run.latency.p50, run.latency.p90, run.latency.p99
        text = " / ".join(map(milliseconds, (p50, p90, p99)))
        bars.append(Bar(device, (p50, p90 - p50, p99 - p90), text, run.intervals.get("p50")))
    return Chart("Measured latency, ms", ("p50", "p90", "p99"), bars, "shades")


def _split(runs: Runs) -> Chart:
    bars = []
    for device, run in runs:
        parts = (run.queue, run.transfer, run.compute)
        bars.append(Bar(device, parts, milliseconds(sum(parts))))
    return Chart("Where the time goes, mean ms", ("queue", "transfer", "compute"), bars, "stages")


def _throughput(runs: Runs) -> Chart:
    bars = _bars(runs, "throughput", figure)
    return Chart("Measured throughput", ("requests a second",), bars, "shades")


def _first_token(runs: Runs) -> Chart:
    return Chart("First token", ("median ms",), _bars(runs, "first_token", milliseconds), "shades")


def _token_rate(runs: Runs) -> Chart:
    return Chart(
        "Token rate", ("a second, each stream",), _bars(runs, "token_rate", figure), "shades"
    )


def _bars(runs: Runs, name: str, spell: Callable[[float], str]) -> list[Bar]:
    return [
        Bar(device, (value,), spell(value), run.intervals.get(name))
        for device, run in runs
        if (value := run.figures.get(name)) is not None
    ]


def modelled_chart(report: Report) -> Chart:
    bars = [
        Bar(x.label, (run.modelled,), f"{milliseconds(run.modelled)} ({share_text(x)} on device)")
        for x in report.results
        if (run := x.scenario("single")) and run.modelled is not None
    ]
    return Chart("Modelled device time, ms", ("modelled, not measured",), bars, "modelled")
