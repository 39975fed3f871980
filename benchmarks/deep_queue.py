"""A card that completes by callback, driven by one thread: its rate, and what it costs `xg`."""

import argparse
import asyncio
import itertools
import queue
import statistics
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np
import onnx
import onnx.parser
from onnx import numpy_helper

import calrt_async as calrt
from calrt_async.backend import (
    BackendInfo,
    DeviceInfo,
    Graph,
    ModelSource,
    Node,
    Request,
    hookimpl,
)

DEPTH = 32
LATENCY = 0.05
IDEAL_RATE = DEPTH / LATENCY
CALLERS = 2 * DEPTH
LEAST_SHARE = 0.9
MOST_SLOWDOWN = 1.25
TOLERANCE = 1e-4
WIDTH = 64
BYSTANDER_PAUSE = 0.005

WHOLE = "y = MatMul(x, w)"
SPLIT = "a = Tanh(x)  b = MatMul(a, w)  y = Relu(b)"
ANSWERS: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    WHOLE: lambda x, w: x @ w,
    SPLIT: lambda x, w: np.maximum(np.tanh(x) @ w, 0),
}


class Card:
    """A plugin whose device multiplies by a matrix. Its one thread stands for the interrupts."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._complete_in_order)

    def _complete_in_order(self) -> None:
        for due, x, weight, future in iter(self._jobs.get, None):
            y = x @ weight
            if (remaining := due - time.perf_counter()) > 0:
                time.sleep(remaining)
            future.set_result([y])

    @hookimpl
    def calrt_backend(self) -> BackendInfo:
        return BackendInfo(name="card", api_version=1)

    @hookimpl
    def calrt_discover(self) -> list[DeviceInfo]:
        return [DeviceInfo(name="card:0", slots=DEPTH, simulated=True)]

    @hookimpl
    def calrt_open(self) -> "Card":
        self._thread.start()
        return self

    @hookimpl
    def calrt_close(self) -> None:
        self._jobs.put(None)
        self._thread.join()

    @hookimpl
    def calrt_refuse_nodes(self, graph: Graph) -> dict[Node, str]:
        return {
            node: "the card has only MatMul" for node in graph.nodes if node.op_type != "MatMul"
        }

    @hookimpl
    def calrt_configure(self, model: ModelSource) -> np.ndarray:
        (node,) = model.graph.nodes
        return np.array(model.graph.constants[node.inputs[1]])

    @hookimpl
    def calrt_submit(self, configured: np.ndarray, request: Request) -> Future[Sequence[Any]]:
        future: Future[Sequence[Any]] = Future()
        self._jobs.put((time.perf_counter() + LATENCY, request.inputs[0], configured, future))
        return future


class Client:
    """A loaded model, with inputs whose answers are known from float64 numpy."""

    def __init__(self, runtime: calrt.Runtime, nodes: str, device: str) -> None:
        rng = np.random.default_rng(0)
        weight = rng.standard_normal((WIDTH, WIDTH), np.float32) / 8
        proto = onnx.parser.parse_model(
            '<ir_version: 8, opset_import: ["": 17]>'
            f"g (float[1,{WIDTH}] x) => (float[1,{WIDTH}] y) {{ {nodes} }}"
        )
        proto.graph.initializer.append(numpy_helper.from_array(weight, "w"))
        self._model = runtime.load_sync(proto, device=device)
        self._inputs = rng.standard_normal((4 * CALLERS, 1, WIDTH), np.float32)
        self._expected = ANSWERS[nodes](self._inputs.astype(np.float64), weight)
        self._turns = itertools.cycle(range(len(self._inputs)))
        self._answers: list[tuple[int, np.ndarray]] = []

    async def request(self) -> None:
        # `infer` would run so small a model on the loop's thread, and never need the worker.
        index = next(self._turns)
        outputs = await self._model.submit({"x": self._inputs[index]})
        self._answers.append((index, outputs["y"]))

    def count_wrong(self) -> int:
        right = (np.allclose(y, self._expected[i], 0, TOLERANCE) for i, y in self._answers)
        return len(self._answers) - sum(right)


async def latencies(bystander: Client, seconds: float) -> list[float]:
    times, until = [], time.perf_counter() + seconds
    while (start := time.perf_counter()) < until:
        await bystander.request()
        times.append(time.perf_counter() - start)
        await asyncio.sleep(BYSTANDER_PAUSE)
    return times


async def saturate(client: Client, bystander: Client, seconds: float) -> tuple[float, list[float]]:
    """The card's requests a second once its queue is full, and the bystander's times meanwhile."""
    ends: list[float] = []
    stopping = False

    async def caller() -> None:
        while not stopping:
            await client.request()
            ends.append(time.perf_counter())

    callers = asyncio.gather(*(caller() for _ in range(CALLERS)))
    await asyncio.sleep(2 * LATENCY)
    first = len(ends)
    times = await latencies(bystander, seconds)
    # Completions come in waves, so only a whole number of rounds gives the true rate.
    count = (len(ends) - 1 - first) // DEPTH * DEPTH
    stopping = True
    await callers
    return count / (ends[first + count] - ends[first]) if count > 0 else 0.0, times


async def report(runtime: calrt.Runtime, seconds: float, turns: int) -> bool:
    """Whether every target was met. The card's states take turns, to meet the same noise."""
    bystander = Client(runtime, WHOLE, "xg")
    clients = {"whole": Client(runtime, WHOLE, "card"), "split": Client(runtime, SPLIT, "card")}
    for client in (bystander, *clients.values()):
        await client.request()
    rates: dict[str, list[float]] = {name: [] for name in clients}
    times: dict[str, list[float]] = {name: [] for name in ("idle", *clients)}
    for _ in range(turns):
        times["idle"] += await latencies(bystander, seconds)
        for name, client in clients.items():
            rate, meanwhile = await saturate(client, bystander, seconds)
            rates[name].append(rate)
            times[name] += meanwhile

    idle, tail = 1e3 * np.percentile(times["idle"], [50, 99])
    print(f"idle  {'':26} xg in ms: p50 {idle:5.2f}  p99 {tail:5.2f}")
    met = True
    for name in clients:
        rate = statistics.median(rates[name])
        median, tail = 1e3 * np.percentile(times[name], [50, 99])
        print(
            f"{name} {rate:4.0f} /s, {rate / IDEAL_RATE:5.1%} of ideal;  "
            f"xg in ms: p50 {median:5.2f}  p99 {tail:5.2f}; p50 over idle {median / idle:.2f}"
        )
        met &= rate >= LEAST_SHARE * IDEAL_RATE and median <= MOST_SLOWDOWN * idle
    wrong = sum(client.count_wrong() for client in (bystander, *clients.values()))
    print(f"targets: {LEAST_SHARE:.0%} of {IDEAL_RATE:g} /s, and {MOST_SLOWDOWN} over idle")
    print(f"{wrong} wrong answers")
    return met and not wrong


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=1, help="of each turn")
    parser.add_argument("--turns", type=int, default=5)
    args = parser.parse_args()

    with calrt.Runtime(threads=args.threads, plugins=[Card()]) as runtime:
        return int(not asyncio.run(report(runtime, args.seconds, args.turns)))


if __name__ == "__main__":
    sys.exit(main())
