import numpy as np
import pytest

from tests.support.engine import run_native
from tests.support.models import parse_model

PRODUCTS = {
    "MatMul(x, w)": ((1, 2), (2, 2)),
    "Conv(x, w)": ((1, 2, 1, 1), (2, 2, 1, 1)),
    "Conv <group = 2> (x, w)": ((1, 2, 1, 2), (2, 1, 1, 2)),
}


def first_result(product, weights, then="Identity"):
    """Only the first weight counts towards it."""
    x_shape, w_shape = PRODUCTS[product]
    text = f"""g (float{list(x_shape)} x) => (float[N] y) {{
        p = {product}  q = {then}(p)  y = Reshape(q, flat) }}"""
    model = parse_model(text, w=np.float32(weights).reshape(w_shape), flat=[-1])
    return run_native(model, {"x": np.ones(x_shape, np.float32)})[0]


@pytest.mark.parametrize("product", PRODUCTS)
def test_only_weights_that_vanish_beside_the_others_are_dropped(product):
    assert first_result(product, [1e-39, 0, 0, 1]) == 0
    assert first_result(product, [1e-29, 0, 0, 1]) == np.float32(1e-29)
    assert first_result(product, [1e-39, 0, 0, 1e-35]) == np.float32(1e-39)


@pytest.mark.parametrize("product", PRODUCTS)
def test_they_stay_where_a_zero_would_show(product):
    assert first_result(product, [1e-39, 0, 0, 1], then="Log") == pytest.approx(np.log(1e-39), 1e-5)


def test_a_bias_that_vanishes_is_dropped_too():
    text = "g (float[1,2] x) => (float[1,2] y) { y = Gemm(x, w, bias) }"
    model = parse_model(text, w=np.eye(2, dtype=np.float32), bias=np.float32([1e-39, 1]))
    assert run_native(model, {"x": np.zeros((1, 2), np.float32)}).tolist() == [[0, 1]]
