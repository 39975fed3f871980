"""Names, and settings for each model."""

import hypothesis
import onnx
import pytest
from hypothesis import strategies as st

import calrt_async as calrt
from calrt_async.cli.model_settings import parse_model_settings
from calrt_async.formats.locations import split_name
from calrt_async.serve.loading import Loader
from tests.serve import models
from tests.support import decoders


@pytest.fixture
def load(runtime, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("linear.onnx", "lr=0.1.onnx"):
        onnx.save(models.linear(), name)
    onnx.save(models.count(), "count.onnx")
    calrt.Calbin.create("two.calbin", {"a": models.linear(), "b": models.lookup()}).close()

    def load(sources, *settings, **defaults):
        own = parse_model_settings(runtime, settings)
        return Loader(runtime, sources.split(), defaults, own).load_all()

    return load


def test_names(load):
    loaded = load("x=linear.onnx lr=0.1.onnx y=lr=0.1.onnx z=two.calbin", "z.name=b")
    assert list(loaded) == ["x", "lr=0.1", "y", "z"]
    assert loaded["z"].inputs[0].name == "index"


@pytest.mark.parametrize(
    "text", ["/on/a/node/lr=1/m.onnx", "runs/lr=1/m.onnx", "hf://o/r/a=b.onnx"]
)
def test_a_path_that_is_elsewhere_stays_whole(text):
    assert split_name(text) == (None, text)
    assert split_name(f"name={text}") == ("name", text)
    assert split_name(f"={text}") == (None, text)


def test_a_models_own_settings_win(load):
    settings = ["lr=0.1.max-batch=4", "lr=0.1.max_wait_ms=.5", "lr=0.1.device=usb_sim"]
    loaded = load("linear.onnx lr=0.1.onnx", *settings, max_batch=8, queue_size=5)
    usual, own = (model._queue for model in loaded.values())
    assert (usual.batching.max_rows, own.batching.max_rows, own.capacity) == (8, 4, 5)
    assert (own.batching.max_wait, loaded["lr=0.1"].devices) == (0.0005, ("usb_sim:0",))


def test_a_model_that_cannot_batch_is_served_with_a_notice(load, caplog):
    loaded = load("linear.onnx count.onnx", max_batch=8)
    assert [bool(model._queue.batching) for model in loaded.values()] == [True, False]
    assert "'count' is served unbatched" in caplog.text


def test_folders_take_the_settings_that_apply_to_them(load, embed_folder, tmp_path, caplog):
    for file in ("a.onnx", "onnx/b.onnx"):
        decoders.write_folder(tmp_path / "chat", file=file)
    loaded = load(f"chat/ {embed_folder}", "chat.file=onnx/b.onnx", max_batch=8, strict=True)
    assert {name: type(each) for name, each in loaded.items()} == {
        "chat": calrt.Generator,
        "vectors": calrt.Embedder,
    }
    assert caplog.messages == ["the setting 'strict' applies to none of the models"]
    with pytest.raises(calrt.InputError, match="'chat' is a generator, which has no setting"):
        load("chat", "chat.max-batch=8", file="a.onnx")


@pytest.mark.parametrize(
    ("sources", "setting", "cause"),
    [
        ("count.onnx", "count.max-batch=8", "'count' cannot be served: requests cannot be batched"),
        ("linear.onnx", "liner.max-batch=8", r"'liner', but the models are \['linear'\]"),
        ("linear.onnx", "linear.batch=8", "the keys are device, queue-size"),
        ("linear.onnx", "linear.queue-size=0", "linear.queue-size must be a whole number"),
        ("linear.onnx", "linear.host-node=nothing", "no node matches 'nothing'"),
        ("x=two.calbin", "x.strict=true", r"holds the models \['a', 'b'\]"),
        ("a/b=linear.onnx", "a/b.strict=true", "cannot be part of a URL"),
        ("two.calbin", "a.name=b", "for one calbin as NAME=PATH"),
        ("linear=", "x.strict=true", "NAME=PATH"),
    ],
)
def test_mistakes_name_their_cause(load, sources, setting, cause):
    with pytest.raises(calrt.CalrtError, match=cause):
        load(sources, setting)


WORDS = st.text(st.characters(min_codepoint=1), max_size=4)  # No argument holds a NUL.


@hypothesis.settings(max_examples=100, deadline=None, derandomize=True, database=None)
@hypothesis.given(
    name=WORDS,
    key=st.sampled_from(["max-batch", "max-wait-ms", "cache-mb", "strict", "precision", "", "."]),
    value=WORDS | st.sampled_from(["1", "1e999", "nan", "-1", "9" * 5000, "[" * 5000]),
)
def test_fuzzed_arguments_are_read_or_refused(name, key, value):
    text = f"{name}.{key}={value}"
    try:
        given, location = split_name(text)
        assert text in (location, f"{given or ''}={location}") or "~" in text
        assert len(parse_model_settings(None, [text])) == 1
    except calrt.InputError as error:
        assert str(error)
