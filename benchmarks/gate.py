"""Whether `calrt bench --baseline` fails a backend that is 30% slower, and passes it unchanged.

    python -m benchmarks.gate [NAME] [--runs 10] [--duration 1.5] [--reports FOLDER]

This module is also the backend: `xg` under another name and as the default device, which holds on
to each answer for a share of the time that it took. Every run is the real command in a process of
its own, with the default allowance. The baselines are saved first, so they grow older as it goes.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from calrt_async.backend import BackendInfo, DeviceInfo, hookimpl
from calrt_xg import hooks as xg

SLOWDOWN = 0.3
LEAST_RIGHT = 0.9
BASELINES = 2
DRAG = "CALRT_BENCHMARK_DRAG"  # not a setting, so that nothing in a report gives it away

calrt_open, calrt_close = xg.calrt_open, xg.calrt_close
calrt_configure, calrt_release = xg.calrt_configure, xg.calrt_release


@hookimpl
def calrt_backend():
    return BackendInfo(name="dragged", api_version=1)


@hookimpl
def calrt_discover():
    return [DeviceInfo(name="dragged:0", priority=1000)]


@hookimpl
def calrt_infer(device, configured, request):
    start = time.perf_counter()
    outputs = xg.calrt_infer(device, configured, request)
    if drag := float(os.environ[DRAG]):
        time.sleep(drag * (time.perf_counter() - start))
    return outputs


def install(folder: Path) -> dict[str, str]:
    """An environment in which this module is an installed plugin."""
    metadata = folder / "dragged-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: dragged\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[calrt_async]\ndragged = benchmarks.gate\n")
    paths = [folder, Path(__file__).parents[1], os.environ.get("PYTHONPATH")]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, filter(None, paths)))}


def main() -> int:
    from benchmarks import corpus
    from calrt_async.bench.report import read_report

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("name", nargs="?", default="minilm_int8", metavar="NAME")
    parser.add_argument("--runs", type=int, default=10, help="unchanged, and as many slowed")
    parser.add_argument("--duration", type=float, default=1.5, help="seconds a scenario")
    parser.add_argument("--reports", type=Path, default=Path("build/gate"), metavar="FOLDER")
    arguments = parser.parse_args()
    arguments.reports.mkdir(parents=True, exist_ok=True)
    model, feed = corpus.load(arguments.name)

    with tempfile.TemporaryDirectory() as scratch:
        environment, inputs = install(Path(scratch)), Path(scratch, "inputs.npz")
        np.savez(inputs, **feed)

        def passes(output: Path, drag: float, *flags: object) -> bool:
            output.unlink(missing_ok=True)
            options = ["--inputs", inputs, "-d", "dragged", "--duration", arguments.duration]
            command = ["-m", "calrt_async.cli", "bench", model, *options, "-o", output, *flags]
            finished = subprocess.run(
                [sys.executable, *map(str, command)],
                env={**environment, DRAG: str(drag)},
                capture_output=True,
                text=True,
            )
            report = read_report(output) if output.exists() else None
            if report is None or report.results[0].failure:
                raise SystemExit(f"the command broke:\n{finished.stdout}{finished.stderr}")
            print(f"{output.stem}: exit status {finished.returncode}", flush=True)
            for check in report.gate:
                print(f"    {check.text}")
            return finished.returncode == 0

        baselines = [arguments.reports / f"baseline{n}.json" for n in range(BASELINES)]
        for baseline in baselines:
            passes(baseline, 0)
        passed = caught = 0
        for n in range(arguments.runs):
            flags = ("--baseline", baselines[n % BASELINES])
            passed += passes(arguments.reports / f"unchanged{n}.json", 0, *flags)
            caught += not passes(arguments.reports / f"slowed{n}.json", SLOWDOWN, *flags)

    print(f"\nunchanged: {passed} of {arguments.runs} passed")
    print(f"{SLOWDOWN:.0%} slower: {caught} of {arguments.runs} failed")
    return 0 if caught == arguments.runs and passed >= LEAST_RIGHT * arguments.runs else 1


if __name__ == "__main__":
    sys.exit(main())
