from typing import Annotated

import attrs
import typer

from calrt_async import Runtime
from calrt_async.bench.effects import Subject
from calrt_async.bench.layers import Comparison, compare
from calrt_async.bench.tables import error_text
from calrt_async.bench.text import Table, percent, scientific
from calrt_async.cli import feeds, models, options, terminal
from calrt_async.cli.rankings import print_ranking
from calrt_async.cli.runtimes import open_runtime, resolve_devices
from calrt_async.errors import InputError


def command(
    model: options.Model,
    device: Annotated[
        list[str],
        typer.Option(
            "--device",
            "-d",
            metavar="DEVICE",
            help="Repeatable; the first is the reference. A lone one meets the default device.",
        ),
    ],
    inputs: options.InputsFile = None,
    input: options.InputFiles = None,
    shape: options.Shapes = None,
    seed: options.Seed = 0,
    name: options.ModelName = None,
    layer: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATTERN",
            help="Only layers whose operator, node or tensor matches, such as Conv. Repeatable.",
        ),
    ] = None,
    threshold: Annotated[
        float,
        typer.Option(
            metavar="ERROR",
            callback=options.positive,
            help="The relative error that counts as more than rounding.",
        ),
    ] = 1e-4,
    host_nodes: options.HostNodes = None,
    precision: options.Precision = "float32",
    threads: options.Threads = None,
    settings: options.Settings = None,
    as_json: options.Json = False,
) -> None:
    """Rank the layers by their effect on the outputs, and show the error in each tensor."""
    with open_runtime(threads, settings) as runtime:
        reference, *others = _devices(runtime, device, may_repeat=precision != "float32")
        workload, _ = feeds.prepare(model, name, feeds.InputOptions(inputs, input, shape, seed))
        exact = Subject(runtime, models.read(workload.path, name), workload.feed, reference)
        with terminal.progress(f"Running on {reference}") as show_stage:
            comparisons = list(
                compare(
                    [attrs.evolve(exact, device=other, precision=precision) for other in others],
                    exact,
                    patterns=layer or (),
                    host_nodes=host_nodes or (),
                    threshold=threshold,
                    show=show_stage,
                )
            )
    if as_json:
        listed = [attrs.asdict(comparison) for comparison in comparisons]
        terminal.print_json({"reference": reference, "threshold": threshold, "devices": listed})
        return
    for comparison in comparisons:
        _print_comparison(comparison, reference)


def _devices(runtime: Runtime, wanted: list[str], *, may_repeat: bool) -> list[str]:
    devices = resolve_devices(runtime, wanted)
    if len(devices) == 1:
        devices = resolve_devices(runtime, [runtime.device().name, *devices])
    if len(devices) == 1 and may_repeat:  # The reference always runs in float32.
        return devices * 2
    if len(devices) == 1:
        raise InputError(f"there is nothing to compare {devices[0]} with; add another -d DEVICE")
    return devices


def _print_comparison(comparison: Comparison, reference: str) -> None:
    device = comparison.device
    facts = [("Device", f"{device}, against {reference}")]
    facts.append(("Work on it", percent(comparison.device_share)))
    facts += [("Error", f"{error_text(x)} in {name}") for name, x in comparison.outputs.items()]
    terminal.print_facts(facts)
    print_ranking(comparison.ranking, device, "`calrt tune` finds which to move to the host.")

    share = comparison.layers_device_share
    notes = ["A tensor inherits the error of all before it, so a large one here is no cause."]
    if share is not None:
        notes.append(f"With these tensors read, {percent(share)} of the work is on {device}.")
    terminal.print_table(
        Table(
            title="Error built up in each tensor",
            columns=("tensor", "operator", "relative", "max abs"),
            rows=[
                (x.tensor, x.op_type, error_text(x.error), scientific(x.error.max_absolute))
                for x in comparison.layers
            ],
            numeric=(2, 3),
            notes=notes,
        )
    )
    terminal.say("")
