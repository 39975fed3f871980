"""Operators of old exporters, beside ONNX Runtime."""

import numpy as np
import pytest

from calrt_async.errors import ModelError
from calrt_async.formats.contrib_bodies.withdrawn import BODIES
from tests.support.closeness import OPERATOR, assert_close
from tests.support.differential import normal
from tests.support.models import node_model, run_compiled, run_onnxruntime

IMAGES = {"x": normal(2, 3, 6, 7)}
FACTORS = {"alpha": 1.5, "beta": -0.75}
CASES = [
    ("Affine", FACTORS),
    ("Crop", {"border": [1, 2, 3, 0]}),
    ("Crop", {"border": [1, 2, 0, 0], "scale": [3, 5]}),
    ("DynamicSlice", {"constants": {"from": [1, -5], "to": [9, -1], "axes": [1, 3]}}),
    ("DynamicSlice", {"constants": {"from": np.int32([1]), "to": np.int32([2])}}),
    ("ImageScaler", {"scale": 0.5, "bias": [1.0, -2.0, 3.0]}),
    ("MeanVarianceNormalization", {}),
    ("MeanVarianceNormalization", {"across_channels": 1}),
    ("MeanVarianceNormalization", {"normalize_variance": 0}),
    ("MemcpyFromHost", {}),
    ("MemcpyToHost", {}),
    ("ParametricSoftplus", FACTORS),
    ("Reshape", {"shape": [0, -1, 7], "opset": 4}),
    ("Scale", {"scale": 2.5}),
    ("ScaledTanh", FACTORS),
    ("ThresholdedRelu", {"alpha": 0.5}),
    ("ThresholdedRelu", {}),
]


@pytest.mark.parametrize(("op_type", "options"), CASES)
def test_it_agrees_with_onnxruntime(op_type, options):
    model = node_model(op_type, IMAGES, **{"opset": 8} | options)
    assert_close(run_compiled(model, IMAGES), run_onnxruntime(model, IMAGES), OPERATOR)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_batch_normalization_may_have_statistics_for_each_pixel(dtype):
    feed = {"x": IMAGES["x"].astype(dtype)}
    given = {name: normal(3, 6, 7, seed=ord(name)).astype(dtype) ** 2 + 1 for name in "sbmv"}
    model = node_model("BatchNormalization", feed, constants=given, opset=7, spatial=0)
    assert_close(run_compiled(model, feed), run_onnxruntime(model, feed), OPERATOR)


def test_each_has_a_case():
    assert {op_type for op_type, _ in CASES} == set(BODIES)


@pytest.mark.parametrize("sizes", [{"border": [1, 2]}, {"border": [1, 2, 0, 0], "scale": [5, 5]}])
def test_a_crop_must_fit(sizes):
    with pytest.raises(ModelError, match=r"border must be|cannot be reshaped"):
        run_compiled(node_model("Crop", IMAGES, opset=8, **sizes), IMAGES)
