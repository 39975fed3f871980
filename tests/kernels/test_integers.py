"""Kernels that compute in integers, against numpy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper

from calrt_async.errors import InputError
from tests.support.engine import SIZES, compile_model, random, run_guarded, run_native
from tests.support.models import node_model, parse_model


@pytest.mark.parametrize("divisor", [7, -7, -1])
def test_division(divisor):
    feed = {"x": np.append(random(20, dtype=np.int64), [0, 14, -(2**63)])}
    with np.errstate(over="ignore"):
        rest = np.fmod(feed["x"], divisor)
        answers = {"Div": (feed["x"] - rest) // divisor, "Mod": feed["x"] % divisor}
    for name, want in answers.items():
        got = run_native(node_model(name, feed, constants={"by": divisor}), feed)
        np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize("place", [0, 36])
def test_division_by_zero_is_refused(place):
    feed = {"x": np.arange(37), "by": np.arange(37) - place}
    with pytest.raises(InputError, match="division by zero"):
        run_native(node_model("Div", feed), feed)


@pytest.mark.parametrize(
    ("source", "to"), [("f4", "i8"), ("i4", "i8"), ("i8", "u1"), ("?", "i8"), ("f8", "f4")]
)
def test_casts(source, to):
    feed = {"x": (random(37) * 1e3 * (random(37, seed=1) > 0)).astype(source)}
    model = node_model("Cast", feed, to=helper.np_dtype_to_tensor_dtype(np.dtype(to)))
    np.testing.assert_array_equal(run_native(model, feed), feed["x"].astype(to), strict=True)


@given(SIZES, SIZES, st.integers(0, 1), st.booleans(), st.booleans())
def test_sums_are_exact_and_wrap_round(rows, columns, axis, reverse, exclusive):
    feed = {"x": (x := random(rows, columns, dtype=np.int64))}
    total = run_native(node_model("ReduceSum", feed, constants={"axes": [axis]}), feed)
    np.testing.assert_array_equal(total, x.sum(axis, keepdims=True), strict=True)

    options = {"reverse": int(reverse), "exclusive": int(exclusive)}
    running = run_native(node_model("CumSum", feed, constants={"axis": axis}, **options), feed)
    want = np.flip(np.flip(x, axis).cumsum(axis), axis) if reverse else x.cumsum(axis)
    np.testing.assert_array_equal(running, want - x * exclusive, strict=True)


def test_positions_from_a_mask_take_no_numpy_step():
    model = parse_model(
        """g (int64[N,L] mask) => (int64[N,L] y) {
            counts = CumSum(mask, one)  places = Sub(counts, one)
            hidden = Equal(mask, zero)  y = Where(hidden, one, places) }""",
        zero=0,
        one=1,
    )
    mask = random(3, 70, dtype=np.int64) % 2
    want = np.where(mask, mask.cumsum(1) - 1, 1)
    np.testing.assert_array_equal(run_native(model, {"mask": mask}), want, strict=True)


def test_integers_that_decide_a_shape_leave_the_model_in_one_piece():
    model = parse_model(
        """g (float[9] x, int64[1] n) => (float[M] y) {
            twice = Add(n, n)  end = Sub(twice, one)  y = Slice(x, one, end) }""",
        one=[1],
    )
    program, x = compile_model(model), random(9)
    assert program.sole_segment
    np.testing.assert_array_equal(run_guarded(program, {"x": x, "n": [3]})[0][0], x[1:5])
