import numpy as np
import pytest
from onnx import TensorProto as T
from onnx import helper

import calrt_async
from calrt_async.errors import InputError, ModelError
from tests.support.models import node_model, run_onnxruntime

WORDS, NUMBERS = {"string_vocabulary": ["a", "b", "c"]}, {"int64_vocabulary": [7, 2, 5]}
SPARSE = {"map_form": "SPARSE", "max_map": 3}


def map_model(op_type, key, value, **attributes):
    model = node_model(op_type, {}, inputs=["x"], domain="ai.onnx.ml", **attributes)
    kind = helper.make_map_type_proto(key, helper.make_tensor_type_proto(value, []))
    model.graph.input.append(helper.make_value_info("x", kind))
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    return model


@pytest.fixture(scope="module")
def runtime():
    with calrt_async.Runtime(threads=1) as runtime:
        yield runtime


@pytest.mark.parametrize(
    ("op_type", "key", "attributes", "x"),
    [
        ("DictVectorizer", T.STRING, WORDS, {"c": 0.1, "a": 2, "z": 1.0}),
        ("DictVectorizer", T.INT64, NUMBERS, {5: 0.5}),
        ("CastMap", T.INT64, {}, {9: 1.5, -2: 2.5}),
        ("CastMap", T.INT64, {"cast_to": "TO_INT64"}, {9: -1.5, 2: 2.5}),
        ("CastMap", T.INT64, SPARSE, {2: 1.5, 3: 4.0}),
        ("CastMap", T.INT64, SPARSE | {"cast_to": "TO_STRING"}, {1: 0.25}),
    ],
)
def test_a_dictionary_of_floats_becomes_a_row(runtime, op_type, key, attributes, x):
    model = map_model(op_type, key, T.FLOAT, **attributes)
    (expected,), loaded = run_onnxruntime(model, {"x": x}), runtime.load_sync(model)
    for outputs in (loaded.infer_sync({"x": x}), loaded.submit({"x": x}).result()):
        np.testing.assert_array_equal(outputs["y0"], expected, strict=True)


@pytest.mark.parametrize(
    ("op_type", "value", "attributes", "x", "expected"),
    [
        ("DictVectorizer", T.DOUBLE, NUMBERS, {2: 0.1}, np.float64([0, 0.1, 0])),
        ("DictVectorizer", T.STRING, NUMBERS, {5: "five"}, np.array(["", "", "five"], object)),
        ("CastMap", T.STRING, SPARSE, {2: "1.5"}, np.float32([0, 0, 1.5])),
    ],
)
def test_other_values_keep_their_type(runtime, op_type, value, attributes, x, expected):
    model = runtime.load_sync(map_model(op_type, T.INT64, value, **attributes))
    np.testing.assert_array_equal(model.infer_sync({"x": x})["y0"], expected[None], strict=True)


@pytest.mark.parametrize("device", ["xg", "pcie_sim", "usb_sim", "emu"])
def test_a_map_keeps_its_types_in_a_calbin_and_on_any_device(runtime, device, tmp_path):
    model = map_model("DictVectorizer", T.STRING, T.FLOAT, **WORDS)
    model.graph.node.append(helper.make_node("Neg", ["y0"], ["y"]))
    model.graph.output[0].name = "y"
    calrt_async.Calbin.create(tmp_path / "m.calbin", {"m": model}).close()
    loaded = runtime.load_sync(tmp_path / "m.calbin", device=device)
    for x, expected in (({}, [0, 0, 0]), ({"b": 2}, [0, -2, 0])):
        y = loaded.infer_sync({"x": x})["y"]
        np.testing.assert_array_equal(y, np.float32([expected]), strict=True)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        ([1.0], "must be a dictionary"),
        (None, "map from string or object to float32"),
        ({1: 1.0}, "expected strings"),
        ({"a": "1"}, "does not convert"),
        ({"a": [1.0, 2.0]}, "single numbers"),
    ],
)
def test_a_bad_dictionary_is_refused(runtime, x, message):
    model = runtime.load_sync(map_model("DictVectorizer", T.STRING, T.FLOAT, **WORDS))
    with pytest.raises(InputError, match=message):
        model.infer_sync({"x": x})


def test_keys_must_be_of_the_vocabularys_type(runtime):
    model = runtime.load_sync(map_model("DictVectorizer", T.INT64, T.FLOAT, **WORDS))
    with pytest.raises((InputError, ModelError), match="map from strings"):
        model.infer_sync({"x": {1: 1.0}})
