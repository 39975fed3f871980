"""Products of integers and float64 against numpy, whose integers wrap too."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.closeness import Tolerance, assert_close
from tests.support.engine import SIZES, compile_model, random, run_guarded, run_native, run_traced
from tests.support.models import node_model, parse_model

DTYPES = [np.float64, np.int32, np.int64, np.uint32, np.uint64]
EXACT = Tolerance(of_largest=1e-13)
STACKS = [((), ()), ((3,), ()), ((), (2,)), ((2, 1), (3,)), ((2, 3), (2, 1))]


@given(st.sampled_from(DTYPES), st.sampled_from(STACKS), SIZES, SIZES, SIZES)
def test_stacks_of_matrices(dtype, stacks, rows, depth, columns):
    a = random(*stacks[0], rows, depth, dtype=dtype)
    b = random(*stacks[1], depth, columns, dtype=dtype, seed=1)
    feed = {"a": a, "b": b}
    assert_close(run_native(node_model("MatMul", feed), feed), a @ b, EXACT)


@pytest.mark.parametrize("dtype", [np.float64, np.int32])
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((70,), (70,)), ((5,), (2, 5, 3)), ((2, 9, 40), (40,)), ((400, 300), (300, 150)),
        ((3, 0), (0, 2)), ((0, 3), (3, 2)),
    ],
)  # fmt: skip
def test_vectors_large_and_empty_matrices(dtype, left, right):
    a, b = random(*left, dtype=dtype), random(*right, dtype=dtype, seed=1)
    model = node_model("MatMul", {"a": a}, constants={"b": b})
    assert_close(run_traced(model, {"a": a})[0], [a @ b], EXACT)


@given(
    dtype=st.sampled_from(DTYPES),
    sizes=st.tuples(SIZES, SIZES, SIZES),
    turns=st.tuples(st.integers(0, 1), st.integers(0, 1)),
    factors=st.sampled_from([(1.0, 1.0), (1.0, 0.0), (0.5, 1.0), (1.0, 2.5)]),
)
def test_gemm(dtype, sizes, turns, factors):
    (rows, depth, columns), (alpha, beta) = sizes, factors
    shapes = [(rows, depth), (depth, columns), (columns,)]
    a, b, c = (random(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes))
    want = a @ b + c if beta else a @ b
    if alpha != 1 or beta > 1:
        a, b, c = a % 50, b % 50, c % 50
        want = (alpha * (a @ b) + beta * c).astype(dtype)
    feed = {"a": a.T if turns[0] else a, "b": b.T if turns[1] else b, "c": c}
    model = node_model("Gemm", feed, transA=turns[0], transB=turns[1], alpha=alpha, beta=beta)
    outputs, kinds = run_traced(model, feed)
    assert "matmul" in kinds
    assert "numpy" not in kinds or np.dtype(dtype).kind == "u"  # no formula adds those
    assert_close(outputs, [want], EXACT)


def test_open_sizes_views_and_einsum():
    text = """g (int64[B,M,K] a, int64[B,N,K] b) => (int64[B,N,M] y) {
        y = Einsum <equation = "bmk,bnk->bnm"> (a, b) }"""
    program = compile_model(parse_model(text))
    for batch, m, n, k in [(2, 3, 4, 5), (3, 40, 2, 70), (1, 1, 50, 30), (2, 9, 1, 200)]:
        a, b = random(batch, m, k, dtype=np.int64), random(batch, n, k, dtype=np.int64, seed=1)
        outputs, kinds = run_guarded(program, {"a": a, "b": b})
        assert "numpy" not in kinds
        assert_close(outputs, [b @ a.mT])
