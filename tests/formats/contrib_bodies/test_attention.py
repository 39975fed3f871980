import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from calrt_async.errors import ModelError, UnsupportedError
from tests.support.contrib import CONTRIB, assert_agrees_on_kernels, weighted_model
from tests.support.differential import (
    assert_same,
    normal,
    positional_model,
    run_outputs,
    whole,
)
from tests.support.engine import compile_model, run_guarded, run_traced
from tests.support.models import run_onnxruntime

X, W, B = normal(2, 3, 8), normal(8, 24) / 3, normal(24)
PAST = normal(2, 2, 2, 2, 4)
FED = (0, 3, 4, 5)


def masks(keys):
    """Each leaves every query a key, even a causal one."""
    marks = np.int32([[1] * keys, [2, 0, *[1] * (keys - 2)]])
    return [None, np.int32([keys, 1]), marks, np.stack([marks[:1], marks[1:]]).repeat(3, 1)]


@settings(max_examples=25)
@given(st.data())
def test_any_options_together(data):
    past = data.draw(st.sampled_from([None, PAST]))
    keys = 3 if past is None else 5
    mask = data.draw(st.sampled_from(masks(keys)))
    # ONNX Runtime takes no bias beside a past.
    lead = data.draw(st.sampled_from([(), (2, 2), (1, 2), (2, 1), (1, 1)])) if past is None else ()
    chosen = {"unidirectional": 1, "scale": 0.3, "mask_filter_value": -2.0}
    options = {name: x for name, x in chosen.items() if data.draw(st.booleans())}
    inputs = (X, W, B, mask, past, normal(*lead, 3, keys) if lead else None)
    outputs = 1 if past is None else 2
    assert_agrees_on_kernels("Attention", *inputs, fed=FED, outputs=outputs, num_heads=2, **options)


@pytest.mark.parametrize("mask", [[3, 2, 1, 0], [9, 3, 0, 2], [[1], [1]], [[1]]])
def test_masks_with_starts_or_with_one_column(mask):
    assert_agrees_on_kernels("Attention", X, W, B, np.int32(mask), fed=FED, num_heads=2)


def test_one_program_takes_vectors_with_and_without_starts():
    model, _ = weighted_model("Attention", (X, W, B, np.int32([1, 1])), FED, num_heads=2)
    program = compile_model(model)
    for rows, mask in [(2, [3, 2, 1, 0]), (4, [3, 2, 1, 1]), (3, [3, 3, 2, 0, 2, 1]), (2, [1, 2])]:
        feed = {"x0": normal(rows, 3, 8), "x3": np.int32(mask)}
        assert_same(run_guarded(program, feed)[0], run_onnxruntime(model, feed))


def test_values_of_another_width():
    assert_agrees_on_kernels("Attention", X, W, B, num_heads=2, qkv_hidden_sizes=[6, 6, 12])


def test_an_empty_past_and_shapes_that_the_file_does_not_give():
    inputs = (X, W, B, masks(3)[2], PAST[:, :, :, :0])
    model, feed = positional_model("Attention", inputs, outputs=2, num_heads=2, **CONTRIB)
    for info in model.graph.input:
        info.type.tensor_type.ClearField("shape")
    got, kinds = run_traced(model, feed)
    assert_same(got, run_onnxruntime(model, feed))
    assert "attention" in kinds


def test_a_past_that_is_a_buffer_gives_what_its_used_part_does():
    buffer = np.concatenate([PAST, np.zeros((2, 2, 2, 4, 4), np.float32)], 3)
    options = {"outputs": 2, "num_heads": 2, "unidirectional": 1} | CONTRIB
    inputs = (X, W, B, None, buffer, None, np.int32(2))
    y, present = run_outputs("Attention", *inputs, past_present_share_buffer=1, **options)
    expected = run_onnxruntime(*positional_model("Attention", (X, W, B, None, PAST), **options))
    assert_same([y, present[:, :, :, :5]], expected)
    assert present.shape == buffer.shape


def test_a_mask_for_the_longest_sequence_gives_what_its_corner_does():
    mask = whole(0, 1, 2, 1, 7, 7, dtype=np.int32) | np.eye(7, dtype=np.int32)
    options = {"outputs": 2, "num_heads": 2} | CONTRIB
    cut = positional_model("Attention", (X, W, B, mask[:, 0, 2:5, :5], PAST), **options)
    assert_same(run_outputs("Attention", X, W, B, mask, PAST, **options), run_onnxruntime(*cut))


@pytest.mark.parametrize("past", [None, PAST])
@pytest.mark.parametrize("by_column", [False, True])
def test_quantized(by_column, past):
    x, w = whole(0, 255, 2, 3, 8, dtype=np.uint8), whole(-60, 60, 8, 24, dtype=np.int8)
    shape = (24,) if by_column else ()
    steps, zeros = np.abs(normal(*shape)) / 99, whole(-9, 9, *shape, dtype=np.int8)
    mask = masks(3 if past is None else 5)[2]
    inputs = (x, w, B, np.float32(0.01), steps, mask, np.uint8(120), zeros, past)
    options = {"outputs": 1 if past is None else 2, "num_heads": 2, "unidirectional": 1}
    assert_agrees_on_kernels("QAttention", *inputs, fed=(0, 3, 5, 6, 8), **options)


@pytest.mark.parametrize(
    ("inputs", "options", "error", "cause"),
    [
        ((X, W, B), {"num_heads": 0}, ModelError, "num_heads"),
        ((X, W, B), {"num_heads": 3}, ModelError, "heads"),
        ((X[0], W, B), {}, ModelError, "3 axes"),
        ((X, W, B[:1]), {}, ModelError, "bias"),
        ((X, W, B), {"qkv_hidden_sizes": [8, 8, 4]}, ModelError, "24 columns"),
        ((X, W, B, np.int32([1, 2, 3])), {}, ModelError, "mask"),
        ((X, W, B, None, PAST), {"past_present_share_buffer": 1}, ModelError, "past_sequence"),
        ((X, W, B), {"do_rotary": 1}, UnsupportedError, "do_rotary"),
    ],
)
def test_refusals(inputs, options, error, cause):
    with pytest.raises(error, match=cause):
        run_outputs("Attention", *inputs, **{"num_heads": 2} | options, **CONTRIB)
