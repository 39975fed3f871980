import numpy as np
import pytest

from calrt_async.errors import InputError, ModelError
from tests.support.contrib import CONTRIB, assert_agrees_on_kernels
from tests.support.differential import (
    assert_node_agrees,
    assert_same,
    normal,
    positional_model,
    run_outputs,
    whole,
)
from tests.support.engine import run_native
from tests.support.models import run_onnxruntime

X, SKIP = normal(2, 3, 8), normal(2, 3, 8, seed=1)
VECTORS = [normal(8, seed=seed) for seed in range(3)]


@pytest.mark.parametrize("vectors", [VECTORS[:1], VECTORS])
@pytest.mark.parametrize(("x", "skip"), [(X, SKIP), (X, SKIP[:1]), (X, SKIP[0]), (X[0], SKIP[0])])
def test_normalization_with_a_skip(x, skip, vectors):
    assert_node_agrees("SkipLayerNormalization", x, skip, *vectors, **CONTRIB)


def test_a_skip_does_not_add_an_axis():
    (y,) = run_outputs("SkipLayerNormalization", X[0], SKIP[:1], VECTORS[0], **CONTRIB)
    model, feed = positional_model("SkipLayerNormalization", (X[0], SKIP[0], VECTORS[0]), **CONTRIB)
    assert_same([y], run_onnxruntime(model, feed))


@pytest.mark.parametrize("outputs", [1, 2])
@pytest.mark.parametrize(
    ("scale", "attributes"),
    [(normal(8), {}), (normal(8), {"epsilon": 0.5, "stash_type": 1}), (normal(3, 8), {"axis": 1})],
)
def test_simplified_normalization(scale, attributes, outputs):
    x = X / 300  # so that the default epsilon shows
    assert_node_agrees("SimplifiedLayerNormalization", x, scale, outputs=outputs, **attributes)


@pytest.mark.parametrize("outputs", [1, 4])
@pytest.mark.parametrize(
    "inputs", [(X, SKIP, normal(8)), (X, SKIP[0], normal(8), normal(8, seed=1))]
)
def test_simplified_normalization_with_a_skip(inputs, outputs):
    options = CONTRIB | {"epsilon": 0.25, "outputs": outputs}
    assert_node_agrees("SkipSimplifiedLayerNormalization", *inputs, **options)


@pytest.mark.parametrize("op_type", ["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"])
def test_normalization_with_a_skip_runs_on_kernels(op_type):
    model, feed = positional_model(op_type, (X, SKIP, normal(8)), **CONTRIB)
    assert_same([run_native(model, feed)], run_onnxruntime(model, feed))


WORDS, SEGMENTS = whole(0, 10, 2, 3, dtype=np.int32), whole(0, 1, 2, 3, dtype=np.int32)
TABLES = normal(11, 8), normal(5, 8), normal(2, 8), *VECTORS[:2]
MASK = np.int32([[1, 1, 1], [1, 0, 0]])


@pytest.mark.parametrize("places", [None, np.int32([[4, 0, 2]]), np.int32([[1, 2, 3], [0, 0, 4]])])
@pytest.mark.parametrize("mask", [None, MASK])
def test_embedding(mask, places):
    inputs = (WORDS, SEGMENTS, *TABLES, mask, places)
    assert_node_agrees("EmbedLayerNormalization", *inputs, outputs=3, epsilon=0.1, **CONTRIB)


def test_embedding_without_segments():
    inputs = (WORDS, None, *TABLES[:2], None, *TABLES[3:])
    assert_agrees_on_kernels("EmbedLayerNormalization", *inputs, outputs=2)


def test_quantized_embedding():
    codes = [whole(0, 255, *x.shape, dtype=np.uint8, seed=i) for i, x in enumerate(TABLES)]
    steps, zeros = np.float32([3, 1, 2, 4, 5]) / 99, np.uint8([128, 99, 140, 3, 120])
    inputs = (WORDS, SEGMENTS, *codes, MASK, *steps, *zeros)
    assert_node_agrees("QEmbedLayerNormalization", *inputs, outputs=2, **CONTRIB)


@pytest.mark.parametrize("words", [WORDS + 11, np.zeros((2, 6), np.int32)])
def test_embedding_refuses_a_word_or_a_length_beyond_its_table(words):
    with pytest.raises((InputError, ModelError), match="range"):
        run_outputs("EmbedLayerNormalization", words, 0 * words, *TABLES, **CONTRIB)
