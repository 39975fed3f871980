import asyncio
import math
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import attrs
import typer

from calrt_async.bench.benchmark import Benchmark, Method
from calrt_async.bench.contender import Entry
from calrt_async.bench.gate import DEFAULT_ALLOWANCE, Gate
from calrt_async.bench.report import read_report
from calrt_async.bench.workload import Prompting, Workload, batched
from calrt_async.cli import feeds, models, options, terminal
from calrt_async.cli.reports import present
from calrt_async.cli.runtimes import open_runtime, parse_settings, resolve_devices
from calrt_async.cli.variants import parse_counts, parse_variations, varied
from calrt_async.errors import CalrtError, DeviceError, InputError
from calrt_async.formats.locations import folder_name, names_file

DEFAULTS = Method()
MAX_CONCURRENCY = 10_000
MIN_RATE = 0.1
PROMPT_TOKENS = 128
NEW_TOKENS = 32


def _not_negative(value: float | None) -> float | None:
    if value is not None and not 0 <= value < math.inf:
        raise typer.BadParameter("it must be a number of 0 or more")
    return value


def command(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="An .onnx or .calbin file, or a generator's folder; on disk or at hf://.",
        ),
    ],
    inputs: options.InputsFile = None,
    input: options.InputFiles = None,
    input_set: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="PATH",
            help="Requests to cycle through: a folder of input files, or one file. Repeatable.",
        ),
    ] = None,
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
    vary: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY=A,B",
            help="A row for each value of BACKEND.KEY, precision, threads or max_batch.",
        ),
    ] = None,
    sweep_concurrency: Annotated[
        str | None, typer.Option(metavar="1,2,4", help="Also measure with so many callers.")
    ] = None,
    sweep_batch: Annotated[
        str | None, typer.Option(metavar="1,2,4", help="Also measure with so many rows a request.")
    ] = None,
    rate_for_p99: Annotated[
        float | None,
        typer.Option(
            metavar="MS",
            callback=options.positive,
            help="Find the highest rate of arrivals that keeps p99 under this.",
        ),
    ] = None,
    max_error: Annotated[
        float | None,
        typer.Option(
            metavar="ERROR", callback=_not_negative, help="Fail if an error is over this."
        ),
    ] = None,
    max_p99: Annotated[
        float | None,
        typer.Option(
            metavar="MS",
            callback=options.positive,
            help="Fail if p99 is over this: at --rate if given, and else for a single stream.",
        ),
    ] = None,
    baseline: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Fail if a device is slower than in this saved report."),
    ] = None,
    max_regression: Annotated[
        float | None,
        typer.Option(
            metavar="PERCENT",
            callback=_not_negative,
            help=f"How much slower than the baseline is allowed, if not {DEFAULT_ALLOWANCE:.0%}.",
        ),
    ] = None,
    file: options.ModelFile = None,
    prompt_tokens: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help=f"In a generator's prompts, if not {PROMPT_TOKENS}."),
    ] = None,
    new_tokens: Annotated[
        int | None,
        typer.Option(min=2, metavar="N", help=f"In a generator's answers, if not {NEW_TOKENS}."),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Write the results as JSON."),
    ] = None,
    html: options.Html = None,
    host_nodes: options.HostNodes = None,
    precision: options.Precision = "float32",
    threads: options.Threads = None,
    settings: options.Settings = None,
    as_json: options.Json = False,
) -> None:
    """Measure a model on every device: latency, throughput and error.

    The devices take turns at a single stream, concurrent callers and Poisson arrivals. One that
    cannot run the model gets a row that says why. With a limit or a baseline, this is a gate.
    """
    if baseline is None:
        _refuse({"--max-regression": max_regression}, "needs a --baseline")
    options.check_targets(output, html, keep=filter(None, [baseline]))
    gate = Gate(
        max_error=max_error,
        max_p99=max_p99 and max_p99 / 1e3,
        at_rate=rate is not None,
        baseline=None if baseline is None else read_report(baseline),
        allowance=DEFAULT_ALLOWANCE if max_regression is None else max_regression / 100,
        named=bool(device),
    )
    method = Method(
        duration=duration,
        concurrency=concurrency,
        rate=rate,
        seed=seed,
        sweep_concurrency=parse_counts("--sweep-concurrency", sweep_concurrency, MAX_CONCURRENCY),
        sweep_batch=parse_counts("--sweep-batch", sweep_batch),
        rate_for_p99=rate_for_p99 and rate_for_p99 / 1e3,
    )
    variations = parse_variations(vary)
    for_generators = {"--file": file, "--prompt-tokens": prompt_tokens, "--new-tokens": new_tokens}
    for_files = {
        "--inputs": inputs,
        "--input": input,
        "--input-set": input_set,
        "--shape": shape,
        "--name": name,
        "--reference": reference,
        "--max-error": max_error,
        "--host-node": host_nodes,
        "--sweep-batch": sweep_batch,
        "--vary max_batch": variations.get("max_batch"),
    }

    with open_runtime(threads, settings) as runtime:
        plain = [
            Entry(runtime, each, precision=precision, host_nodes=host_nodes or ())
            for each in resolve_devices(runtime, device)
        ]
        reference = None if reference is None else runtime.device(reference).name
        workload: Workload | Prompting
        if folder_name(model) is not None or (file and not names_file(model)):
            _refuse(for_files, "is for a model's file, not for a generator")
            sizes = (prompt_tokens or PROMPT_TOKENS, new_tokens or NEW_TOKENS)
            workload = feeds.prepare_prompts(model, file, *sizes)
            options.check_targets(output, html, keep=[workload.path])
        else:
            _refuse(for_generators, "is for a generator's folder, not for a model's file")
            given = feeds.InputOptions(inputs, input, shape, seed, input_set or ())
            workload, graph = feeds.prepare(model, name, given, output, html)
            # These mistakes should come out now, and not as a failure of every device.
            models.share_host_nodes([(workload.path, name)], host_nodes)
            if method.sweep_batch:
                batched(workload.feed, graph.inputs, method.sweep_batch[-1])
        with (
            varied(plain, variations, settings or ()) as entries,
            terminal.progress("Starting", measuring=True) as show_stage,
        ):

            def show_round(stage: str, done: int, rounds: int) -> None:
                if sys.stderr.isatty():  # A log would get a line for each.
                    show_stage(f"{stage}: round {done + 1} of {rounds}")

            benchmark = Benchmark(runtime, workload, method, show_stage, show_round)
            report = asyncio.run(
                benchmark.run(entries, reference=reference, settings=parse_settings(settings))
            )
    report = attrs.evolve(report, gate=gate.check(report))
    present(report, as_json=as_json, json_file=output, html_file=html)
    if missed := [f"{check.device}: {check.text}" for check in report.gate if not check.passed]:
        raise CalrtError(f"the gate failed. {'. '.join(missed)}")
    if not any(result.scenarios for result in report.results):
        raise DeviceError("no device could run the model")


def _refuse(flags: Mapping[str, Any], reason: str) -> None:
    for flag, value in flags.items():
        if value is not None:
            raise InputError(f"{flag} {reason}")
