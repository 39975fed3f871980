"""Time for a token beside ONNX Runtime GenAI and llama.cpp; load time and memory beside GenAI.

llama.cpp takes part if llama-cpp-python is installed. Memory is measured on Linux only.
"""

import argparse
import importlib.util
import random
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks import generators
from benchmarks.decoder_recipes import PRECISIONS, genai_folder, gguf_file

MEAN_TARGET, WORST_TARGET = 0.9, 1.2
LOAD_TARGET, MEMORY_TARGET = 2.0, 1.25


class Work(NamedTuple):
    streams: int
    prompt: int
    tokens: int


WORKS = {
    "prompt of 512": Work(1, 512, 1),
    "one stream": Work(1, 32, 64),
    "after 2,000": Work(1, 2000, 48),
    "eight streams": Work(8, 32, 48),
}

# Prints the seconds to import and load, those to a first token, and the peak KiB after a chat.
CHILD = """
import sys, time
from benchmarks import generators
start = time.perf_counter()
generate = getattr(generators, "with_" + sys.argv[1])(sys.argv[2], int(sys.argv[3]))
loaded = time.perf_counter()
(times,) = generate([list(range(100, 132))], 64)
peak = next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(loaded - start, times[0] - start, peak)
"""


def milliseconds(generate: generators.Generate, work: Work) -> float:
    """For each token of the prompt if only one follows, else for each once all have begun."""
    prompts = [random.choices(range(100, 10_000), k=work.prompt) for _ in range(work.streams)]
    time.sleep(0.15)  # for the last engine's threads to stop spinning
    start = time.perf_counter()
    streams = generate(prompts, work.tokens)
    begun = max(times[0] for times in streams)
    later = [moment for times in streams for moment in times if moment > begun]
    return 1e3 * ((max(later) - begun) / len(later) if later else (begun - start) / work.prompt)


def compare_speed(precision: str, args: argparse.Namespace) -> list[float]:
    folder = genai_folder(precision)
    engines = {
        "calrt": generators.with_calrt(args.folder or folder, args.threads, args.file),
        "GenAI": generators.with_genai(folder, args.threads),
    }
    if importlib.util.find_spec("llama_cpp"):
        engines["llama.cpp"] = generators.with_llama_cpp(gguf_file(precision), args.threads)
    ratios = []
    for name, work in WORKS.items():
        rounds = [[milliseconds(x, work) for x in engines.values()] for _ in range(args.rounds)]
        ours, *theirs = times = [*map(statistics.median, zip(*rounds, strict=True))]
        ratios.append(ours / min(theirs))
        row = ", ".join(f"{engine} {ms:.2f}" for engine, ms in zip(engines, times, strict=True))
        print(f"{precision}, {name}: {row} ms a token; ratio {ratios[-1]:.2f}", flush=True)
    return ratios


def compare_footprint(args: argparse.Namespace) -> bool:
    def run(engine: str) -> list[float]:
        command = [sys.executable, "-c", CHILD, engine, genai_folder(), str(args.threads)]
        return [*map(float, subprocess.check_output(command).split())]

    run("calrt")  # fills the kernel cache and the page cache
    rounds = [[*run("calrt"), *run("genai")] for _ in range(args.rounds)]
    load, first, peak, *theirs = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"warm load: {load:.2f} s against {theirs[0]:.2f} s, "
        f"ratio {load / theirs[0]:.2f} (most {LOAD_TARGET})\n"
        f"  with a first token: {first:.2f} s against {theirs[1]:.2f} s\n"
        f"peak memory: {peak / 1024:.0f} MiB against {theirs[2] / 1024:.0f} MiB, "
        f"ratio {peak / theirs[2]:.2f} (most {MEMORY_TARGET})",
        flush=True,
    )
    return load <= LOAD_TARGET * theirs[0] and peak <= MEMORY_TARGET * theirs[2]


def main() -> int:
    parts = ["footprint", *PRECISIONS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--folder", type=Path, help="another export of SmolLM2-135M for our speed")
    parser.add_argument("--file", help="which model of that folder")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    passed = "footprint" not in args.only or compare_footprint(args)
    ratios = [x for part in PRECISIONS if part in args.only for x in compare_speed(part, args)]
    if ratios:
        mean, worst = statistics.geometric_mean(ratios), max(ratios)
        print(f"mean {mean:.2f} (most {MEAN_TARGET}), worst {worst:.2f} (most {WORST_TARGET})")
        passed &= mean <= MEAN_TARGET and worst <= WORST_TARGET
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
