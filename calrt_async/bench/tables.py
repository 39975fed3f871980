"""A report laid out as tables, for the terminal and for HTML alike."""

from collections.abc import Iterator, Sequence
from typing import get_args

from calrt_async.bench.deviation import Deviation
from calrt_async.bench.differences import RATES, ties
from calrt_async.bench.report import DeviceResult, Interval, Report, ScenarioName, ScenarioResult
from calrt_async.bench.text import (
    ABSENT,
    Table,
    byte_size,
    figure,
    milliseconds,
    percent,
    scientific,
)

Runs = Sequence[tuple[str, ScenarioResult]]

SCENARIOS: tuple[ScenarioName, ...] = get_args(ScenarioName)
FEW_REQUESTS = 100
"""Below this, p99 is simply the slowest request."""

LEGEND = (
    "Times are in ms, and ± (or x, a factor) is a 95% interval over the turns. Queue, "
    "transfer and compute are means; lag is the event loop's p99. All are measured on this host, "
    "where simulated devices compute too, unless they are called modelled."
)

_HEADINGS = {"throughput": "req/s", "first_token": "first token", "token_rate": "tokens/s"}
_MODEL_FIGURES = ("throughput", "p50", "p90", "p99", "queue", "transfer", "compute", "lag")
_GENERATOR_FIGURES = ("first_token", "token_rate", "throughput", "p50", "p99", "lag")


def facts(report: Report) -> list[tuple[str, str]]:
    """What was run, and on what."""
    host = report.environment
    rows = [("Model", report.model)]
    for x in report.inputs:
        kind = "not a tensor" if x.shape is None else f"{x.dtype} {list(x.shape)}"
        rows.append(("Input", f"{x.name}: {kind}"))
    if report.input_count > 1:
        rows.append(("Input set", f"{report.input_count} requests, of which that is the first"))
    if report.new_tokens is not None:
        rows.append(("Answers", f"{report.new_tokens} tokens each"))
    for backend, settings in report.settings.items():
        rows += [("Setting", f"{backend}.{key}={value}") for key, value in settings.items()]
    if report.named_host_nodes:
        rows.append(("Host nodes", ", ".join(report.named_host_nodes)))
    rows.append(("Host", f"{host.system} {host.cpu}, thread budget {host.threads}"))
    rows.append(("Software", f"calrt-async {host.calrt_version}, Python {host.python}"))
    rows.append(("Measured", f"{report.created}, {report.duration:g} s a scenario"))
    if report.gate:
        rows.append(("Gate", _outcome(report)))
    return rows


def runs_of(report: Report, scenario: ScenarioName) -> list[tuple[str, ScenarioResult]]:
    """Each device that got through a scenario, with its result."""
    return [(x.label, run) for x in report.results if (run := x.scenario(scenario))]


def error_text(error: Deviation | None) -> str:
    if error is None:
        return ABSENT
    return error.mismatch or scientific(error.relative)


def share_text(result: DeviceResult) -> str:
    if not result.has_run:
        return ABSENT
    return "unknown" if result.device_share is None else percent(result.device_share)


def margin_text(value: float, interval: Interval | None) -> str:
    """The interval's upper side, which is the wider."""
    if interval is None or value <= 0:
        return ""
    factor = interval.high / value
    return f"±{max(factor - 1, 0.01):.0%}" if factor < 2 else f"x{min(factor, 999):.3g}"


def device_table(report: Report) -> Table:
    notes = ["'On device' is the share of the multiply-accumulates that it does, not the host."]
    if report.reference:
        notes.append(
            f"Error is the relative L2 distance of the worst output from {report.reference}'s"
            + (f", on the worst of {report.input_count} inputs." if report.input_count > 1 else ".")
        )
    return Table(
        title="Devices",
        columns=("device", "kind", "precision", "error", "on device", "remark"),
        rows=[
            (
                result.label,
                "simulated" if result.simulated else "real",
                result.precision,
                error_text(result.error),
                share_text(result),
                "; ".join(_remarks(result, report.reference)),
            )
            for result in report.results
        ],
        numeric=(3, 4),
        notes=notes,
    )


def modelled_table(report: Report) -> Table:
    rows = []
    for result in report.results:
        single, busy = result.scenario("single"), result.scenario("concurrent")
        if single and single.modelled is not None:
            rate = figure(busy.modelled_throughput if busy else None)
            rows.append((result.label, milliseconds(single.modelled), rate, share_text(result)))
    return Table(
        title="Modelled by the simulators, not measured",
        columns=("device", "modelled ms", "modelled req/s", "on device"),
        rows=rows,
        numeric=(1, 2, 3),
        notes=["Work on the host is left out. The rate is for the concurrent callers."],
    )


def loading_table(report: Report) -> Table:
    return Table(
        title="Load time and memory",
        columns=("device", "load", "", "host memory", "device memory"),
        rows=[
            (
                result.label,
                milliseconds(x.seconds),
                margin_text(x.seconds, x.interval),
                byte_size(x.host_bytes),
                byte_size(x.device_bytes),
            )
            for result in report.results
            if (x := result.loading)
        ],
        numeric=(1, 3, 4),
        notes=["Host memory is the growth of the process, and includes a simulator's own."],
    )


