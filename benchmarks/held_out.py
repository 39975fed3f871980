"""One request at a time on published models that were never tuned on, over the faster peer."""

import sys

from benchmarks.held_out_recipes import RECIPES
from benchmarks.latency import Targets, run_set


def main() -> int:
    return run_set(__doc__, RECIPES, Targets(mean=0.8, worst=1.0), threads=[2, 1])


if __name__ == "__main__":
    sys.exit(main())
