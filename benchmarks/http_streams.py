"""The token rate of eight chat streams through `calrt serve`, beside the same in process.

Without a source, it builds SmolLM2-135M at 4 bits. The client shares the cores with the server, so
it does little: it takes each event as it comes, and parses only the usage at the end.
"""

import argparse
import asyncio
import json
import statistics
import sys
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

import calrt_async as calrt
from benchmarks.decoder_recipes import genai_folder
from benchmarks.http_load import HOST, LEAST_RATIO, start_server

STREAMS = 8
SETTINGS = {"max_tokens": 96, "temperature": 0, "ignore_eos": True}

Messages = list[dict[str, str]]


async def in_process(generator: calrt.Generator, messages: Messages) -> int:
    return len([piece async for piece in generator.stream(messages, **SETTINGS)])


async def over_http(port: int, model: str, messages: Messages) -> int:
    asked = {"model": model, "messages": messages, **SETTINGS}
    body = json.dumps(asked | {"stream": True, "stream_options": {"include_usage": True}})
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: {HOST}\r\nContent-Length: {len(body)}"
    reader, writer = await asyncio.open_connection(HOST, port)
    writer.write(f"{head}\r\nConnection: close\r\n\r\n{body}".encode())
    events = [line async for line in reader if line.startswith(b"data: ")]
    writer.close()
    if events[-1:] != [b"data: [DONE]\n"]:
        raise RuntimeError(f"the stream ended with {events[-1:]}")
    return json.loads(events[-2].removeprefix(b"data: "))["usage"]["completion_tokens"]


async def token_rate(stream: Callable[[Messages], Awaitable[int]], round_number: int) -> float:
    topics = range(round_number * STREAMS, (round_number + 1) * STREAMS)
    chats = [[{"role": "user", "content": f"Tell a story of {n} ships."}] for n in topics]
    start = time.perf_counter()
    return sum(await asyncio.gather(*map(stream, chats))) / (time.perf_counter() - start)


async def measure(args: argparse.Namespace) -> bool:
    """Take turns, so that a change in the machine's speed meets both sides."""
    folder = args.source or genai_folder()
    flags = [f"--file={args.file}"] if args.file else []
    with start_server(folder, args.threads, *flags) as (_, port):
        async with calrt.Runtime(threads=args.threads) as runtime:
            generator = await runtime.load_generator(folder, file=args.file)
            sides = partial(in_process, generator), partial(over_http, port, folder.name)
            rounds = [[await token_rate(x, n) for x in sides] for n in range(1 + args.rounds)][1:]
    local, remote = map(statistics.median, zip(*rounds, strict=True))
    ratio = statistics.median(http / here for here, http in rounds)
    print(
        f"{STREAMS} streams: {local:.0f} tokens/s in process, {remote:.0f} over HTTP: "
        f"{ratio:.0%} (target {LEAST_RATIO:.0%})"
    )
    return ratio >= LEAST_RATIO


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", type=Path, help="a chat model's folder")
    parser.add_argument("--file", help="which model of the source")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--threads", type=int, default=2)
    return int(not asyncio.run(measure(parser.parse_args())))


if __name__ == "__main__":
    sys.exit(main())
