"""Time from process start to the first result, and peak memory, beside ONNX Runtime. Linux only."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time

from benchmarks import corpus

TIME_TARGET, COLD_TARGET, MEMORY_TARGET = 2.5, 10, 1.25

# Each prints its resident KiB after its imports, and its peak after the first result.
CHILD = """
import sys
import numpy as np
def status(field):
    return next(line.split()[1] for line in open("/proc/self/status") if line.startswith(field))
{imports}
imported, path = status("VmRSS"), sys.argv[1]
feed = dict(np.load(path.removesuffix("onnx") + "npz"))
{infer}
print(imported, status("VmHWM"), flush=True)
"""
ENGINES = {
    "calrt": CHILD.format(
        imports="import calrt_async as calrt, calrt_async.compiler, llvmlite.binding, onnx",
        infer="runtime = calrt.Runtime(threads=2); runtime.load_sync(path).infer_sync(feed)",
    ),
    "onnxruntime": CHILD.format(
        imports="import onnxruntime as ort",
        infer="options = ort.SessionOptions(); options.intra_op_num_threads = 2\n"
        "session = ort.InferenceSession(path, options); session.run(None, feed)",
    ),
}


def first_result(engine: str, name: str, **environment: str) -> tuple[float, float]:
    """Seconds, and MiB at the peak beyond the imports."""
    command = [sys.executable, "-c", ENGINES[engine], str(corpus.load(name)[0])]
    start = time.perf_counter()
    with subprocess.Popen(command, env=os.environ | environment, stdout=subprocess.PIPE) as child:
        imported, peak = map(int, child.stdout.readline().split())
        return time.perf_counter() - start, (peak - imported) / 1024


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["resnet50", "distilgpt2"])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    passed = True
    for name in args.names:
        first_result("calrt", name)  # fills the kernel cache and the page cache
        rounds = [[first_result(engine, name) for engine in ENGINES] for _ in range(args.rounds)]
        (seconds, memory), (peer_seconds, peer_memory) = (
            map(statistics.median, zip(*runs, strict=True)) for runs in zip(*rounds, strict=True)
        )
        with tempfile.TemporaryDirectory() as empty:
            cold, _ = first_result("calrt", name, CALRT_CACHE_DIR=empty)
        print(
            f"{name}: first result {seconds:.2f} s against {peer_seconds:.2f} s, "
            f"ratio {seconds / peer_seconds:.2f} (most {TIME_TARGET}); "
            f"{cold:.1f} s with no cached kernels, "
            f"ratio {cold / peer_seconds:.1f} (most {COLD_TARGET})\n"
            f"{name}: peak {memory:.0f} MiB against {peer_memory:.0f} MiB, "
            f"ratio {memory / peer_memory:.2f} (most {MEMORY_TARGET})",
            flush=True,
        )
        passed &= seconds <= TIME_TARGET * peer_seconds and cold <= COLD_TARGET * peer_seconds
        passed &= memory <= MEMORY_TARGET * peer_memory
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
