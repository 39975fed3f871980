from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import attrs
import typer

from calrt_async.bench.steps import Profile, StepTime, modelled_total, profile_steps, totals_by_kind
from calrt_async.bench.text import ABSENT, Table, figure, milliseconds, percent, share_of_work
from calrt_async.cli import feeds, options, terminal
from calrt_async.cli.runtimes import open_runtime

_FIGURES = ("calls", "ms", "share", "GFLOP/s", "GB/s")
_MODELLED_FIGURES = ("calls", "modelled us", "share", "GFLOP/s", "GB/s", "measured ms")


def command(
    model: options.Model,
    inputs: options.InputsFile = None,
    input: options.InputFiles = None,
    shape: options.Shapes = None,
    seed: options.Seed = 0,
    name: options.ModelName = None,
    device: options.Device = None,
    runs: Annotated[
        int, typer.Option(min=1, metavar="N", help="Each time is the median of this many.")
    ] = 10,
    top: Annotated[
        int,
        typer.Option(min=0, metavar="N", help="List the slowest N steps; 0 lists all, in order."),
    ] = 25,
    trace: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write one request's trace, for ui.perfetto.dev."),
    ] = None,
    host_nodes: options.HostNodes = None,
    precision: options.Precision = "float32",
    threads: options.Threads = None,
    settings: options.Settings = None,
    as_json: options.Json = False,
) -> None:
    """Show the time and GFLOP/s of each step of a compiled model.

    A step is one kernel call. It bears the name of the first node that was fused into it.
    On a simulator, steps and transfers are ranked by their modelled time.
    """
    with open_runtime(threads, settings) as runtime:
        device = runtime.device(device).name
        given = feeds.InputOptions(inputs, input, shape, seed)
        workload, _ = feeds.prepare(model, name, given, trace)
        with terminal.progress(f"Loading {workload.title}", measuring=True) as show_stage:
            loaded = runtime.load_sync(
                workload.path,
                name=name,
                device=device,
                host_nodes=host_nodes or (),
                precision=precision,
            )
            show_stage(f"Profiling {workload.title}")
            profile = profile_steps(runtime, loaded, workload.feed, runs)
        if trace is not None:
            with runtime.trace(trace):
                loaded.infer_sync(workload.feed)
            terminal.note(f"Wrote {trace}")
    if as_json:
        terminal.print_json(attrs.asdict(profile))
    else:
        _print_profile(profile, top)


def _print_profile(profile: Profile, top: int) -> None:
    total = sum(step.seconds for step in profile.steps)
    facts = [
        ("Device", profile.device),
        ("Request", f"{milliseconds(profile.compute)} ms of compute, median of {profile.runs}"),
    ]
    if profile.modelled is not None:
        facts.append(("Modelled", f"{milliseconds(profile.modelled)} ms on the simulated device"))
    if profile.modelled is not None or profile.device_share != 1:
        facts.append(("Work on device", share_of_work(profile.device_share)))
    if not profile.steps:
        terminal.print_facts([*facts, ("Steps", "this backend reported none")])
        return
    terminal.print_facts([*facts, ("Steps", f"{milliseconds(total)} ms, measured on this host")])

    modelled = [step for step in profile.steps if step.modelled is not None]
    others = [step for step in profile.steps if step.modelled is None]
    if modelled:
        _print_steps(modelled, top, ", in modelled time")
    if others:
        _print_steps(others, top, ", on the host and not modelled" if modelled else "")


def _print_steps(steps: Sequence[StepTime], top: int, qualifier: str) -> None:
    """The steps are all modelled, or none is."""
    total = sum(map(_seconds, steps))
    figures = _FIGURES if modelled_total(steps) is None else _MODELLED_FIGURES
    shown = _slowest_first(steps)[:top] if top else steps
    hidden = len(steps) - len(shown)
    rest = milliseconds(total - sum(map(_seconds, shown)))
    terminal.print_table(
        Table(
            title=("Slowest steps" if top else "Steps") + qualifier,
            columns=("step", "kind", *figures),
            rows=[(step.name, step.kind, *_figures(step, total)) for step in shown],
            numeric=range(2, 2 + len(figures)),
            notes=[f"{hidden} more take {rest} ms; --top 0 lists them all."] if hidden else [],
        )
    )
    kinds = _slowest_first(totals_by_kind(steps))
    terminal.print_table(
        Table(
            title=f"By kind{qualifier}",
            columns=("kind", *figures),
            rows=[(step.kind, *_figures(step, total)) for step in kinds],
            numeric=range(1, 1 + len(figures)),
        )
    )


def _seconds(step: StepTime) -> float:
    return step.seconds if step.modelled is None else step.modelled


def _slowest_first(steps: Sequence[StepTime]) -> list[StepTime]:
    return sorted(steps, key=_seconds, reverse=True)


def _figures(step: StepTime, total: float) -> list[str]:
    seconds = _seconds(step)

    def billions_a_second(count: int) -> str:
        return figure(count / seconds / 1e9) if count and seconds else ABSENT

    shared = [
        percent(seconds / total if total else None),
        billions_a_second(step.flops),
        billions_a_second(step.bytes),
    ]
    if step.modelled is None:
        return [str(step.calls), milliseconds(seconds), *shared]
    return [str(step.calls), figure(seconds * 1e6), *shared, milliseconds(step.seconds)]
