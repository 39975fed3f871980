"""64 sessions of Silero VAD, beside 64 loops that carry the state themselves."""

import argparse
import asyncio
import sys
import time
from collections.abc import Awaitable, Callable
from functools import partial

import numpy as np

import calrt_async as calrt
from benchmarks import corpus
from benchmarks.peers import Infer, with_onnxruntime

STEPS = 100
TOLERANCE = 1e-5

Listen = Callable[[np.ndarray], Awaitable[list[float]]]
"""From a recording's frames to the probability of speech in each."""


async def in_a_session(model: calrt.Model, feed: corpus.Feed, frames: np.ndarray) -> list[float]:
    async with model.session({"state": "stateN"}) as session:
        feeds = ({"input": x, "sr": feed["sr"]} for x in frames)
        return [(await session.infer(each))["output"].item() for each in feeds]


async def in_a_loop(model: calrt.Model, feed: corpus.Feed, frames: np.ndarray) -> list[float]:
    state, answers = np.zeros_like(feed["state"]), []
    for x in frames:
        outputs = await model.infer({"input": x, "sr": feed["sr"], "state": state})
        state = outputs["stateN"]
        answers.append(outputs["output"].item())
    return answers


async def with_the_peer(infer: Infer, feed: corpus.Feed, frames: np.ndarray) -> list[float]:
    """Blocking calls, which is ONNX Runtime's quickest way to run so small a model."""
    state, answers = np.zeros_like(feed["state"]), []
    for x in frames:
        probability, state = infer({"input": x, "sr": feed["sr"], "state": state})
        answers.append(probability.item())
    return answers


def recordings(hum: np.ndarray, count: int) -> np.ndarray:
    """The corpus's frame, swelling and fading under noise, differently in each."""
    rng = np.random.default_rng(0)
    loudness = np.abs(np.cumsum(rng.normal(0, 0.2, (count, STEPS, 1, 1)), axis=1))
    return (loudness * hum + rng.normal(0, 0.01, (count, STEPS, *hum.shape))).astype(np.float32)


async def timed(listen: Listen, audio: np.ndarray) -> tuple[float, np.ndarray]:
    start = time.perf_counter()
    answers = await asyncio.gather(*map(listen, audio))
    return len(audio) * STEPS / (time.perf_counter() - start), np.array(answers)


async def measure(args: argparse.Namespace) -> int:
    path, feed = corpus.load("silero_vad")
    audio = recordings(feed["input"], args.sessions)
    async with calrt.Runtime(threads=args.threads) as runtime:
        model = await runtime.load(path)
        ways: dict[str, Listen] = {
            "sessions": partial(in_a_session, model, feed),
            "loops": partial(in_a_loop, model, feed),
            "onnxruntime": partial(with_the_peer, with_onnxruntime(path, 1), feed),
        }
        turns = [[await timed(way, audio) for way in ways.values()] for _ in range(args.turns)]
    rates = np.array([[rate for rate, _ in turn] for turn in turns])
    gains = np.median(rates[:, :1] / rates, axis=0)  # turn by turn, since the host's speed drifts
    ours, *others = [answers for _, answers in turns[-1]]
    own, *theirs = np.median(rates, axis=0)
    print(f"sessions: {own:,.0f} steps a second")
    for name, rate, gain, answers in zip([*ways][1:], theirs, gains[1:], others, strict=True):
        difference = np.abs(ours - answers).max()
        print(f"{name}: {rate:,.0f}; gain {gain:.2f}; answers differ by {difference:.1e}")
    return int(gains[1] <= 1 or not np.abs(ours - others[0]).max() < TOLERANCE)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--sessions", type=int, default=64)
    parser.add_argument("--turns", type=int, default=9)
    return asyncio.run(measure(parser.parse_args()))


if __name__ == "__main__":
    sys.exit(main())
