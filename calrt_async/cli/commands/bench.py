import asyncio
from pathlib import Path
from typing import Annotated

import typer

from calrt_async.bench.benchmark import Benchmark, Method
from calrt_async.cli import feeds, options, terminal
from calrt_async.cli.reports import present
from calrt_async.cli.runtimes import open_runtime, parse_settings, resolve_devices
from calrt_async.errors import DeviceError

DEFAULTS = Method()
MAX_CONCURRENCY = 10_000
MIN_RATE = 0.1


def command(
    model: options.Model,
    inputs: options.InputsFile = None,
    input: options.InputFiles = None,
    shape: options.Shapes = None,
    seed: options.Seed = 0,
    name: options.ModelName = None,
    device: Annotated[
        list[str] | None,
        typer.Option(
            "--device",
            "-d",
            metavar="DEVICE",
            help="Only this device, or a backend's devices as a pool. Repeatable.",
        ),
    ] = None,
    reference: Annotated[
        str | None,
        typer.Option(metavar="DEVICE", help="Take errors against this, not the default device."),
    ] = None,
    duration: Annotated[
        float,
        typer.Option(
            metavar="SECONDS", callback=options.positive, help="Of each scenario on each device."
        ),
    ] = DEFAULTS.duration,
    concurrency: Annotated[
        int,
        typer.Option(
            "--concurrency",
            "-c",
            min=1,
            max=MAX_CONCURRENCY,
            metavar="N",
            help="Callers in the throughput scenario.",
        ),
    ] = DEFAULTS.concurrency,
    rate: Annotated[
        float | None,
        typer.Option(
            min=MIN_RATE,
            metavar="PER_SECOND",
            callback=options.positive,
            help="Poisson arrivals, if not half of each device's own throughput.",
        ),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Write the results as JSON."),
    ] = None,
    html: options.Html = None,
    precision: options.Precision = "float32",
    threads: options.Threads = None,
    settings: options.Settings = None,
    as_json: options.Json = False,
) -> None:
    """Measure a model on every device: latency, throughput and error.

    Each device meets a single stream, concurrent callers and Poisson arrivals in turn. One that
    cannot run the model gets a row that says why.
    """
    with open_runtime(threads, settings) as runtime:
        devices = resolve_devices(runtime, device)
        reference = None if reference is None else runtime.device(reference).name
        given = feeds.InputOptions(inputs, input, shape, seed)
        workload, _ = feeds.prepare(model, name, given, output, html)
        method = Method(
            duration=duration, concurrency=concurrency, rate=rate, seed=seed, precision=precision
        )
        with terminal.progress("Starting", measuring=True) as show_stage:
            benchmark = Benchmark(runtime, workload, method, show_stage)
            report = asyncio.run(
                benchmark.run(devices, reference=reference, settings=parse_settings(settings))
            )
    present(report, as_json=as_json, json_file=output, html_file=html)
    if not any(result.scenarios for result in report.results):
        raise DeviceError("no device could run the model")
