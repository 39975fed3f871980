import numpy as np
import pytest

from calrt_async.errors import InputError, ModelError, UnsupportedError
from tests.support.closeness import assert_close
from tests.support.differential import (
    assert_model_agrees,
    assert_same,
    normal,
    positional_model,
    run_outputs,
    whole,
)
from tests.support.engine import run_native
from tests.support.models import run_compiled, run_onnxruntime, run_reference

CONTRIB = {"domain": "com.microsoft"}


def tables(*shape):
    return normal(*shape, seed=1), normal(*shape, seed=2)


def assert_both_paths_give(expected, inputs, **options):
    """Floats run on the kernel, and doubles in numpy."""
    assert_close(run_native(*positional_model("RotaryEmbedding", inputs, **options)), expected)
    doubles = [x.astype(np.float64) if x.dtype == np.float32 else x for x in inputs]
    assert_close(run_outputs("RotaryEmbedding", *doubles, **options), [expected])


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("has_positions", [False, True])
@pytest.mark.parametrize(
    ("shape", "pairs", "attributes"),
    [
        ((2, 3, 5, 2), 1, {}),
        ((2, 3, 70, 64), 32, {}),
        ((2, 5, 3 * 38), 19, {"num_heads": 3}),
        ((2, 3, 5, 61), 9, {"rotary_embedding_dim": 18}),
    ],
)
def test_standard_operator(shape, pairs, attributes, has_positions, interleaved):
    places = (2, shape[-2])
    rest = (*tables(9, pairs), whole(-9, 8, *places)) if has_positions else tables(*places, pairs)
    inputs, options = (
        (normal(*shape), *rest),
        attributes | {"interleaved": interleaved, "opset": 23},
    )
    (expected,) = run_reference(*positional_model("RotaryEmbedding", inputs, **options))
    assert_both_paths_give(expected, inputs, **options)


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("positions", [np.int64([4]), np.int64(0), whole(0, 8, 2, 5)])
@pytest.mark.parametrize(
    ("shape", "attributes"),
    [
        ((2, 3, 5, 20), {}),
        ((2, 5, 60), {"is_packed_batching": 1, "scale": 1.0}),
        ((2, 5, 60), {"num_heads": 2, "rotary_embedding_dim": 20}),
    ],
)
def test_onnxruntime_operator(shape, attributes, positions, interleaved):
    inputs = (normal(*shape), np.asarray(positions), *tables(9, 10))
    options = attributes | CONTRIB | {"interleaved": interleaved}
    (expected,) = run_onnxruntime(*positional_model("RotaryEmbedding", inputs, **options))
    assert_both_paths_give(expected, inputs, **options)


def test_halves_run_on_the_kernel():
    x, cos, sin = (y.astype(np.float16) for y in (normal(2, 5, 60), *tables(9, 10)))
    model, feed = positional_model("RotaryEmbedding", (x, np.int64([2]), cos, sin), **CONTRIB)
    assert_same([run_native(model, feed)], run_onnxruntime(model, feed), 2e-3)


def test_no_tokens():
    inputs = (normal(2, 0, 8), *tables(9, 2), whole(0, 8, 2, 0))
    model, feed = positional_model("RotaryEmbedding", inputs, num_heads=2, opset=23)
    assert_model_agrees(model, feed, oracle=lambda *_: [inputs[0]])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("positions", [[7], [-1], [2**63 - 1], [[0, 9, 1]], [[0, -1, 1]]])
def test_position_outside_the_cache(positions, dtype):
    x, cos, sin = (y.astype(dtype) for y in (normal(1, 3, 8), *tables(9, 4)))
    model, feed = positional_model("RotaryEmbedding", (x, np.int64(positions), cos, sin), **CONTRIB)
    with pytest.raises(InputError, match="out of range"):
        run_compiled(model, feed)


@pytest.mark.parametrize(
    ("positions", "pairs", "attributes", "error", "message"),
    [
        ([0], 4, {"scale": 2.0}, UnsupportedError, "scale"),
        ([0], 4, {"later": 1}, ModelError, "unknown attribute 'later'"),
        ([0], 2, {"num_heads": 1}, ModelError, "2 angles"),
        ([0], 2, {"rotary_embedding_dim": 4}, ModelError, "needs num_heads"),
        ([0], 5, {}, ModelError, "does not divide"),
        ([0, 1], 4, {}, ModelError, "position_ids"),
    ],
)
def test_refusals(positions, pairs, attributes, error, message):
    inputs = (normal(1, 3, 8), np.int64(positions), *tables(9, pairs))
    with pytest.raises(error, match=message):
        run_outputs("RotaryEmbedding", *inputs, **attributes, **CONTRIB)
