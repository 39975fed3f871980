"""A source of the wrong kind gets a message that says where it belongs."""

import pytest

import calrt_async as calrt
import calrt_async.ort as ort
from calrt_async.cli import main
from tests.support.decoders import write_folder
from tests.support.embedders import write_encoder_folder


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_folder(tmp_path / "chat")
    write_encoder_folder(tmp_path / "vectors")


@pytest.mark.parametrize(
    ("command", "advice"),
    [
        *((f"{name} chat", "add the path") for name in ("run", "inspect", "compile", "profile")),
        ("chat vectors", "is for `load_embedder` or `calrt serve`"),
        ("bench vectors", "file for `load`, `calrt run` or `calrt bench`"),
        ("warm vectors --file model.onnx", "its models: onnx/model.onnx"),
        ("warm misspelt --file a.onnx", "'misspelt': No such file"),
        ("bench misspelt --file a.onnx", "there is no folder 'misspelt'"),
        ("chat chat/model.onnx", "give its folder"),
        ("chat hf://owner/repo/onnx/model.onnx", "give its folder"),
    ],
)
def test_commands(command, advice, capsys):
    assert main(command.split()) == 1
    assert advice in capsys.readouterr().err.splitlines()[-1]


def test_calls():
    with calrt.Runtime(threads=1) as runtime:
        for load in (runtime.load_sync, calrt.Calbin, calrt.StaticModel, ort.InferenceSession):
            with pytest.raises(calrt.CalrtError, match=r"is a folder.*`load_generator`"):
                load("chat")
        with pytest.raises(calrt.UnsupportedError, match="is for `load_generator`"):
            runtime.load_embedder_sync("chat")
        with pytest.raises(calrt.UnsupportedError, match="is for `load_embedder`"):
            runtime.load_generator_sync("vectors")
