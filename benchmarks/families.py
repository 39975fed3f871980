"""Answers and times beside ONNX Runtime's on further model families, with 32 generated tokens.

python -m benchmarks.families [NAME ...]
"""

import argparse
import asyncio
import sys
import time
from functools import partial

import numpy as np

import calrt_async
from benchmarks import corpus, peers
from benchmarks.corpus import Feed
from benchmarks.family_recipes import RECIPES
from benchmarks.latency import median_times

TOKENS = 32
TOLERANCE = {"float32": 1e-3, "float16": 1e-2}


def generate(infer: peers.Infer, feed: Feed) -> list[int]:
    """Decode greedily, handing each step's cache to the next."""
    cache_names = [name for name in feed if name.startswith("past.")]
    tokens: list[int] = []
    for _ in range(TOKENS):
        logits, *cache = infer(feed)
        tokens.append(int(logits[0, -1].argmax()))
        feed = {
            "input_ids": np.array([tokens[-1:]], np.int64),
            "attention_mask": np.ones((1, feed["attention_mask"].shape[1] + 1), np.int64),
            **dict(zip(cache_names, cache, strict=True)),
        }
    return tokens


def relative_error(got: np.ndarray, expected: np.ndarray) -> float:
    if (got.dtype, got.shape) != (expected.dtype, expected.shape):
        return np.inf
    wide = expected.astype(np.float64)
    return float(np.nan_to_num(np.linalg.norm(got - wide) / np.linalg.norm(wide), nan=np.inf))


def check(name: str, threads: int) -> bool:
    path, feed = corpus.load(name, recipes=RECIPES)
    theirs = peers.with_onnxruntime(path, threads)
    with calrt_async.Runtime(threads=threads) as runtime:
        model = runtime.load_sync(path)

        def ours(inputs: Feed) -> list[np.ndarray]:
            return list(model.infer_sync(inputs).values())

        expected = theirs(feed)
        error = max(relative_error(*pair) for pair in zip(ours(feed), expected, strict=True))
        right = error <= TOLERANCE[expected[0].dtype.name]
        calls = {"calrt": partial(ours, feed), "onnxruntime": partial(theirs, feed)}
        times = asyncio.run(median_times(calls))
        ratio = times["calrt"] / times["onnxruntime"]
        line = f"{name:16} error {error:.1e}  time ratio {ratio:.2f}"
        if "past.0.key" in feed:
            start = time.perf_counter()
            tokens = generate(ours, feed)
            middle = time.perf_counter()
            same = tokens == generate(theirs, feed)
            ratio = (middle - start) / (time.perf_counter() - middle)
            line += f"  {TOKENS} tokens {'equal' if same else 'differ'}, time ratio {ratio:.2f}"
            right = right and same
    print(line, "ok" if right else "WRONG", sep="  ", flush=True)
    return right


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(RECIPES), metavar="NAME")
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    results = [check(name, arguments.threads) for name in arguments.names]
    print(f"{sum(results)} of {len(results)} match ONNX Runtime; a ratio below 1 is faster")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
