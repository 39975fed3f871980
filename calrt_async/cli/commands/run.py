import math
from pathlib import Path
from typing import Annotated, Any

import attrs
import numpy as np
import typer

from calrt_async.bench.text import ABSENT, Table, dtype_name, milliseconds, share_of_work
from calrt_async.cli import feeds, options, tensor_files, terminal
from calrt_async.cli.runtimes import open_runtime
from calrt_async.devices.placement import share_of_request

PREVIEW_VALUES = 10


def command(
    model: options.Model,
    inputs: options.InputsFile = None,
    input: options.InputFiles = None,
    shape: options.Shapes = None,
    seed: options.Seed = 0,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Save the outputs as .npz."),
    ] = None,
    name: options.ModelName = None,
    device: options.Device = None,
    strict: options.Strict = False,
    host_nodes: options.HostNodes = None,
    precision: options.Precision = "float32",
    threads: options.Threads = None,
    settings: options.Settings = None,
    as_json: options.Json = False,
) -> None:
    """Run a model once, on inputs from files or on seeded random data."""
    with open_runtime(threads, settings) as runtime:
        device = runtime.device(device).name
        given = feeds.InputOptions(inputs, input, shape, seed)
        workload, _ = feeds.prepare(model, name, given, output)
        with terminal.progress(f"Loading {workload.title}") as show_stage:
            loaded = runtime.load_sync(
                workload.path,
                name=name,
                device=device,
                strict=strict,
                host_nodes=host_nodes or (),
                precision=precision,
            )
            show_stage(f"Running {workload.title}")
            outputs = loaded.infer_sync(workload.feed)
            share = share_of_request(loaded.placement, workload.feed)

    tensors = tensor_files.flatten(outputs)
    if output is not None:
        tensor_files.write_npz(output, tensors)
    summaries = [_summarise(name, y) for name, y in tensors.items()]
    if as_json:
        timing = attrs.asdict(outputs.timing)
        facts = {"device": outputs.device, "device_share": share, "timing": timing}
        terminal.print_json({**facts, "outputs": summaries})
        return

    modelled = outputs.timing.modelled
    notes = [] if modelled is None else [f"Modelled device time: {milliseconds(modelled)} ms."]
    if modelled is not None or share != 1:
        notes.append(f"Work on the device: {share_of_work(share)}.")
    notes.append(f"Wrote {output}." if output else "Give --output FILE to save every value.")
    terminal.print_table(
        Table(
            title=f"Outputs from {outputs.device}",
            columns=("output", "type", "min", "max", "first values"),
            rows=[_row(summary) for summary in summaries],
            numeric=(2, 3),
            notes=notes,
        )
    )


def _summarise(name: str, y: np.ndarray) -> dict[str, Any]:
    values = tensor_files.portable(y).ravel()
    ordered = values.size > 0 and values.dtype.kind in "biuf"
    return {
        "name": name,
        "dtype": dtype_name(y.dtype),
        "shape": list(y.shape),
        "min": _json_scalar(values.min().item()) if ordered else None,
        "max": _json_scalar(values.max().item()) if ordered else None,
        "first": [_json_scalar(value) for value in values[:PREVIEW_VALUES].tolist()],
    }


def _json_scalar(value: Any) -> Any:
    """JSON has no NaN, infinity or complex number, so those become text."""
    if isinstance(value, complex) or (isinstance(value, float) and not math.isfinite(value)):
        return str(value)
    return value


def _row(summary: dict[str, Any]) -> list[str]:
    def text(value: Any) -> str:
        if isinstance(value, float):
            return f"{value:.5g}"
        if value is None:
            return ABSENT
        return repr(value) if summary["dtype"] == "string" else str(value)

    more = " ..." if math.prod(summary["shape"]) > PREVIEW_VALUES else ""
    return [
        summary["name"],
        f"{summary['dtype']} {summary['shape']}",
        text(summary["min"]),
        text(summary["max"]),
        " ".join(map(text, summary["first"])) + more,
    ]
