"""TopK, ArgMax, ArgMin and NonMaxSuppression against Python's own sort and numpy."""

import math

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from calrt_async.errors import InputError
from calrt_async.ops.base import evaluate
from calrt_async.ops.detection import NonMaxSuppression
from tests.support.engine import SIZES, compile_model, random, run_guarded, run_traced
from tests.support.models import node_model, parse_model

DTYPES = st.sampled_from([np.float32, np.float64, ml_dtypes.bfloat16, np.uint64, np.int8])
FEW = st.sampled_from([1, 2, 5, 19])


def awkward(data, dtype):
    """Up to three axes, perhaps with many ties, and with the type's extremes strewn in."""
    shape = data.draw(st.permutations([data.draw(SIZES), *data.draw(st.lists(FEW, max_size=2))]))
    x, rng = random(*shape, dtype=dtype), np.random.default_rng(shape)
    if np.dtype(dtype).kind in "iu":
        extremes = [np.iinfo(dtype).min, np.iinfo(dtype).max, 0]
    else:
        extremes = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0]
    chosen = rng.random(shape) < data.draw(st.sampled_from([0, 0.1, 1]))
    x[chosen] = rng.choice(np.array(extremes, dtype), chosen.sum())
    return x


def run(op_type, x, **options):
    outputs, kinds = run_traced(node_model(op_type, {"x": x}, **options), {"x": x})
    assert "numpy" not in kinds
    return outputs


def ranked(row, largest):
    numbers = (row if row.dtype.kind in "iu" else row.astype(float)).tolist()
    keys = [(1, 0) if math.isnan(n) else (0, -n if largest else n) for n in numbers]
    return sorted(range(len(keys)), key=keys.__getitem__)


def check_top(x, k, axis=-1, largest=1):
    values, indices = run("TopK", x, constants={"k": [k]}, outputs=2, axis=axis, largest=largest)
    want = np.apply_along_axis(ranked, axis, x, largest).take(range(k), axis)
    np.testing.assert_array_equal(indices, want)
    assert values.tobytes() == np.take_along_axis(x, want, axis).tobytes()


@given(st.data(), DTYPES, st.integers(0, 1))
def test_top_k(data, dtype, largest):
    x = awkward(data, dtype)
    axis = data.draw(st.integers(-x.ndim, x.ndim - 1))
    k = data.draw(st.sampled_from([1, 2, 3, 20, 200, 0]))
    check_top(x, min(k, x.shape[axis]), axis, largest)


@pytest.mark.parametrize("k", [3, 200, 3000])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int8])
def test_top_k_of_long_rows_in_any_order(dtype, k):
    x = random(4, 3000, dtype=dtype)
    x[1].sort()
    x[2, ::-1].sort()
    if np.dtype(dtype).kind == "f":  # the first to be sorted are worse than even these
        x[3, :500], x[3, 500:-2] = np.nan, -np.inf
    for largest in (0, 1):
        check_top(x, k, largest=largest)


def test_a_sort_that_outgrows_the_scratch_memory():
    x = random(2, 180_000, dtype=np.uint64) >> 50
    indices = run("TopK", x, constants={"k": [180_000]}, outputs=2, largest=0)[1]
    np.testing.assert_array_equal(indices, np.argsort(x, kind="stable"))


