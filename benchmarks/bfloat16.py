"""The error of `precision="bfloat16"`, and its time over that of OpenVINO in bfloat16.

A CPU without the instruction computes the same sums without it. That gives the error, and no time.
"""

import argparse
import asyncio
import statistics
import sys
from functools import partial
from unittest import mock

import calrt_async as calrt
from benchmarks import corpus, peers
from benchmarks.latency import median_times
from calrt_async.bench.deviation import deviation, worst
from calrt_async.compiler.passes import bfloat16

MOST_ERROR, MOST_RATIO = 0.02, 0.9


async def measure(name: str, threads: int, *, is_timed: bool) -> tuple[float, float | None]:
    path, feed = corpus.load(name)
    expected = peers.with_onnxruntime(path, threads)(feed)
    async with calrt.Runtime(threads=threads) as runtime:
        with mock.patch.object(bfloat16, "is_faster", return_value=True):
            model = await runtime.load(path, precision="bfloat16")
        error = worst(map(deviation, (await model.infer(feed)).values(), expected)).severity
        if not is_timed:
            return error, None
        theirs = partial(peers.with_openvino(path, threads, "bf16"), feed)
        times = await median_times({"calrt": partial(model.infer, feed), "openvino": theirs})
    return error, times["calrt"] / times["openvino"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["resnet50", "minilm", "distilbert"])
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    passed, ratios = True, []
    for name in args.names:
        error, ratio = asyncio.run(measure(name, args.threads, is_timed=bfloat16.is_faster()))
        passed &= error <= MOST_ERROR
        ratios += [ratio] if ratio else []
        shown = f"ratio {ratio:.2f}" if ratio else "not timed: the CPU lacks the instruction"
        print(f"{name:17} error {error:.1e}  {shown}", flush=True)
    return int(not passed or (bool(ratios) and statistics.geometric_mean(ratios) > MOST_RATIO))


if __name__ == "__main__":
    sys.exit(main())
