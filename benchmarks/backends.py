"""Latency, throughput and error of the corpus on every device, with the peers beside them.

    python -m benchmarks.backends [NAME ...] [--threads N] [--duration 1] [--reports FOLDER]

Each model also gets the JSON and HTML reports of `calrt bench`. The run fails if a float32 device
cannot run a model, or if its answers or those of ONNX Runtime stray from the default device's.
"""

import argparse
import asyncio
import sys
import time
from pathlib import Path

import attrs

import calrt_async as calrt
from benchmarks import corpus
from benchmarks.peers import PEERS, Infer
from calrt_async.bench.benchmark import Benchmark, Method
from calrt_async.bench.contender import Entry
from calrt_async.bench.deviation import Deviation, deviation, worst
from calrt_async.bench.report import DeviceResult
from calrt_async.bench.scenarios import MIN_REQUESTS, percentiles
from calrt_async.bench.tables import error_text, share_text
from calrt_async.bench.text import Table, figure, milliseconds
from calrt_async.bench.workload import Workload
from calrt_async.cli import terminal
from calrt_async.cli.reports import save

FLOAT_TOLERANCE = 1e-3
INT8_TOLERANCE = 0.15  # one rounding that falls the other way spreads through an int8 network
SETTLE_SECONDS = 0.2  # for a peer's spinning threads to go to sleep


@attrs.frozen(kw_only=True)
class Row:
    engine: str
    must_agree: bool
    latency: float | None = None
    throughput: float | None = None
    modelled: float | None = None
    error: Deviation | None = None
    share: str = ""
    failure: str = ""


def device_row(result: DeviceResult) -> Row:
    row = Row(engine=result.device, must_agree=result.precision == "float32", error=result.error)
    row = attrs.evolve(row, share=share_text(result))
    if result.failure is not None:
        return attrs.evolve(row, failure=result.failure)
    single, concurrent, _ = result.scenarios
    return attrs.evolve(
        row, latency=single.latency.p50, throughput=concurrent.throughput, modelled=single.modelled
    )


def median_latency(infer: Infer, feed: corpus.Feed, duration: float) -> float:
    latencies: list[float] = []
    until = time.perf_counter() + duration
    while (start := time.perf_counter()) < until or len(latencies) < MIN_REQUESTS:
        infer(feed)
        latencies.append(time.perf_counter() - start)
    return percentiles(latencies).p50


def peer_row(peer: str, benchmark: Benchmark) -> Row:
    row = Row(engine=f"{peer} (peer)", must_agree=peer == "onnxruntime")
    feed = dict(benchmark.workload.feed)
    try:
        infer = PEERS[peer](benchmark.workload.path, benchmark.runtime.threads)
        outputs = infer(feed)
    except RuntimeError:
        return attrs.evolve(row, failure="cannot run this model")
    latency = median_latency(infer, feed, benchmark.method.duration)
    time.sleep(SETTLE_SECONDS)
    ours = benchmark.reference_outputs
    error = worst(map(deviation, outputs, ours[0].values())) if ours else None
    return attrs.evolve(row, latency=latency, error=error)


def measure(name: str, arguments: argparse.Namespace) -> bool:
    """Print one model's table, and say whether all its answers are right."""
    workload = Workload(*corpus.load(name))
    with (
        calrt.Runtime(threads=arguments.threads) as runtime,
        terminal.progress(name, measuring=True) as show_stage,
    ):
        benchmark = Benchmark(runtime, workload, Method(duration=arguments.duration), show_stage)
        report = asyncio.run(benchmark.run([Entry(runtime, x.name) for x in runtime.devices()]))
        show_stage("peers")
        peers = [peer_row(peer, benchmark) for peer in PEERS]
    rows = [*map(device_row, report.results), *peers]

    best_peer = min((row.latency for row in peers if row.latency), default=None)
    terminal.print_table(
        Table(
            title=name,
            columns=(
                "engine",
                "p50 ms",
                "/ best peer",
                "req/s",
                "modelled ms",
                "error",
                "on device",
                "",
            ),
            rows=[cells(row, best_peer) for row in rows],
            numeric=range(1, 7),
        )
    )
    stem = arguments.reports / name
    save(report, json_file=stem.with_suffix(".json"), html_file=stem.with_suffix(".html"))

    tolerance = INT8_TOLERANCE if name.endswith("int8") else FLOAT_TOLERANCE
    return all(
        not row.failure and row.error is not None and row.error.severity <= tolerance
        for row in rows
        if row.must_agree
    )


def cells(row: Row, best_peer: float | None) -> list[str]:
    return [
        row.engine,
        milliseconds(row.latency),
        figure(row.latency / best_peer if row.latency and best_peer else None),
        figure(row.throughput),
        milliseconds(row.modelled),
        error_text(row.error),
        row.share,
        row.failure,
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=corpus.NAMES, metavar="NAME")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--duration", type=float, default=1.0, help="seconds a scenario")
    parser.add_argument("--reports", type=Path, default=Path("build/benchmarks"), metavar="FOLDER")
    arguments = parser.parse_args()
    arguments.reports.mkdir(parents=True, exist_ok=True)

    wrong = [name for name in arguments.names if not measure(name, arguments)]
    print(f"\n{len(arguments.names) - len(wrong)} of {len(arguments.names)} models are right")
    if wrong:
        print(f"wrong or refused on some engine: {', '.join(wrong)}")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
