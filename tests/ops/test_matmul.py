import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import calrt_async
from tests.support.differential import compare, sample, shapes
from tests.support.models import parse_model, run_onnxruntime, run_reference

EXTENTS = st.integers(1, 40) | st.sampled_from([0, 1, 97, 300])


@given(EXTENTS, EXTENTS, EXTENTS, shapes(0, 3, most=3), st.data())
def test_matmul_matches_the_reference(rows, depth, columns, batch, data):
    draw = data.draw

    def operand(matrix):
        leading = batch[draw(st.integers(0, len(batch))) :]
        stacked = [*(draw(st.sampled_from([extent, 1])) for extent in leading), *matrix]
        return sample(draw, draw(st.sampled_from([stacked, stacked, stacked, [depth]])))

    inputs = [operand((rows, depth)), operand((depth, columns))]
    compare(draw, "MatMul", inputs, oracles=[run_reference])


@given(EXTENTS, EXTENTS, EXTENTS, st.integers(0, 1), st.integers(0, 1), st.data())
def test_gemm_matches_the_oracles(rows, depth, columns, trans_a, trans_b, data):
    draw = data.draw
    a = sample(draw, (depth, rows) if trans_a else (rows, depth))
    b = sample(draw, (columns, depth) if trans_b else (depth, columns))
    addend = draw(st.sampled_from([None, (), (columns,), (rows, 1), (1, columns), (rows, columns)]))
    alpha, beta = (draw(st.sampled_from([1.0, 0.0, -0.5])) for _ in range(2))
    compare(
        draw,
        "Gemm",
        [a, b] if addend is None else [a, b, sample(draw, addend)],
        oracles=[run_reference] + [run_onnxruntime] * bool(np.all([rows, depth, columns])),
        transA=trans_a,
        transB=trans_b,
        alpha=alpha,
        beta=beta,
    )


def test_a_bias_of_undeclared_rank_cannot_widen_a_gemm():
    model = parse_model("g (float[3,4] a, float[4,5] b, float[] c) => (y) { y = Gemm(a, b, c) }")
    feed = {"a": np.ones((3, 4), "f"), "b": np.ones((4, 5), "f")}
    assert (calrt_async.infer_sync(model, feed | {"c": np.ones(5, "f")})["y"] == 5).all()
    with pytest.raises(calrt_async.InputError, match="does not broadcast"):
        calrt_async.infer_sync(model, feed | {"c": np.ones((1, 3, 5), "f")})
