import asyncio
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated

import attrs
import typer

from calrt_async import Runtime, demo
from calrt_async.bench.text import ABSENT, Table, figure, milliseconds, percent, share_of_work
from calrt_async.cli import options, terminal
from calrt_async.cli.runtimes import open_runtime, resolve_devices
from calrt_async.demo.classify import IN_FLIGHT, Score, classify
from calrt_async.errors import CalrtError, DeviceError

Results = Mapping[str, Score | CalrtError]


def command(
    device: Annotated[
        list[str] | None,
        typer.Option("--device", "-d", metavar="DEVICE", help="Only this device. Repeatable."),
    ] = None,
    threads: options.Threads = None,
    settings: options.Settings = None,
    as_json: options.Json = False,
) -> None:
    """Classify held-out handwritten digits with a small trained CNN, on every device.

    The model and the samples ship in the package, so this needs no network.
    """
    with open_runtime(threads, settings) as runtime:
        devices = resolve_devices(runtime, device)
        with terminal.progress("Starting", measuring=True) as show_stage:
            results = asyncio.run(_classify_on_each(runtime, devices, show_stage))
    if as_json:
        terminal.print_json({"results": [_document(*item) for item in results.items()]})
    else:
        terminal.print_table(_table(results))
    if not any(isinstance(result, Score) for result in results.values()):
        raise DeviceError("no device could run the demo")


async def _classify_on_each(
    runtime: Runtime, devices: Sequence[str], show_stage: Callable[[str], None]
) -> Results:
    """The devices take turns: they share the host's cores, and would slow each other."""
    results: dict[str, Score | CalrtError] = {}
    for device in devices:
        show_stage(f"Classifying on {device}")
        try:
            results[device] = await classify(await runtime.load(demo.MODEL, device=device))
        except CalrtError as error:
            results[device] = error
    return results


def _document(device: str, result: Score | CalrtError) -> dict[str, object]:
    if isinstance(result, Score):
        return {"device": device, "failure": None, **attrs.asdict(result)}
    return {"device": device, "failure": str(result)}


def _table(results: Results) -> Table:
    columns = (
        "device",
        "right",
        "accuracy",
        "req/s",
        "p50 ms",
        "p99 ms",
        "modelled ms",
        "on device",
    )
    rows, failures = [], []
    for device, result in results.items():
        if isinstance(result, Score):
            times = (result.latency_p50, result.latency_p99, result.modelled)
            right = f"{result.correct}/{result.samples}"
            accuracy = percent(result.correct / result.samples)
            speed = figure(result.throughput), *map(milliseconds, times)
            rows.append([device, right, accuracy, *speed, share_of_work(result.device_share)])
        else:
            rows.append([device, *[ABSENT] * (len(columns) - 1)])
            failures.append(f"{device} failed: {result}")
    return Table(
        title=f"Handwritten digits: one request each, {IN_FLIGHT} in flight",
        columns=columns,
        rows=rows,
        numeric=range(1, len(columns)),
        notes=[
            *failures,
            "Latency is measured on this host. Modelled time is a simulator's estimate.",
            "On device is the share of the multiply-accumulates. The host does the rest.",
            "Data: E. Alpaydin and C. Kaynak, UCI Machine Learning Repository, CC BY 4.0.",
        ],
    )
