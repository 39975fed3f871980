"""Fuzz one reader under caps on memory and time. Only typed errors may come out.

    python -m tests.fuzz.campaign onnx_reader --wide --cases 200000 --keep findings

Each case follows from its number alone, so `--first N --cases 1` repeats a finding. Cases run in
a child process; one that crashes or hangs is reported, and a new child carries on after it.
"""

import argparse
import faulthandler
import os
import random
import resource
import shutil
import signal
import sys
import tempfile
import traceback
from multiprocessing import Array, get_context
from pathlib import Path

TENSOR_BYTES = 32 << 20
PROCESS_BYTES = 3 << 30
RSS_UNIT = 1 if sys.platform == "darwin" else 1024
NEXT, ACCEPTED, REFUSED, FAULTS = range(4)


def run_cases(attempt, stop, seconds, counts, report):
    from calrt_async.errors import CalrtError

    resource.setrlimit(resource.RLIMIT_DATA, (PROCESS_BYTES, PROCESS_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable()
    faulthandler.register(signal.SIGPROF, chain=True)
    while counts[NEXT] < stop:
        # CPU time, so that a busy machine does not look like a hang. The signal ends the process.
        signal.setitimer(signal.ITIMER_PROF, seconds)
        try:
            attempt(random.Random(counts[NEXT]))
            counts[ACCEPTED] += 1
        except CalrtError:
            counts[REFUSED] += 1
        except BaseException as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            report(f"{error!r:.200} at {Path(place.filename).name}:{place.lineno}")
        # A reader that ran into the cap may have called it a refusal. A new child starts low again.
        greedy = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * RSS_UNIT > PROCESS_BYTES // 3
        if greedy:
            report("used too much memory")
        counts[NEXT] += 1
        if greedy:
            return


def main():
    os.environ["CALRT_MAX_BYTES"] = str(TENSOR_BYTES)  # read when the package is imported
    from tests.fuzz.targets import TARGETS

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=TARGETS, nargs="+")
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--cases", type=int, default=1000)
    parser.add_argument("--seconds", type=float, default=60, help="of CPU time for one case")
    parser.add_argument("--wide", action="store_true", help="more seeds, and further on")
    parser.add_argument("--keep", type=Path, help="a folder for the files of the findings")
    args = parser.parse_args()
    faults = 0
    for target in args.target:
        with tempfile.TemporaryDirectory() as folder:
            faults += fuzz(target, TARGETS[target], Path(folder), args)
    return int(faults > 0)


def fuzz(target, prepare, folder, args):
    attempt, stop = prepare(folder, wide=args.wide), args.first + args.cases
    counts = Array("q", [args.first, 0, 0, 0], lock=False)

    def report(fault):
        counts[FAULTS] += 1
        print(f"{target} case {counts[NEXT]}: {fault}", flush=True)
        for case in folder.glob("case.*") if args.keep else ():
            args.keep.mkdir(exist_ok=True)
            shutil.copy(case, args.keep / f"{target}-{counts[NEXT]}{case.suffix}")

    while counts[NEXT] < stop:
        arguments = (attempt, stop, args.seconds, counts, report)
        child = get_context("fork").Process(target=run_cases, args=arguments)
        child.start()
        child.join()
        if child.exitcode:
            report("timed out" if child.exitcode == -signal.SIGPROF else f"exit {child.exitcode}")
            counts[NEXT] += 1
    summary = f"{counts[ACCEPTED]} accepted, {counts[REFUSED]} refused, {counts[FAULTS]} faults"
    print(f"{target}: {summary}", flush=True)
    return counts[FAULTS]


if __name__ == "__main__":
    sys.exit(main())