@given(
    st.data(),
    st.sampled_from([np.float32, np.int64]),
    st.sampled_from(["ArgMax", "ArgMin"]),
    st.integers(0, 1),
)
def test_the_index_of_the_best(data, dtype, op_type, last):
    x = awkward(data, dtype)
    axis, keeps = data.draw(st.integers(-x.ndim, x.ndim - 1)), data.draw(st.integers(0, 1))
    (got,) = run(op_type, x, axis=axis, keepdims=keeps, select_last_index=last)
    x = x if x.dtype.kind in "iu" else x.astype(float)
    want = getattr(np, op_type.lower())(np.flip(x, axis) if last else x, axis, keepdims=bool(keeps))
    np.testing.assert_array_equal(got, x.shape[axis] - 1 - want if last else want, strict=True)


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize("k", [1, 2])
def test_views_with_gaps_and_repeats(axis, k):
    model = parse_model(
        f"""g (float[N,1,W] x) => (int64[A,B,C] top, int64[D,E,F] best) {{
            a = Slice(x, start, end, last, step)  b = Expand(a, thrice)
            c = Transpose <perm = [2,0,1]> (b)
            v, top = TopK <axis = {axis}> (c, k)  best = ArgMax <axis = {axis}> (c) }}""",
        start=[1], end=[999], last=[2], step=[2], thrice=[1, 3, 1], k=[k],
    )  # fmt: skip
    program = compile_model(model)
    for shape in [(5, 1, 81), (40, 1, 6)]:
        x = random(*shape)
        (top, best), _ = run_guarded(program, {"x": x})
        want = np.argsort(-x[..., 1::2].repeat(3, 1).transpose(2, 0, 1), axis, kind="stable")
        np.testing.assert_array_equal(top, want.take(range(k), axis))
        np.testing.assert_array_equal(best, want.take([0], axis))


@pytest.fixture(scope="module")
def suppress():
    def program(centred):
        node = f"NonMaxSuppression <center_point_box = {centred}> (boxes, scores, most, overlap"
        text = f"""g (float[B,N,4] boxes, float[B,C,N] scores, int64 most, float overlap,
            float least) => (int64[K,3] y, int64[L,3] z) {{ y = {node}, least)  z = {node}) }}"""
        return compile_model(parse_model(text))

    programs = [program(centred) for centred in (0, 1)]

    def run_both(boxes, scores, most, overlap, least, centred=0):
        feed = {"boxes": boxes, "scores": scores, "most": np.int64(most)}
        feed |= {"overlap": np.float32(overlap), "least": np.float32(least)}
        outputs, kinds = run_guarded(programs[centred], feed)
        assert "numpy" not in kinds
        return outputs

    return run_both


def check_suppression(suppress, boxes, scores, most, overlap, least, centred=0):
    op = NonMaxSuppression(center_point_box=centred)
    inputs = [boxes, scores, np.array(most), *map(np.array, np.float32([overlap, least]))]
    for got, count in zip(
        suppress(boxes, scores, most, overlap, least, centred), (5, 4), strict=True
    ):
        np.testing.assert_array_equal(got, evaluate(op, inputs[:count])[0], strict=True)


@given(
    shape=st.tuples(*[st.sampled_from([2, 1, 3, 0])] * 2, st.sampled_from([70, 1, 17, 300, 0])),
    most=st.sampled_from([2**63 - 1, 20, 1, 0, -1]),
    overlap=st.sampled_from([0.25, 0, 0.5, 1]),
    least=st.sampled_from([0, -np.inf, 1, np.inf, np.nan]),
    centred=st.integers(0, 1),
    is_awkward=st.booleans(),
)
def test_suppression(suppress, shape, most, overlap, least, centred, is_awkward):
    boxes, scores = 3 * random(shape[0], shape[2], 4), random(*shape)
    if is_awkward:  # ties in scores and overlaps, empty boxes, and numbers that are none
        boxes, scores = boxes.round(), scores.round()
        for x in (boxes, scores):
            x.flat[::23], x.flat[5::31], x.flat[7::37] = np.nan, np.inf, -np.inf
    check_suppression(suppress, boxes, scores, most, overlap, least, centred)


def test_suppression_that_takes_many_waves(suppress):
    boxes = np.abs(random(1, 12_000, 4)) + np.float32([0, 0, 2, 2])
    check_suppression(suppress, boxes, random(1, 1, 12_000), 10**6, 0.4, -1, centred=1)


@pytest.mark.parametrize("overlap", [-0.1, 1.5, np.nan])
def test_an_overlap_out_of_range(suppress, overlap):
    with pytest.raises(InputError, match="iou_threshold"):
        suppress(random(1, 5, 4), random(1, 2, 5), 3, overlap, 0)


def test_boxes_that_do_not_fit_the_scores(suppress):
    with pytest.raises(InputError, match="do not fit"):
        suppress(random(1, 4, 4), random(1, 2, 5), 3, 0.5, 0)
