from functools import partial

import numpy as np
import pytest

from calrt_async.errors import InputError, ModelError, UnsupportedError
from tests.support.attention_nodes import assert_all_paths_give, contrib_model, converted
from tests.support.differential import assert_same, normal, whole
from tests.support.engine import run_traced
from tests.support.models import run_compiled, run_onnxruntime

build = partial(contrib_model, "MultiHeadAttention", num_heads=2)

Q, K, V = (normal(2, 3, 16, seed=seed) for seed in range(3))
CROSS = (Q, normal(2, 5, 16), normal(2, 5, 12))
PAST = (normal(2, 2, 4, 8), normal(2, 2, 4, 8, seed=1))
BIAS = normal(48)


def assert_agrees(inputs, *, kernels=True, **attributes):
    make = partial(build, **attributes)
    assert_all_paths_give(run_onnxruntime(*make(inputs)), make, inputs, kernels=kernels)


@pytest.mark.parametrize(
    ("inputs", "attributes"),
    [
        ((Q, K, V), {"scale": 0.2}),
        ((Q, K, V, BIAS), {"unidirectional": 1}),
        ((*CROSS, normal(44)), {"outputs": 1}),
        ((Q, *PAST, BIAS), {}),
        ((Q[:, :1], *PAST), {"unidirectional": 1}),
        ((Q, K, V, BIAS, None, normal(1, 2, 3, 7), *PAST), {"unidirectional": 1}),
        ((Q, K, V, None, whole(0, 1, 2, 7, dtype=np.int32), None, *PAST), {}),
    ],
)
def test_forms(inputs, attributes):
    assert_agrees(inputs, **attributes)


@pytest.mark.parametrize("fill", [{}, {"mask_filter_value": -1.5}])
@pytest.mark.parametrize(
    "mask",
    [[4, 1], [9, 2, 0, 3, 6, 0, 4, 5], [[1, 0, 2, -1, 1]] * 2, np.tri(6, 5).reshape(2, 3, 5)],
)
def test_padding_masks(mask, fill):
    assert_agrees((*CROSS, None, np.int32(mask), normal(2, 1, 3, 5)), outputs=1, **fill)


def test_scores_as_an_output():
    inputs = (Q, K, V, BIAS, np.int32([7, 5]), None, *PAST)
    assert_agrees(inputs, kernels=False, outputs=4, unidirectional=1, mask_filter_value=-9.0)


@pytest.mark.parametrize("beams", [None, np.int32([[[1, 0, 0, 0], [1, 1, 0, 0]]])])
def test_past_as_a_buffer(beams):
    new = (x[:, :1].copy() for x in (Q, K, V))
    assert_agrees((*new, None, None, None, *PAST, np.int32([2]), beams), kernels=False)


def test_packed_forms():
    """ONNX Runtime runs them only on a GPU, so it is given the parts."""
    expected = run_onnxruntime(*build((Q, K, V, BIAS)))
    packed = np.stack([x.reshape(2, 3, 2, 8) for x in (Q, K, V)], 3)
    for inputs in ((packed, None, None, BIAS), (Q, packed[:, :, :, 1:], None, BIAS)):
        assert_all_paths_give(expected, build, inputs, kernels=False)


def test_empty_past_has_any_depth():
    blank = normal(2, 2, 0, 0)
    inputs = (Q, K, V, None, None, None, blank, blank)
    assert_all_paths_give(run_onnxruntime(*build((Q, K, V))), build, inputs)


def test_halves_keep_their_cache_and_run_on_kernels():
    inputs = (Q, K, V, BIAS, None, normal(1, 2, 3, 7), *PAST)
    outputs, kinds = run_traced(*build(converted(inputs, np.float16)))
    assert "attention" in kinds
    assert_same(outputs, converted(run_onnxruntime(*build(inputs)), np.float16), 5e-3)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("inputs", "attributes", "error", "message"),
    [
        (CROSS, {"unidirectional": 1}, UnsupportedError, "unidirectional"),
        (CROSS, {"num_heads": 5}, ModelError, "5 heads"),
        (CROSS, {"later": 1}, ModelError, "unknown attribute"),
        ((*CROSS, BIAS), {}, ModelError, "48"),
        ((*CROSS, None, np.int32([1, 2, 3])), {}, ModelError, "key_padding_mask"),
        ((*CROSS, None, np.int32([[1, 2, 3]] * 2)), {}, ModelError, r"mask|broadcast"),
        ((Q, K), {}, ModelError, "does not pack"),
        ((Q, K, V, None, None, None, PAST[0]), {}, ModelError, "past_value"),
        ((Q, K, V, None, None, None, *PAST, np.int32([2])), {}, InputError, "past_sequence_length"),
        (
            (
                Q[:, :1],
                K[:, :1],
                V[:, :1],
                None,
                None,
                None,
                *PAST,
                np.int32([2]),
                np.full((1, 2, 4), 2, "i4"),
            ),
            {},
            InputError,
            "cache_indirection",
        ),
    ],
)
def test_refusals(inputs, attributes, error, message, dtype):
    with pytest.raises(error, match=message):
        run_compiled(*build(converted(inputs, dtype), **attributes))