def scenario_table(report: Report, scenario: ScenarioName) -> Table:
    runs = runs_of(report, scenario)
    names = _MODEL_FIGURES if report.new_tokens is None else _GENERATOR_FIGURES
    return Table(
        title=_title(scenario, runs[0][1]) if runs else "",
        columns=("device", *(_HEADINGS.get(name, name) for name in names)),
        rows=[row for label, run in runs for row in _rows([label], run, names)],
        numeric=range(1, len(names) + 1),
        notes=[*_tie_notes(runs, scenario), *_caveats(runs)],
    )


def sweep_table(report: Report) -> Table:
    names = ("throughput", "p50", "p99") if report.new_tokens is None else _GENERATOR_FIGURES[:-1]
    rows = []
    for result in report.results:
        for run in result.sweep:
            size, modelled = run.batch or 1, run.modelled_throughput
            lead = [result.label, str(run.batch or ABSENT), str(run.concurrency)]
            first, *margins = _rows(lead, run, names, size)
            rows.append([*first, figure(modelled and modelled * size), share_text(result)])
            rows += [[*row, "", ""] for row in margins]
    unit = "rows/s" if any(run.batch for x in report.results for run in x.sweep) else "req/s"
    headings = [{**_HEADINGS, "throughput": unit}.get(name, name) for name in names]
    columns = ("device", "batch", "callers", *headings, f"modelled {unit}", "on device")
    return Table(
        title="Sweep: latency against throughput",
        columns=columns,
        rows=rows,
        numeric=range(1, len(columns)),
    )


def rate_table(report: Report) -> Table:
    searches = [(x.label, x.highest_rate) for x in report.results if x.highest_rate]
    rows = []
    for label, search in searches:
        p99 = next((x.latency.p99 for x in search.trials if x.offered_rate == search.rate), None)
        best = "none" if search.rate is None else figure(search.rate)
        bounds = map(figure, (search.surely_met, search.surely_missed))
        rows.append((label, best, milliseconds(p99), *bounds))
    trials = [(label, run) for label, search in searches for run in search.trials]
    few = {label: None for label, run in trials if run.requests < FEW_REQUESTS}
    return Table(
        title=f"Highest rate with p99 under {searches[0][1].limit * 1e3:g} ms" if rows else "",
        columns=("device", "req/s", "p99", "surely met at", "surely missed at"),
        rows=rows,
        numeric=range(1, 5),
        notes=[f"Too few requests for a firm p99: {', '.join(few)}. Raise --duration."] * bool(few),
    )


def gate_table(report: Report) -> Table:
    return Table(
        title=f"Gate: {_outcome(report)}",
        columns=("device", "", "check"),
        rows=[(x.device, "ok" if x.passed else "FAILED", x.text) for x in report.gate],
    )


def _outcome(report: Report) -> str:
    return "passed" if all(check.passed for check in report.gate) else "FAILED"


def _remarks(result: DeviceResult, reference: str | None) -> Iterator[str]:
    if result.failure is not None:
        yield result.fault
        return
    if result.label == reference:
        yield "reference"
    if result.has_nan:
        yield "its outputs hold NaN"
    if result.host_nodes:
        yield f"nodes on the host: {result.host_nodes}"
    if result.worst_input:
        yield f"worst on {result.worst_input}"
    yield from result.gaps


def _title(scenario: ScenarioName, run: ScenarioResult) -> str:
    return {
        "single": "Single stream",
        "concurrent": f"Concurrent callers: {run.concurrency}",
        "poisson": "Poisson arrivals, timed from the scheduled arrival",
    }[scenario]


def _rows(
    lead: Sequence[str], run: ScenarioResult, names: Sequence[str], batch: int = 1
) -> Iterator[list[str]]:
    """A row of figures, and under it one of their margins."""
    values = run.figures
    shown = values | {"throughput": run.throughput * batch}
    yield [*lead, *((figure if x in RATES else milliseconds)(shown.get(x)) for x in names)]
    margins = [margin_text(values.get(name, 0), run.intervals.get(name)) for name in names]
    if any(margins):
        yield [""] * len(lead) + margins


def _tie_notes(runs: Runs, scenario: ScenarioName) -> Iterator[str]:
    if len({run.offered_rate for _, run in runs}) > 1:
        return  # under unequal loads, there is nothing to compare
    if runs and runs[0][1].first_token is not None:
        names = ["first_token", "token_rate"]
    else:
        names = ["throughput" if scenario == "concurrent" else "p50"]
    for name in names:
        heading, groups = _HEADINGS.get(name, name), ties(runs, name)
        for *others, last in groups:
            yield f"{', '.join(others)} and {last} cannot be told apart in {heading}."
        if not groups and sum(bool(run.turns) for _, run in runs) > 1:
            yield f"Every difference in {heading} is larger than the noise."


def _caveats(runs: Runs) -> Iterator[str]:
    offered = [f"{device} {figure(run.offered_rate)}" for device, run in runs if run.offered_rate]
    if offered:
        yield f"Offered req/s: {', '.join(offered)}."
    for device, run in runs:
        if run.unfinished:
            yield (
                f"{device} was overloaded: {run.unfinished:,} requests were given up, and its "
                "times cover only the rest."
            )
        elif len(run.turns) == 1:
            yield f"{device} was never idle, so it took one turn and has no intervals."
    few = [f"{device} ({run.requests})" for device, run in runs if run.requests < FEW_REQUESTS]
    if few:
        yield f"Too few requests for a firm p99: {', '.join(few)}. Raise --duration."
