"""Lost requests and growth of memory while `calrt serve --reload` swaps a model under load.

The file is in turn overwritten in place and replaced by a rename. Each version has the same
weights, so every answer has to be the same, bit for bit.
"""

import argparse
import asyncio
import collections
import re
import shutil
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil

from benchmarks import corpus
from benchmarks.http_load import HOST, Client, start_server
from calrt_async.serve.reloading import POLL_SECONDS

CALLERS = 4
PATIENCE_SECONDS = 120
MOST_GROWTH = 0.05


def replace(original: Path, served: Path, in_place: bool) -> None:
    shutil.copyfile(original, written := served if in_place else served.with_suffix(".new"))
    written.replace(served)


def wait_for_reload(port: int, count: int) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    with httpx.Client(base_url=f"http://{HOST}:{port}", trust_env=False) as web:
        while not re.search(rf'outcome="loaded"}} {count}\.0', web.get("/metrics").text):
            if time.monotonic() > deadline:
                raise TimeoutError(f"reload {count} did not come")
            time.sleep(0.2)
    time.sleep(1.5 * POLL_SECONDS)  # by when the old model is free


async def measure(args: argparse.Namespace, folder: Path) -> bool:
    original, feed = corpus.load(args.model)
    served = Path(shutil.copy(original, folder))
    outcomes: collections.Counter[str] = collections.Counter()
    waits: list[float] = []
    resident: list[float] = []

    async def call(client: Client, expected: tuple[int, bytes]) -> None:
        while len(resident) < args.reloads:
            start = time.perf_counter()
            outcomes["right" if await client.send() == expected else "lost"] += 1
            waits.append(time.perf_counter() - start)

    def reload(server: psutil.Process, port: int) -> None:
        for count in range(1, args.reloads + 1):
            replace(original, served, in_place=count % 2 == 1)
            wait_for_reload(port, count)
            resident.append(server.memory_info().rss / 2**20)

    with start_server(served, args.threads, "--reload") as (server, port):
        client = Client(port, served.stem, feed)
        expected = 200, await client.infer()
        callers = (call(client, expected) for _ in range(CALLERS))
        await asyncio.gather(asyncio.to_thread(reload, server, port), *callers)
        client.disconnect()
    growth = resident[-1] / max(resident[:2]) - 1
    print(
        f"{args.reloads} reloads of {original.stat().st_size / 2**20:.0f} MiB: "
        f"{outcomes['lost']} of {outcomes.total()} requests lost or wrong; "
        f"the median took {sorted(waits)[len(waits) // 2]:.3f} s, and the longest {max(waits):.3f}"
    )
    print(f"  resident MiB after each: {' '.join(f'{each:.0f}' for each in resident)}")
    print(f"  growth after the second: {growth:.1%} (most {MOST_GROWTH:.0%})")
    return not outcomes["lost"] and growth <= MOST_GROWTH


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="minilm", choices=corpus.NAMES)
    parser.add_argument("--reloads", type=int, default=10)
    parser.add_argument("--threads", type=int, default=2)
    with tempfile.TemporaryDirectory() as folder:
        return int(not asyncio.run(measure(parser.parse_args(), Path(folder))))


if __name__ == "__main__":
    sys.exit(main())
