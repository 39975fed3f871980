from typing import Annotated

import attrs
import typer

from calrt_async import Runtime
from calrt_async.bench.layers import Comparison, LayerError, compare, observe, select_layers
from calrt_async.bench.tables import error_text
from calrt_async.bench.text import Table, scientific
from calrt_async.cli import feeds, options, terminal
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
    """Show each layer's error against a reference device, and where it first grows."""
    with open_runtime(threads, settings) as runtime:
        reference, *others = _devices(runtime, device, may_repeat=precision != "float32")
        workload, graph = feeds.prepare(model, name, feeds.InputOptions(inputs, input, shape, seed))
        layers = select_layers(graph, layer or ())
        if layer and not layers:
            raise InputError(f"no operator, node or tensor of the model matches {layer}")
        comparisons = []
        with terminal.progress(f"Running on {reference}") as show_stage:
            expected = observe(runtime, workload, reference, layers)
            for other in others:
                show_stage(f"Running on {other}")
                got = observe(runtime, workload, other, layers, precision, host_nodes or ())
                comparisons.append(compare(graph, got, expected, threshold))
    if as_json:
        listed = [attrs.asdict(comparison) for comparison in comparisons]
        terminal.print_json({"reference": reference, "threshold": threshold, "devices": listed})
        return
    for comparison in comparisons:
        _print_comparison(comparison, reference, threshold)


def _devices(runtime: Runtime, wanted: list[str], *, may_repeat: bool) -> list[str]:
    devices = resolve_devices(runtime, wanted)
    if len(devices) == 1:
        devices = resolve_devices(runtime, [runtime.device().name, *devices])
    if len(devices) == 1 and may_repeat:  # The reference always runs in float32.
        return devices * 2
    if len(devices) == 1:
        raise InputError(f"there is nothing to compare {devices[0]} with; add another -d DEVICE")
    return devices


def _print_comparison(comparison: Comparison, reference: str, threshold: float) -> None:
    marks = {
        comparison.largest_rise: "< largest rise",
        comparison.first_over_threshold: "< first grows",
    }
    terminal.print_table(
        Table(
            title=f"{comparison.device} against {reference}",
            columns=("tensor", "operator", "relative", "max abs", ""),
            rows=[
                (
                    layer.tensor,
                    layer.op_type,
                    error_text(layer.error),
                    scientific(layer.error.max_absolute),
                    marks.get(layer.tensor, ""),
                )
                for layer in comparison.layers
            ],
            numeric=(2, 3),
        )
    )

    layers = {layer.tensor: layer for layer in comparison.layers}
    first, rise = comparison.first_over_threshold, comparison.largest_rise
    facts = [(f"First over {threshold:g}", "none" if first is None else _label(layers[first]))]
    if rise is not None:
        facts.append(("Largest rise", f"{_label(layers[rise])} (+{layers[rise].added:.1e})"))
    for name, error in comparison.outputs.items():
        facts.append(("In an ordinary run", f"output {name}: {error_text(error)}"))
    terminal.say("")
    terminal.print_facts(facts)


def _label(layer: LayerError) -> str:
    return f"{layer.op_type} {layer.node or layer.tensor}: {error_text(layer.error)}"
