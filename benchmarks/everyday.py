"""One request at a time on fused, quantized, recurrent and classic files, over the faster peer."""

import argparse
import sys

from benchmarks.everyday_recipes import RECIPES
from benchmarks.latency import Targets, compare

TARGETS = Targets(mean=1.0, worst=3.0)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(RECIPES), metavar="NAME")
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    passed, _ = compare(args.names, RECIPES, args.threads, TARGETS)
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
