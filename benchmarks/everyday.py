"""One request at a time on fused, quantized, recurrent and classic files, over the faster peer."""

import sys

from benchmarks.everyday_recipes import RECIPES
from benchmarks.latency import Targets, run_set


def main() -> int:
    return run_set(__doc__, RECIPES, Targets(mean=1.0, worst=3.0), threads=[2])


if __name__ == "__main__":
    sys.exit(main())
