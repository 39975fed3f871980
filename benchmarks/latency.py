"""One request at a time on the corpus, over the time of the faster peer."""

import argparse
import asyncio
import contextlib
import inspect
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import calrt_async as calrt
from benchmarks import corpus
from benchmarks.peers import PEERS
from calrt_async.bench.deviation import deviation, worst

ROUNDS, ROUND_SECONDS = 5, 0.3


class Targets(NamedTuple):
    """The highest ratios that pass."""

    mean: float
    worst: float


async def median_times(calls: dict[str, Callable[[], object]]) -> dict[str, float]:
    """Engines take turns, so that a change in the machine's mood reaches them all."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            await asyncio.sleep(0.15)  # the threads of the engine before stop spinning
            turn: list[float] = []
            while len(turn) < 2 or sum(turn) < ROUND_SECONDS:
                start = time.perf_counter()
                if inspect.isawaitable(result := call()):
                    await result
                turn.append(time.perf_counter() - start)
            times[name] += turn[1:]
    return {name: statistics.median(seconds) for name, seconds in times.items()}


async def measure(path: Path, feed: corpus.Feed, threads: int) -> tuple[dict[str, float], float]:
    """Each engine's time, and how far our answer is from ONNX Runtime's."""
    feed = {name: x.astype(object) if x.dtype.kind == "U" else x for name, x in feed.items()}
    peers = {}
    for peer, open_peer in PEERS.items():
        with contextlib.suppress(RuntimeError):
            call = partial(open_peer(path, threads), feed)
            call()
            peers[peer] = call
    async with calrt.Runtime(threads=threads) as runtime:
        model = await runtime.load(path)
        error = worst(map(deviation, (await model.infer(feed)).values(), peers["onnxruntime"]()))
        return await median_times({"calrt": partial(model.infer, feed), **peers}), error.severity


@contextlib.contextmanager
def on_the_same_cores(count: int) -> Iterator[None]:
    """Keep all engines to so many. Shared cores differ in speed, and each might get its own."""
    if not hasattr(os, "sched_setaffinity"):
        yield
        return
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[-count:])
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


def compare(
    names: Sequence[str], recipes: Mapping[str, corpus.Recipe], threads: int, targets: Targets
) -> tuple[bool, dict[str, float]]:
    """Print a line for each model. Give whether all are right and fast enough, and their ratios."""
    passed, ratios = True, {}
    for name in names:
        with on_the_same_cores(threads):
            times, error = asyncio.run(measure(*corpus.load(name, recipes), threads))
        ratios[name] = times["calrt"] / min(times[peer] for peer in PEERS if peer in times)
        # One rounding that falls the other way spreads through an int8 network.
        passed &= error <= (0.15 if name.endswith("int8") else 1e-3)
        shown = "  ".join(f"{engine} {1e3 * seconds:.3g} ms" for engine, seconds in times.items())
        print(f"{name:17} ratio {ratios[name]:.2f}  error {error:.0e}  {shown}", flush=True)
    mean, highest = statistics.geometric_mean(ratios.values()), max(ratios.values())
    print(
        f"{threads} thread(s): geometric mean {mean:.2f} (most {targets.mean}), "
        f"worst {highest:.2f} (most {targets.worst})\n"
    )
    return passed and mean <= targets.mean and highest <= targets.worst, ratios


def draw(ratios: dict[int, dict[str, float]], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.6), layout="constrained")
    axes, height = figure.subplots(), 0.8 / len(ratios)
    for index, (threads, by_model) in enumerate(ratios.items()):
        places = [row + (index + 0.5) * height - 0.4 for row in range(len(by_model))]
        bars = axes.barh(places, list(by_model.values()), height, label=f"{threads} thread(s)")
        axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
        axes.set_yticks(range(len(by_model)), list(by_model))
    axes.axvline(1, color="black", linewidth=1)
    axes.invert_yaxis()
    axes.set_xlim(0, max(1.3, axes.get_xlim()[1]))
    axes.set_xlabel("Time over the faster of ONNX Runtime and OpenVINO (lower is better)")
    axes.legend(loc="lower right")
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)


def run_set(
    description: str, recipes: Mapping[str, corpus.Recipe], targets: Targets, threads: list[int]
) -> int:
    """The command line of a benchmark on these models."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("names", nargs="*", default=list(recipes), metavar="NAME")
    parser.add_argument("--threads", type=int, nargs="+", default=threads)
    parser.add_argument("--chart", type=Path, help="write a bar chart here (.svg or .png)")
    args = parser.parse_args()

    passed, ratios = True, {}
    for count in args.threads:
        is_met, ratios[count] = compare(args.names, recipes, count, targets)
        passed &= is_met
    if args.chart:
        draw(ratios, args.chart)
    return int(not passed)


def main() -> int:
    return run_set(__doc__, corpus.RECIPES, Targets(mean=0.68, worst=0.95), threads=[2, 1])


if __name__ == "__main__":
    sys.exit(main())
