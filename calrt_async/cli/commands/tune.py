import os
import shlex
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import attrs
import typer

from calrt_async.bench.effects import Subject
from calrt_async.bench.tables import error_text
from calrt_async.bench.text import Table, percent
from calrt_async.bench.tuning import Trial, Tuning, tune
from calrt_async.cli import feeds, models, options, terminal
from calrt_async.cli.rankings import print_ranking
from calrt_async.cli.runtimes import open_runtime
from calrt_async.errors import UnsupportedError


def command(
    model: options.Model,
    device: Annotated[
        str, typer.Option("--device", "-d", metavar="DEVICE", help="The device to tune for.")
    ],
    max_error: Annotated[
        float,
        typer.Option(
            metavar="ERROR",
            callback=options.positive,
            help="The relative error that any output may have, against the default device.",
        ),
    ],
    inputs: options.InputsFile = None,
    input: options.InputFiles = None,
    shape: options.Shapes = None,
    seed: options.Seed = 0,
    name: options.ModelName = None,
    host_nodes: options.HostNodes = None,
    precision: options.Precision = "float32",
    threads: options.Threads = None,
    settings: options.Settings = None,
    as_json: options.Json = False,
) -> None:
    """Find a few nodes to run on the host, so that a device's error meets a limit.

    It keeps as much work on the device as it can. The answer holds for inputs like those given.
    """
    with open_runtime(threads, settings) as runtime:
        device, default = runtime.device(device).name, runtime.device().name
        workload, _ = feeds.prepare(model, name, feeds.InputOptions(inputs, input, shape, seed))
        reference = Subject(runtime, models.read(workload.path, name), workload.feed, default)
        subject = attrs.evolve(reference, device=device, precision=precision)
        with terminal.progress(f"Tuning {workload.title}", measuring=True) as show_stage:
            tuning = tune(subject, reference, max_error, host_nodes or (), show_stage)
    if as_json:
        heading = {"device": device, "reference": default, "max_error": max_error}
        terminal.print_json(heading | _document(tuning))
    else:
        _print_tuning(tuning, device, max_error)
    if not tuning.best.device_nodes:
        raise UnsupportedError(
            f"every node runs on the host, so there is nothing to tune on {device}; "
            f"`calrt inspect MODEL -d {device}` says why"
        )
    if not tuning.met:
        raise UnsupportedError(
            f"an error of {max_error:g} cannot be met on {device}; the closest found that "
            f"still uses the device is {_outcome(tuning.best)}"
        )


def _document(tuning: Tuning) -> dict[str, Any]:
    return {
        "met": tuning.met,
        **attrs.asdict(tuning.best),
        "flags": _flags(tuning.best.host_nodes),
        "trials": [attrs.asdict(trial) for trial in tuning.trials],
        "ranking": [attrs.asdict(effect) for effect in tuning.effects],
    }


def _print_tuning(tuning: Tuning, device: str, max_error: float) -> None:
    best = tuning.best
    if len(tuning.trials) == 1:
        if tuning.met:
            terminal.say(f"{device} already meets {max_error:g}: {_outcome(best)}.")
        return
    print_ranking(tuning.effects, device)
    terminal.print_table(
        Table(
            title="Error against work, each from a real load",
            columns=("host nodes", "error", f"work on {device}", ""),
            rows=[
                (
                    str(len(trial.host_nodes)),
                    error_text(trial.error),
                    percent(trial.device_share),
                    "< chosen" if tuning.met and trial is best else "",
                )
                for trial in _trade(tuning)
            ],
            numeric=(0, 1, 2),
        )
    )
    if tuning.met:
        terminal.say("")
        terminal.say(f"{device} meets {max_error:g}: {_outcome(best)}. Use:")
        terminal.say(f"  {_flags(best.host_nodes)}")


def _trade(tuning: Tuning) -> Iterator[Trial]:
    """The trials that buy a lower error with each further piece of work that they give up."""
    lowest = None
    for trial in sorted(tuning.trials, key=lambda trial: trial.merit, reverse=True):
        if lowest is None or trial.error.severity < lowest:
            lowest = trial.error.severity
            yield trial


def _outcome(trial: Trial) -> str:
    share = trial.device_share
    kept = f"{trial.device_nodes} nodes" if share is None else f"{percent(share)} of the work"
    return f"{error_text(trial.error)}, with {kept} on it"


def _flags(host_nodes: Sequence[str]) -> str:
    return " ".join(f"--host-node {_quoted(name)}" for name in host_nodes)


def _quoted(name: str) -> str:
    """For a shell. Control characters are spelt out in a form that it reads back."""
    if name.isprintable():
        return shlex.quote(name)
    return "$'" + "".join(f"\\x{byte:02x}" for byte in os.fsencode(name)) + "'"
