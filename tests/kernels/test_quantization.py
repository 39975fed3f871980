"""Dynamic quantization against ONNX's formula in numpy, code for code."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from tests.support.engine import assert_plan_is_as_if_walked, compile_model, random, run_guarded
from tests.support.models import parse_model

F = np.float32


@pytest.fixture(scope="module")
def program():
    text = """g (float[A,B] x) => (uint8[B,A] y, float scale, uint8 zero) {
        t = Transpose(x)  y, scale, zero = DynamicQuantizeLinear(t) }"""
    return compile_model(parse_model(text))


def assert_follows_the_formula(program, x):
    def code(value):
        return np.nan_to_num(value).clip(0, 255).astype(np.uint8)

    with np.errstate(all="ignore"):
        low, high = x.min(initial=0), x.max(initial=0)
        scale = F(1) if low == high else (high - low) / F(255)
        zero = code(np.rint(-low / scale))
        expected = code(np.rint(x.T / scale) + zero), scale, zero
    outputs, kinds = run_guarded(program, {"x": x})
    assert "numpy" not in kinds
    for got, want in zip(outputs, expected, strict=True):
        assert_array_equal(got, want, strict=True)


@given(
    st.sampled_from([1, 3, 64, 700]),
    st.sampled_from([1, 21, 129]),
    st.sampled_from([0, 1e-44, 1e-39, 1e-37, 1, 1e37]),
    st.sampled_from([-9, 0, 9]),
)
def test_any_size_and_range(program, rows, columns, spread, centre):
    x = (random(rows, columns) + F(centre)) * F(spread)
    assert_follows_the_formula(program, x)
    assert_plan_is_as_if_walked(program, [x])


@given(st.floats(0.125, 1024, width=32), st.sampled_from([0, 0.5, 100, 127.5, 255]))
def test_values_on_and_beside_a_tie(program, step, below):
    """Each is alone among plain values, which would otherwise be divided along with it."""
    ties = (np.arange(255, dtype=F) - np.floor(F(below)) + F(0.5)) * F(step)
    x = np.zeros((3 * 255, 64), F)
    x[:, 7] = np.concatenate([np.nextafter(ties, F(-np.inf)), ties, np.nextafter(ties, F(np.inf))])
    ends = F([-below, 255 - below]) * F(step)
    x[0, :2] = ends
    assert_follows_the_formula(program, x.clip(*ends))


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 50, -50])
def test_an_extreme_counts_wherever_it_lies(program, value):
    for place in [*range(0, 64, 4), 40_000, -1]:
        x = random(301, 301)
        x.flat[place] = value
        assert_follows_the_formula(program, x)
