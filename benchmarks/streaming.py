"""Streams of text: pauses beside a long prompt, the cost of a second turn, and growth of memory.

Without a source, it builds SmolLM2-135M at 4 bits with ONNX Runtime GenAI's builder.
"""

import argparse
import asyncio
import random
import statistics
import sys
import time
from itertools import pairwise

import psutil

import calrt_async as calrt
from benchmarks.corpus import TEXT
from benchmarks.decoder_recipes import genai_folder

LONG_PROMPT = 2000
ROUNDS = 3
CALLERS = 8
PARTS = 10
MOST_PAUSE = 0.2
MOST_TURN_COST = 1.5
MOST_GROWTH_MIB = 16

rng = random.Random(0)


def fresh_ids(count: int) -> list[int]:
    """A prompt of which no cache has seen the start."""
    return [rng.randrange(100, 10_000) for _ in range(count)]


async def first_token(generator: calrt.Generator, prompt: object) -> tuple[calrt.Answer, float]:
    start = time.perf_counter()
    answer = await generator.generate(prompt, max_tokens=1)
    return answer, time.perf_counter() - start


async def pauses(generator: calrt.Generator) -> bool:
    """The prompt's time is taken alone, so that slowing it down cannot flatter the ratio."""
    alone, beside, longest = [], [], []
    for _ in range(ROUNDS):
        alone.append((await first_token(generator, fresh_ids(LONG_PROMPT)))[1])
        arrivals, intruder = [], None
        async for _ in generator.stream(fresh_ids(16), ignore_eos=True):
            arrivals.append(time.perf_counter())
            if len(arrivals) == 4:
                intruder = asyncio.create_task(first_token(generator, fresh_ids(LONG_PROMPT)))
            elif intruder and intruder.done():
                break
        beside.append((await intruder)[1])
        longest.append(max(after - before for before, after in pairwise(arrivals[3:])))
    prompt, shared, pause = map(statistics.median, (alone, beside, longest))
    print(f"a prompt of {LONG_PROMPT} tokens: {prompt:.2f} s alone, {shared:.2f} s beside a stream")
    print(f"  whose longest pause is {pause:.3f} s: {pause / prompt:.2f} of it (most {MOST_PAUSE})")
    return pause / prompt < MOST_PAUSE


async def second_turn(generator: calrt.Generator) -> bool:
    firsts, seconds, references, surplus = [], [], [], 0
    for _ in range(ROUNDS):
        chat = [{"role": "user", "content": f"{rng.random()} {TEXT * 2} What happened?"}]
        firsts.append((await first_token(generator, chat))[1])
        before = await generator.generate(chat, max_tokens=24)
        chat.append({"role": "assistant", "content": before.text})
        chat.append({"role": "user", "content": "Who kept the crew ashore, and for how long?"})
        after, seconds_taken = await first_token(generator, chat)
        seconds.append(seconds_taken)
        # An answer's last token has been chosen, but has not been through the model.
        new = after.prompt_length - (before.prompt_length + len(before.tokens) - 1)
        surplus = max(surplus, after.prompt_length - after.reused_length - new)
        references.append((await first_token(generator, fresh_ids(new)))[1])
    first, second, reference = map(statistics.median, (firsts, seconds, references))
    print(f"a chat's first turn, of {before.prompt_length} tokens: {first:.3f} s to a token")
    print(f"  its second, with {new} new ones: {second:.3f} s, and {surplus} computed again")
    print(f"  {second / reference:.2f} of the time of so many alone (most {MOST_TURN_COST})")
    return surplus == 0 and second / reference <= MOST_TURN_COST


async def memory(generator: calrt.Generator, streams: int) -> bool:
    """Every third stream is ended early: by `break`, or by cancelling its task at any moment."""
    whole = early = 0

    async def read(most: int) -> int:
        count = 0
        prompt = fresh_ids(rng.randrange(4, 24))
        async for _ in generator.stream(prompt, max_tokens=8, ignore_eos=True):
            if (count := count + 1) == most:
                break
        return count

    async def caller(numbers: range) -> None:
        nonlocal whole, early
        for number in numbers:
            if number % 3:
                count = await read(0)
                whole += count == 8
            elif number % 2:
                await read(rng.randrange(1, 5))
                early += 1
            else:
                task = asyncio.create_task(read(0))
                await asyncio.sleep(rng.uniform(0, 0.05))
                task.cancel()
                early += 1

    resident, size = [], streams // PARTS
    for start in range(0, size * PARTS, size):
        shares = (range(start + index, start + size, CALLERS) for index in range(CALLERS))
        await asyncio.gather(*map(caller, shares))
        await asyncio.sleep(0.1)  # The last cancelled steps come to their end.
        resident.append(psutil.Process().memory_info().rss / 2**20)
    stats, growth = generator.stats(), resident[-1] - max(resident[:2])
    left = stats.running + stats.queued + stats.waiting
    print(f"{whole} whole streams and {early} ended early, with {left} steps left over")
    print(f"  resident MiB after each tenth: {' '.join(f'{each:.0f}' for each in resident)}")
    print(f"  growth after the first fifth: {growth:.1f} MiB (most {MOST_GROWTH_MIB})")
    return whole + early == size * PARTS and not left and growth <= MOST_GROWTH_MIB


async def measure(args: argparse.Namespace) -> bool:
    source, passed = args.source or genai_folder(), True
    checks = {
        "memory": lambda generator: memory(generator, args.streams),
        "turn": second_turn,
        "pauses": pauses,
    }
    async with calrt.Runtime(threads=args.threads) as runtime:
        generator = await runtime.load_generator(source, file=args.file)
        for name, check in checks.items():  # memory first, before long prompts leave their caches
            if name in args.only:
                passed &= await check(generator)
    return passed


def main() -> int:
    names = ["memory", "turn", "pauses"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", help="a chat model's folder, or hf://OWNER/REPO")
    parser.add_argument("--file", help="which model of the source")
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--streams", type=int, default=1000)
    parser.add_argument("--threads", type=int, default=2)
    return int(not asyncio.run(measure(parser.parse_args())))


if __name__ == "__main__":
    sys.exit(main())
