"""What is shown of one report, or of several side by side, in the terminal and in HTML alike."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs

from calrt_async.bench import tables
from calrt_async.bench.charts import Chart, charts_of, modelled_chart
from calrt_async.bench.curves import Curve, rate_curves, sweep_curves
from calrt_async.bench.differences import RATES, Change, changes, other_work, same_host
from calrt_async.bench.report import DeviceResult, Report
from calrt_async.bench.text import ABSENT, Table, byte_size, figure, milliseconds

_DIFFERENCES_LEGEND = (
    "Change is in the time that the same work takes, so more is worse, with its 95% interval. "
    "'Host' is the change in a yardstick's time, for which it has been corrected."
)


@attrs.frozen
class Section:
    table: Table
    charts: Sequence[Chart] = ()
    curves: Sequence[Curve] = ()


@attrs.frozen(kw_only=True)
class Page:
    title: str
    facts: Sequence[tuple[str, str]]
    sections: Sequence[Section]
    legend: str


def report_page(report: Report) -> Page:
    sections = [
        Section(tables.device_table(report)),
        *(
            Section(tables.scenario_table(report, name), charts_of(report, name))
            for name in tables.SCENARIOS
        ),
        Section(tables.sweep_table(report), curves=sweep_curves(report)),
        Section(tables.rate_table(report), curves=rate_curves(report)),
        Section(tables.modelled_table(report), [modelled_chart(report)]),
        Section(tables.loading_table(report)),
        Section(tables.gate_table(report)),
    ]
    return Page(
        title=f"Benchmark of {report.model}",
        facts=tables.facts(report),
        sections=[section for section in sections if section.table.rows],
        legend=tables.LEGEND if any(result.scenarios for result in report.results) else "",
    )


def differences_page(reports: Sequence[tuple[str, Report]]) -> Page:
    """Each later report against the first, and then all their devices together."""
    (first_name, first), *later = reports
    together = [
        attrs.evolve(result, variant=f"{result.variant} in {name}".lstrip())
        for name, report in reports
        for result in report.results
    ]
    merged = attrs.evolve(first, results=tuple(together))
    bars = [charts_of(merged, name)[:1] for name in ("single", "concurrent")]
    sections = [
        Section(_summary(together), [x for each in bars for x in each], sweep_curves(merged)),
        *(Section(_change_table(first_name, first, name, report)) for name, report in later),
    ]
    return Page(
        title=f"Differences from {first_name}",
        facts=list(_facts_of_all(reports)),
        sections=sections,
        legend=_DIFFERENCES_LEGEND,
    )


def differences_document(reports: Sequence[tuple[str, Report]]) -> dict[str, Any]:
    (first_name, first), *later = reports
    return {
        "base": first_name,
        "reports": [{"file": name, **report.to_document()} for name, report in reports],
        "differences": [
            {
                "file": name,
                "device": new.label,
                "figure": change.figure,
                "before": change.before,
                "after": change.after,
                "slowdown": change.slowdown.value,
                "interval": (x := change.slowdown.interval) and attrs.asdict(x),
                "host": change.host,
                "verdict": _verdict(change),
            }
            for name, report in later
            for old, new in _pairs(first, report)
            for change in changes(old, new, same_host=same_host(first, report))
        ],
    }


def _facts_of_all(reports: Sequence[tuple[str, Report]]) -> Iterator[tuple[str, str]]:
    each = [(name, tables.facts(report)) for name, report in reports]
    shared = [fact for fact in each[0][1] if all(fact in facts for _, facts in each)]
    yield from shared
    for name, facts in each:
        yield from ((key, f"{name}: {value}") for key, value in facts if (key, value) not in shared)


def _summary(results: Sequence[DeviceResult]) -> Table:
    def cells(result: DeviceResult) -> Iterator[str]:
        single, busy, loading = (
            result.scenario("single"),
            result.scenario("concurrent"),
            result.loading,
        )
        yield from (result.label, tables.error_text(result.error), tables.share_text(result))
        yield from map(
            milliseconds, (single.latency.p50, single.latency.p99) if single else [None] * 2
        )
        yield figure(busy.throughput if busy else None)
        yield milliseconds(loading.seconds if loading else None)
        yield byte_size(loading.host_bytes if loading else None)

    return Table(
        title="Side by side",
        columns=("device", "error", "on device", "p50 ms", "p99 ms", "req/s", "load ms", "memory"),
        rows=[list(cells(result)) for result in results],
        numeric=range(1, 8),
        notes=[f"{x.label} {x.fault}" for x in results if x.failure is not None],
    )


def _change_table(first_name: str, first: Report, name: str, report: Report) -> Table:
    pairs, alike = _pairs(first, report), same_host(first, report)
    rows = [
        [new.label, *_change_cells(change)]
        for old, new in pairs
        for change in changes(old, new, same_host=alike)
    ]
    notes = []
    if difference := other_work(report, first):
        notes.append(f"{name} is of {difference}.")
    if not alike:
        notes.append("The hosts or thread budgets differ, and that is part of each change.")
    if not all(run.turns for pair in pairs for result in pair for run in result.scenarios):
        notes.append("A report without turns has no intervals, so its noise is not counted.")
    for side, where, each in ((0, first_name, first), (1, name, report)):
        if alone := _by_label(each).keys() - {pair[side].label for pair in pairs}:
            notes.append(f"Only in {where}: {', '.join(sorted(alone))}.")
    return Table(
        title=f"{name} against {first_name}",
        columns=("device", "figure", "before", "after", "change", "interval", "host", ""),
        rows=rows,
        numeric=range(2, 7),
        notes=notes,
    )


def _change_cells(change: Change) -> Iterator[str]:
    is_rate, interval = change.figure in RATES, change.slowdown.interval
    yield change.title if is_rate else f"{change.title}, ms"
    yield from map(figure if is_rate else milliseconds, (change.before, change.after))
    yield f"{change.slowdown.value - 1:+.0%}"
    has_width = interval and change.slowdown.margin
    yield (
        f"{interval.low - 1:+.0%} to {interval.high - 1:+.0%}" if interval and has_width else ABSENT
    )
    yield ABSENT if change.host is None else f"{change.host - 1:+.0%}"
    yield f"{_verdict(change)} ({change.remark})" if change.remark else _verdict(change)


def _verdict(change: Change) -> str:
    if (interval := change.slowdown.interval) is None:
        return "no interval"
    if round(interval.low, 6) <= 1 <= round(interval.high, 6):
        return "cannot be told apart" if change.slowdown.margin else "the same"
    return "slower" if interval.low > 1 else "faster"


def _pairs(first: Report, other: Report) -> list[tuple[DeviceResult, DeviceResult]]:
    """Results of one device. Two reports of one device each are compared whatever those are."""
    old, new = _by_label(first), _by_label(other)
    if len(old) == len(new) == 1:
        return list(zip(old.values(), new.values(), strict=True))
    return [(old[label], result) for label, result in new.items() if label in old]


def _by_label(report: Report) -> Mapping[str, DeviceResult]:
    return {result.label: result for result in report.results}
