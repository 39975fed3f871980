import numpy as np
import onnx
import onnxruntime
import pytest

from calrt_async import InputError, UnsupportedError, ort
from calrt_async.ort import environment
from tests.support.both_engines import (
    PAIR,
    X,
    assert_same,
    assert_same_handler_catches,
    assert_same_result,
    model_bytes,
)

FIELDS = "producer_name graph_name domain description graph_description version custom_metadata_map"


def shapes(session):
    return [each.shape for each in session.get_inputs() + session.get_outputs()]


@pytest.mark.parametrize(
    "source",
    [
        "no such file.onnx",
        b"",
        b"not a model",
        PAIR[:-9],
        7,
        model_bytes("g (float[1] x) => (float[1] y) { y = Unheard(x) }"),
        model_bytes("g (float[1] x) => (float[1] y) { y = Relu(nothing) }"),
        model_bytes("g (float[1] x) => (int64[1] y) { y = Relu(x) }"),
    ],
    ids=range(8),
)
def test_bad_models(source):
    assert_same_handler_catches(lambda engine: engine.InferenceSession(source))


def test_the_ort_format_is_refused_by_name(tmp_path):
    path, options = tmp_path / "model.ort", onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(PAIR, options)
    for source in path, path.read_bytes():
        with pytest.raises(UnsupportedError, match=r"\.ort format"):
            ort.InferenceSession(source)


@pytest.mark.parametrize("described", [False, True])
def test_metadata(described):
    model = onnx.load_from_string(PAIR)
    if described:
        model.producer_name, model.producer_version, model.domain = "maker", "2", "org.example"
        model.doc_string, model.graph.doc_string, model.model_version = "About", "Of the graph", 3
        onnx.helper.set_model_props(model, {"character": "一\n二\n", "producer": "another"})

    def call(engine):
        meta = engine.InferenceSession(model.SerializeToString()).get_modelmeta()
        return [getattr(meta, field) for field in FIELDS.split()]

    assert_same_result(call)


@pytest.mark.parametrize("output", ["[]", "[?,?,?,?]", "[A,B,C,D]", '[5,"?",?,2]'])
def test_an_outputs_shape_joins_what_is_declared_and_inferred(output):
    model = model_bytes(f"g (float[N,?,K,2] x) => (float{output} y) {{ y = Neg(x) }}")

    def call(engine):
        session = engine.InferenceSession(model)
        session.get_inputs()[0].shape[0] = 1  # as callers do to make up an input
        return shapes(session)

    assert_same_result(call)


def test_initializers_of_old_files_are_not_listed_as_overridable():
    model = onnx.load_from_string(
        model_bytes("g (float[2] x, float[2] w = {1, 2}) => (float[2] y) { y = Add(x, w) }")
    )
    model.ir_version = 3
    old = model.SerializeToString()
    assert_same_result(lambda e: e.InferenceSession(old).get_overridable_initializers())


@pytest.mark.parametrize(("by", "key"), [("name", "N"), ("denotation", "data_batch")])
def test_free_dimensions_can_be_fixed(by, key):
    model = onnx.load_from_string(PAIR)
    model.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"

    def fixed(engine):
        options = engine.SessionOptions()
        getattr(options, f"add_free_dimension_override_by_{by}")(key, 2)
        return engine.InferenceSession(model.SerializeToString(), options)

    assert_same_result(lambda engine: (shapes(fixed(engine)), fixed(engine).run(None, {"x": X})))
    assert_same_handler_catches(lambda engine: fixed(engine).run(None, {"x": X[:1]}))


@pytest.mark.parametrize("external", [False, True])
def test_initializers_can_be_replaced(external):
    model, w = onnx.load_from_string(PAIR), np.float32([10, 20])
    if external:
        tensor = model.graph.initializer[0]
        tensor.ClearField("float_data")
        tensor.data_location = tensor.EXTERNAL
        tensor.external_data.add(key="location", value="absent.bin")

    def call(engine):
        options, value = engine.SessionOptions(), engine.OrtValue.ortvalue_from_numpy(w)
        if external:
            options.add_external_initializers(["w"], [value])
        else:
            options.add_initializer("w", value)
        return engine.InferenceSession(model.SerializeToString(), options).run(["y"], {"x": X})

    assert_same_result(call)
    assert_same(call(ort), [X + w])


def test_a_replacement_must_fit():
    options = ort.SessionOptions()
    options.add_initializer("w", ort.OrtValue.ortvalue_from_numpy(X))
    with pytest.raises(InputError, match=r"'w' is float32 \[2\], but .* \[2, 2\]"):
        ort.InferenceSession(PAIR, options)


def test_set_seed_repeats_the_noise_of_later_sessions(monkeypatch):
    monkeypatch.setattr(environment, "seed", None)
    model = model_bytes(
        "g (float[2,2] x) => (float[2,2] a, float[2,2] b) "
        "{ a = RandomNormalLike(x) b = RandomNormalLike(x) }"
    )

    def noise(seed):
        ort.set_seed(seed)
        session = ort.InferenceSession(model)
        return [y.tobytes() for _ in range(2) for y in session.run(None, {"x": X})]

    assert noise(1) == noise(1)
    assert len({*noise(1), *noise(2)}) == 8
