"""MiniLM on sentences of 6 to 60 tokens from 32 callers, beside ONNX Runtime at its best.

ONNX Runtime runs them singly, and in padded batches after sorting by length: either the 32 that
the callers have waiting at one time, or all of them in advance, which leaves next to no padding.
Each of the three gets the best of several batch sizes, and of one call on all threads or a call on
each.
"""

import argparse
import asyncio
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

import calrt_async as calrt
from benchmarks import corpus, peers

SHORTEST, LONGEST = 6, 60
CALLERS = 32
BATCH_SIZES = (4, 8, 16)
TARGET = 1.5
TOLERANCE = 1e-4
OURS = "calrt"

Feeds = Sequence[corpus.Feed]
Serve = Callable[[Feeds], list[np.ndarray]]


def length(feed: corpus.Feed) -> int:
    return feed["input_ids"].shape[1]


def sentences(text: corpus.Feed, count: int, rng: np.random.Generator) -> Feeds:
    lengths = rng.integers(SHORTEST, LONGEST + 1, count)
    starts = rng.integers(0, length(text) - lengths)
    return [
        {name: x[:, start : start + n].copy() for name, x in text.items()}
        for start, n in zip(starts, lengths, strict=True)
    ]


def from_callers(model: calrt.Model, feeds: Feeds) -> list[np.ndarray]:
    pending, answers = enumerate(feeds), {}

    async def caller() -> None:
        for index, feed in pending:
            answers[index] = (await model.infer(feed))[model.outputs[0].name]

    async def call_all() -> None:
        await asyncio.gather(*[caller() for _ in range(CALLERS)])

    asyncio.run(call_all())
    return [answers[index] for index in range(len(feeds))]


def in_sorted_batches(
    infer: peers.Infer, calls: int, size: int, window: int | None, feeds: Feeds
) -> list[np.ndarray]:
    """Sorts `window` sentences at a time, or all, and has that many `calls` running."""
    span, answers = window or len(feeds), {}
    order = sorted(range(len(feeds)), key=lambda i: (i // span, -length(feeds[i])))

    def run(start: int) -> None:
        batch = {index: feeds[index] for index in order[start : start + size]}
        shape = len(batch), max(map(length, batch.values()))
        padded = {name: np.zeros(shape, x.dtype) for name, x in feeds[0].items()}
        for row, feed in enumerate(batch.values()):
            for name, x in feed.items():
                padded[name][row, : length(feed)] = x
        for (index, feed), y in zip(batch.items(), infer(padded)[0], strict=True):
            answers[index] = y[None, : length(feed)]

    with ThreadPoolExecutor(calls) as pool:
        list(pool.map(run, range(0, len(feeds), size)))
    return [answers[index] for index in range(len(feeds))]


def timed(serve: Serve, feeds: Feeds) -> tuple[float, list[np.ndarray]]:
    start = time.perf_counter()
    answers = serve(feeds)
    return len(feeds) / (time.perf_counter() - start), answers


def best_peers(engines: dict[int, peers.Infer], feeds: Feeds, trials: int) -> dict[str, Serve]:
    """`engines` has one for each number of calls at a time."""
    ways = {
        "singly": ((1,), 1),
        f"sorting {CALLERS} at a time": (BATCH_SIZES, CALLERS),
        "sorting all in advance": (BATCH_SIZES, None),
    }
    best = {}
    for way, (sizes, window) in ways.items():
        options: dict[str, Serve] = {
            f"ONNX Runtime {way} (batch {size}, {calls} at once)": partial(
                in_sorted_batches, infer, calls, size, window
            )
            for calls, infer in engines.items()
            for size in sizes
        }
        rates = [{name: timed(s, feeds)[0] for name, s in options.items()} for _ in range(trials)]
        _, name = max((rate, name) for trial in rates for name, rate in trial.items())
        best[name] = options[name]
    return best


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--max-batch", type=int, default=16)
    parser.add_argument("--sentences", type=int, default=384)
    parser.add_argument("--trials", type=int, default=2, help="of each of ONNX Runtime's settings")
    parser.add_argument("--turns", type=int, default=7)
    args = parser.parse_args()

    path, text = corpus.load("minilm")
    draw = partial(sentences, text, args.sentences, np.random.default_rng(0))
    engines = {n: peers.with_onnxruntime(path, args.threads // n) for n in {1, args.threads}}
    with calrt.Runtime(threads=args.threads) as runtime:
        batched = runtime.load_sync(path, max_batch=args.max_batch)
        contenders: dict[str, Serve] = {
            OURS: partial(from_callers, batched),
            "calrt without max_batch": partial(from_callers, runtime.load_sync(path)),
        }
        for serve in contenders.values():
            serve(draw())
        rivals = best_peers(engines, draw(), args.trials)
        contenders |= rivals
        rates: dict[str, list[float]] = {name: [] for name in contenders}
        difference = 0.0
        for feeds in (draw() for _ in range(args.turns)):  # new ones, so that batches do not recur
            results = {name: timed(serve, feeds) for name, serve in contenders.items()}
            for name, (rate, answers) in results.items():
                rates[name].append(rate)
                for y, ours in zip(answers, results[OURS][1], strict=True):
                    error = np.linalg.norm(y - ours) / np.linalg.norm(y)
                    difference = np.maximum(difference, error)

    gains = {name: statistics.median(np.divide(rates[OURS], rates[name])) for name in rates}
    for name, gain in gains.items():
        print(f"{statistics.median(rates[name]):5.0f} /s  {gain:4.2f}  {name}")
    gain = min(gains[name] for name in rivals)
    print(f"gain {gain:.2f} (target {TARGET}); answers differ by at most {difference:.1e}")
    return int(gain < TARGET or not difference < TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
