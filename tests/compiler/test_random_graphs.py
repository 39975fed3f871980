"""Random graphs keep their meaning.

`python -m tests.compiler.test_random_graphs FIRST STOP` runs a longer range of seeds.
"""

import logging
import sys
from collections import Counter

import ml_dtypes
import numpy as np
import pytest

from calrt_async.compiler.passes import OPTIMISATIONS
from calrt_async.engine.executor import Executor
from calrt_async.kernels.team import Seat
from tests.support.engine import assert_plan_is_as_if_walked, compile_model
from tests.support.graph_oracle import Certainty, Unfit, expect
from tests.support.random_graphs import TrickyGraph

SHAPES = [(1, 3, 7, 6), (2, 16, 8, 9), (1, 16, 6, 6), (2, 8, 1, 5), (2, 5, 12), (2, 5, 1), (3, 10)]
DTYPES = [np.float32] * 5 + [np.float16] * 2 + [ml_dtypes.bfloat16]
DISABLED = [()] * 18 + [(name,) for name in OPTIMISATIONS] + [OPTIMISATIONS]


def check(seed):
    """Counts the outputs by how strictly they could be compared."""
    rng = np.random.default_rng([seed, 1])
    shape, dtype, disable = (own[rng.integers(len(own))] for own in (SHAPES, DTYPES, DISABLED))
    graph = TrickyGraph(seed, shape, rng.integers(2, 7), dtype=dtype, whole=rng.random() < 0.5)
    shapes = [shape]
    if rng.random() < 0.6:
        axis = rng.integers(1, len(shape))
        shapes += [(shape[0] + 2, *shape[1:])]
        shapes += [(*shape[:axis], n, *shape[axis + 1 :]) for n in (1, shape[axis] + 3)]
        shapes += [(5, *shape[1:-1], int(rng.integers(2, 40)))]
    program = compile_model(graph.typed_model(open_shape=len(shapes) > 1), disable=disable)
    executor, seat, counts = Executor(program), Seat(), Counter()
    for own in shapes:
        x = graph.sample(own)
        try:
            expected = expect(graph, x)
        except Unfit:
            assert own != shape
            continue
        outputs = executor.run([graph.typed(x)], seat)
        if program.sole_segment:
            assert_plan_is_as_if_walked(program, [graph.typed(x)])
        for name, got, want in zip(graph.outputs, outputs, expected, strict=True):
            assert (got.dtype, got.shape) == (graph.dtype, want.value.shape)
            if want.certainty != Certainty.UNKNOWN:
                np.testing.assert_allclose(
                    got.astype(float), want.value, 0, want.tolerance, err_msg=f"{name} {own}"
                )
            counts[want.certainty.name] += 1
    return counts


@pytest.mark.parametrize("first", range(0, 120, 40))
def test_optimisations_never_change_the_answer(first):
    counts = sum(map(check, range(first, first + 40)), Counter())
    assert counts["UNKNOWN"] < counts.total() / 3
    assert counts["EXACT"] > 10


if __name__ == "__main__":
    totals = Counter()
    logging.basicConfig()
    for seed in range(*map(int, sys.argv[1:])):
        try:
            totals += check(seed)
        except Exception as error:
            totals["failed"] += 1
            print(f"seed {seed}: {type(error).__name__}", *str(error).split()[:60], flush=True)
        totals["graphs"] += 1
        if totals["graphs"] % 500 == 0:
            print(dict(totals), flush=True)
    print(dict(totals))
    sys.exit(totals["failed"] > 0)
