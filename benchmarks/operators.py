"""Every operator by itself at a realistic size, over ONNX Runtime's time.

python -m benchmarks.operators [OPERATOR ...]
"""

import argparse
import fnmatch
import math
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import calrt_async as calrt
from benchmarks import peers
from benchmarks.operator_cases import CASES
from benchmarks.operator_cases.case import Case
from calrt_async.bench.deviation import deviation, worst
from calrt_async.formats.onnx_contrib import BY_DOMAIN

TOLERANCE, INTEGER_TOLERANCE = 1e-3, 1e-2  # a code may round the other way
FEWEST_CALLS, WORST_SHOWN = 3, 10
RANDOM = ("Bernoulli", "Multinomial", "Random")


class Result(NamedTuple):
    title: str
    ours: float
    theirs: float
    """NaN if ONNX Runtime cannot run the case."""
    is_right: bool

    @property
    def ratio(self) -> float:
        return self.ours / self.theirs

    def __str__(self) -> str:
        peer = "" if math.isnan(self.theirs) else f"{1e3 * self.theirs:10.3f}{self.ratio:8.2f}"
        return f"{self.title:48}{1e3 * self.ours:10.3f}{peer}{'' if self.is_right else '  WRONG'}"


def timed(call: Callable[[], Any], seconds: float) -> tuple[Any, float]:
    """What the first call gives, and the median time of those that follow."""
    answer, times = call(), []
    while len(times) < FEWEST_CALLS or sum(times) < seconds:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return answer, statistics.median(times)


def measure(runtime: calrt.Runtime, case: Case, threads: int, seconds: float) -> Result:
    source, feed = case.build()
    model = runtime.load_sync(source)
    outputs, ours = timed(partial(model.infer_sync, feed), seconds)
    model.unload().result()
    try:  # The session ends with this line, and so its threads stop spinning.
        expected, theirs = timed(partial(peers.with_onnxruntime(source, threads), feed), seconds)
    except Exception:  # ONNX Runtime's errors share no other base
        return Result(case.title, ours, math.nan, True)
    error = worst(map(deviation, outputs.values(), expected)).severity
    is_coded = getattr(expected[0], "itemsize", 0) == 1 or case.op_type == "DynamicQuantizeLSTM"
    is_right = error <= (INTEGER_TOLERANCE if is_coded else TOLERANCE)
    return Result(case.title, ours, theirs, is_right or case.op_type.startswith(RANDOM))


def without_a_case(runtime: calrt.Runtime) -> list[str]:
    known = {(info.domain, info.name) for info in runtime.operators()} | BY_DOMAIN.keys()
    covered = {(case.domain, case.op_type) for case in CASES}
    return sorted(f"{domain}.{name}".lstrip(".") for domain, name in known - covered)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="OPERATOR", help="such as Conv or 'Reduce*'")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=0.1, help="for each case and engine")
    args = parser.parse_args()
    chosen = {name: fnmatch.filter({case.op_type for case in CASES}, name) for name in args.names}
    if unknown := [name for name, found in chosen.items() if not found]:
        parser.error(f"no case for {', '.join(unknown)}")
    cases = [c for c in CASES if not chosen or any(c.op_type in found for found in chosen.values())]

    print(f"{'ms, and a ratio below 1 is faster':48}{'calrt':>10}{'ORT':>10}{'ratio':>8}")
    results = []
    with calrt.Runtime(threads=args.threads) as runtime:
        missing = without_a_case(runtime)
        for case in cases:
            try:
                results.append(measure(runtime, case, args.threads, args.seconds))
            except calrt.CalrtError as error:
                print(f"{case.title}: {error}", file=sys.stderr)
                results.append(Result(case.title, math.nan, math.nan, False))
            print(results[-1], flush=True)

    compared = sorted([r for r in results if not math.isnan(r.ratio)], key=lambda r: -r.ratio)
    if compared:
        mean = statistics.geometric_mean(result.ratio for result in compared)
        print(f"\ngeometric mean {mean:.2f}, over the {len(compared)} cases that both run; worst:")
        print(*compared[:WORST_SHOWN], sep="\n")
    if missing:
        print(f"\noperators without a case: {', '.join(missing)}")
    return int(not all(result.is_right for result in results))


if __name__ == "__main__":
    sys.exit(main())
