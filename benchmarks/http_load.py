"""Throughput of `calrt serve` beside the same model in process, and load shedding at 3x capacity.

The server is a child of this script and listens on loopback. Both share the machine's cores, so
the client does the least that it can: it sends one prepared request over kept-alive connections.
"""

import argparse
import asyncio
import collections
import contextlib
import json
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path

import numpy as np
import psutil

import calrt_async as calrt
from benchmarks import corpus
from calrt_async.serve.tensor_data import datatype_of, to_binary

HOST = "127.0.0.1"
CALLERS = 8
ROUNDS = 4
QUEUE_SIZE = 32
OVERLOAD = 3
MOST_REQUESTS = 20_000  # in one phase
MOST_CONNECTIONS = 256

LEAST_RATIO = 0.85
MOST_GROWTH = 0.03


@contextlib.contextmanager
def start_server(path: Path, threads: int, *flags: str) -> Iterator[tuple[psutil.Process, int]]:
    command = [sys.executable, "-c", "from calrt_async.cli import main; main()", "serve", str(path)]
    command += ["--port=0", f"--threads={threads}", f"--queue-size={QUEUE_SIZE}", *flags]
    with psutil.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as server:
        try:
            for line in server.stdout:
                if match := re.search(rf"http://{HOST}:(\d+)", line):
                    yield server, int(match[1])
                    return
                print(line, end="", file=sys.stderr)
            sys.exit("the server did not start")
        finally:
            server.terminate()


class Client:
    """Sends one request again and again, with its tensors in binary."""

    def __init__(self, port: int, model: str, feed: corpus.Feed) -> None:
        inputs = [
            {
                "name": name,
                "shape": x.shape,
                "datatype": datatype_of(name, x.dtype),
                "parameters": {"binary_data_size": x.nbytes},
            }
            for name, x in feed.items()
        ]
        header = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}).encode()
        body = b"".join([header, *map(to_binary, feed.values())])
        head = (
            f"POST /v2/models/{model}/infer HTTP/1.1\r\nHost: {HOST}\r\n"
            f"Content-Length: {len(body)}\r\nInference-Header-Content-Length: {len(header)}\r\n\r\n"
        )
        self._request = head.encode() + body
        self._port = port
        self._idle: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []

    async def send(self) -> tuple[int, bytes]:
        if self._idle:
            reader, writer = self._idle.pop(0)  # in rotation, or the server would close the oldest
        else:
            reader, writer = await asyncio.open_connection(HOST, self._port, limit=1 << 22)
        writer.write(self._request)
        head = await reader.readuntil(b"\r\n\r\n")
        length = head.partition(b"\r\ncontent-length: ")[2].partition(b"\r\n")[0]
        body = await reader.readexactly(int(length))
        self._idle.append((reader, writer))
        return int(head.split(maxsplit=2)[1]), body

    async def infer(self) -> bytes:
        status, body = await self.send()
        if status != 200:
            raise RuntimeError(f"the server answered {status}: {body[:200]!r}")
        return body

    def disconnect(self) -> None:
        """Call between phases: the server closes connections that stay idle."""
        while self._idle:
            self._idle.pop()[1].close()


async def throughput(call: Callable[[], Awaitable[object]], seconds: float) -> float:
    start, done = time.perf_counter(), 0

    async def caller() -> None:
        nonlocal done
        while time.perf_counter() - start < seconds and done < MOST_REQUESTS:
            await call()
            done += 1

    await asyncio.gather(*(caller() for _ in range(CALLERS)))
    return done / (time.perf_counter() - start)


async def compare(client: Client, path: Path, feed: corpus.Feed, args: argparse.Namespace) -> bool:
    """Take turns, so that a change in the machine's speed meets both sides."""
    async with calrt.Runtime(threads=args.threads) as runtime:
        model = await runtime.load(path)
        *_, expected = (await model.infer(feed)).values()
        got = np.frombuffer((await client.infer())[-expected.nbytes :], expected.dtype)
        np.testing.assert_allclose(got, expected.ravel(), atol=1e-4)
        local, remote = [], []
        for _ in range(ROUNDS):
            client.disconnect()
            local.append(await throughput(lambda: model.infer(feed), args.seconds / ROUNDS))
            remote.append(await throughput(client.infer, args.seconds / ROUNDS))
    ratio = statistics.median(np.divide(remote, local))
    print(
        f"in process {statistics.median(local):.1f}/s, "
        f"over HTTP {statistics.median(remote):.1f}/s: {ratio:.0%} (target {LEAST_RATIO:.0%})"
    )
    return ratio >= LEAST_RATIO


async def overload(client: Client, server: psutil.Process, seconds: float) -> bool:
    """Requests arrive on schedule, whether or not earlier ones have been answered."""
    capacity = await throughput(client.infer, seconds / ROUNDS)
    rate = OVERLOAD * capacity
    statuses: collections.Counter[int] = collections.Counter()
    resident: list[int] = []
    connections = asyncio.Semaphore(MOST_CONNECTIONS)

    async def arrive() -> None:
        async with connections:
            status, _ = await client.send()
        statuses[status] += 1

    count = min(int(rate * seconds), MOST_REQUESTS)
    start = time.perf_counter()
    async with asyncio.TaskGroup() as tasks:
        for index in range(count):
            await asyncio.sleep(start + index / rate - time.perf_counter())
            tasks.create_task(arrive())
            if index % max(count // 30, 1) == 0:
                resident.append(server.memory_info().rss)
    served = statuses[200] / (time.perf_counter() - start)
    # The queue fills in the first third; from then on memory should stay where it is.
    settled, last = max(resident[: len(resident) // 3 + 1]), max(resident)
    print(
        f"{count} requests at {rate:.0f}/s: statuses {dict(statuses)}, {served:.1f}/s served "
        f"({served / capacity:.0%} of capacity); the server's memory went from "
        f"{settled / 2**20:.1f} to {last / 2**20:.1f} MiB"
    )
    return set(statuses) == {200, 429} and last <= settled * (1 + MOST_GROWTH)


async def measure(args: argparse.Namespace) -> bool:
    path, feed = corpus.load(args.model)
    with start_server(path, args.threads) as (server, port):
        client = Client(port, path.stem, feed)
        try:
            fast = await compare(client, path, feed, args)
            sheds = await overload(client, server, args.seconds)
        finally:
            client.disconnect()
    return fast and sheds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="minilm", choices=corpus.NAMES)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=12, help="for each of three measurements")
    return 0 if asyncio.run(measure(parser.parse_args())) else 1


if __name__ == "__main__":
    sys.exit(main())
