"""Traffic in which every request has a new shape, beside ONNX Runtime; and memory over 10,000.

python -m benchmarks.shapes [--shapes 10000]
"""

import argparse
import itertools
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx.parser
import psutil

import calrt_async as calrt
from benchmarks import corpus
from benchmarks.corpus import Feed
from benchmarks.peers import with_onnxruntime
from calrt_async.bench.deviation import deviation

MOST_RATIO = 0.9
MOST_STALL_MS = 50  # beyond twice the peer's time for the same request
MOST_GROWTH = 1.1
TRIPS = 2000
LOOP = """<ir_version: 10, opset_import: ["": 21]>
sum_rows (float[N,16] x, int64 trips, float[1,16] first) => (float[1,16] y)
    <int64[1] zero = {0}, int64[1] one = {1}> {
    y = Loop (trips, , first) <body = trip (int64 i, bool go, float[1,16] sum)
        => (bool again, float[1,16] next) {
        again = Identity(go)  from = Unsqueeze(i, zero)  to = Add(from, one)
        row = Slice(x, from, to, zero)  next = Add(sum, row) }> }"""

rng = np.random.default_rng(0)


def sentences(sample: Feed) -> Iterator[Feed]:
    shapes = [(1, n) for n in range(1, 128)] + list(itertools.product((2, 4), range(1, 40, 3)))
    for shape in rng.permutation(shapes):
        yield {name: np.resize(x, shape) for name, x in sample.items()}


def pages(sample: Feed) -> Iterator[Feed]:
    for height, width in rng.permutation(list(itertools.product(range(32, 480, 64), repeat=2))):
        yield {"x": sample["x"][:, :, :height, :width].copy()}


def lines(_sample: Feed) -> Iterator[Feed]:
    for width in rng.permutation(range(16, 480, 8)):
        yield {"x": rng.standard_normal((rng.integers(1, 4), 3, 48, width), np.float32)}


TRAFFIC = {"minilm": sentences, "minilm_int8": sentences, "ocr_det": pages, "ocr_rec": lines}


def first_sights(runtime: calrt.Runtime, name: str) -> tuple[float, float, bool]:
    """Our time over the peer's, our worst stall in ms, and whether the answers were right."""
    path, sample = corpus.load(name)
    model, peer = runtime.load_sync(path), with_onnxruntime(path, runtime.threads, spins=False)
    seconds, error = [], 0.0
    for feed in TRAFFIC[name](sample):
        start = time.perf_counter()
        got = model.infer_sync(feed)
        middle = time.perf_counter()
        wanted = peer(feed)
        seconds.append((middle - start, time.perf_counter() - middle))
        error = max(error, deviation(list(got.values()), wanted).severity)
    ours, theirs = np.array(seconds).T
    ratio, stall = ours.sum() / theirs.sum(), max(1e3 * (ours - 2 * theirs).max(), 0)
    print(f"{name:12} ratio {ratio:.2f}  worst stall {stall:2.0f} ms  largest error {error:.0e}")
    # One rounding step that falls the other way spreads through an int8 network.
    return ratio, stall, error <= (0.3 if name.endswith("int8") else 1e-2)


def sliced_loop(runtime: calrt.Runtime, folder: Path) -> None:
    onnx.save(onnx.parser.parse_model(LOOP), path := folder / "loop.onnx")
    x = rng.standard_normal((TRIPS, 16), np.float32)
    feed = {"x": x, "trips": np.array(TRIPS), "first": 0 * x[:1]}
    engines = runtime.load_sync(path).infer_sync, with_onnxruntime(path, runtime.threads)
    seconds = []
    for infer in engines * 5:
        start = time.perf_counter()
        infer(feed)
        seconds.append(time.perf_counter() - start)
    ours, theirs = (1e6 * statistics.median(seconds[i::2]) / TRIPS for i in (0, 1))
    print(f"a Loop that slices by its counter: {ours:.1f} us a trip, ratio {ours / theirs:.2f}")


def memory_growth(runtime: calrt.Runtime, count: int) -> float:
    """From when a fifth of the shapes have filled the caches, to the end."""
    model, side = runtime.load_sync(corpus.load("ocr_cls")[0]), int(count**0.5)
    shapes, held = rng.permutation(list(itertools.product(range(33, 33 + side), repeat=2))), []
    for part in np.array_split(shapes, 5):
        for height, width in part:
            model.infer_sync({"x": np.zeros((1, 3, height, width), np.float32)})
        held.append(psutil.Process().memory_info().rss >> 20)
    print(f"MiB after each fifth of {len(shapes):,} image sizes: {held}")
    return held[-1] / held[0]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", type=int, default=10_000, help="for the memory check")
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        os.environ["CALRT_CACHE_DIR"] = folder  # so that a compile in a request would show
        with calrt.Runtime(threads=args.threads) as runtime:
            growth = memory_growth(runtime, args.shapes)
            ratios, stalls, right = zip(*[first_sights(runtime, n) for n in TRAFFIC], strict=True)
            sliced_loop(runtime, Path(folder))
    mean = statistics.geometric_mean(ratios)
    print(f"geometric mean {mean:.2f} (most {MOST_RATIO})")
    misses = mean > MOST_RATIO or max(stalls) > MOST_STALL_MS or growth > MOST_GROWTH
    return int(misses or not all(right))


if __name__ == "__main__":
    sys.exit(main())
