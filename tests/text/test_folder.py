"""What is read from a generator's folder, and how prompts become tokens by it."""

import json

import onnx
import pytest

from calrt_async import InputError, ModelError
from calrt_async.text.folder import Folder
from calrt_async.text.prompts import PromptReader
from calrt_async.text.tokenizer import Tokenizer
from tests.support.decoders import BOS, TOKENIZERS, decoder_model, library_tokenizer, write_folder

HELLO = [{"role": "user", "content": "ab"}]


def reader_of(path):
    folder = Folder(path, None)
    return PromptReader(folder, Tokenizer(folder.tokenizer), None)


def ids_of(path, prompt):
    reader = reader_of(path)
    return reader.encode(reader.accept(prompt))


def test_the_only_model_is_found_and_one_of_several_must_be_named(tmp_path):
    write_folder(tmp_path, file="onnx/model.onnx")
    (tmp_path / "onnx/._model.onnx").touch()
    assert Folder(tmp_path, None).model == tmp_path / "onnx/model.onnx"
    write_folder(tmp_path, file="onnx/q4.onnx")
    with pytest.raises(InputError, match=r"several.*onnx/model\.onnx, onnx/q4\.onnx"):
        Folder(tmp_path, None)
    assert Folder(str(tmp_path), "onnx\\q4.onnx").model == tmp_path / "onnx/q4.onnx"


def test_a_genai_config_names_the_model_and_the_nearest_config_counts(tmp_path):
    write_folder(tmp_path, file="other.onnx")
    config = {"model": {"context_length": 77, "decoder": {"filename": "m.onnx"}}}
    write_folder(tmp_path / "cpu", file="m.onnx", genai_config=config, tokenizer=None)
    assert Folder(tmp_path, "cpu/m.onnx").context_length == 77
    write_folder(tmp_path / "cpu", file="vision.onnx")
    assert Folder(tmp_path / "cpu", None).file == "m.onnx"


@pytest.mark.parametrize(
    ("configs", "context", "ends"),
    [
        ({"config": {"n_positions": 9, "eos_token_id": 4}}, 9, {4}),
        ({"config": {"text_config": {"max_position_embeddings": 8, "eos_token_id": 4}}}, 8, {4}),
        (
            {"generation_config": {"eos_token_id": [4, 5]}, "config": {"eos_token_id": 6}},
            None,
            {4, 5, 6},
        ),
        ({"config": None, "tokenizer_config": {"model_max_length": 1e30}}, None, set()),
        ({"config": {"eos_token_id": None}, "tokenizer_config": {"model_max_length": 7}}, 7, set()),
    ],
)
def test_the_context_and_the_end_tokens(tmp_path, configs, context, ends):
    folder = Folder(write_folder(tmp_path, **configs), None)
    assert (folder.context_length, folder.end_tokens) == (context, ends)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("tokenizer.json", None, "lacks a tokenizer.json"),
        ("tokenizer.json", b"{}", "not a usable tokenizer"),
        ("model.onnx", None, "no .onnx file"),
        ("config.json", b"{,", "config.json' as JSON"),
        ("config.json", b"[]", "JSON object"),
        ("config.json", b'{"max_position_embeddings": "9"}', "max_position_embeddings"),
        ("config.json", b'{"max_position_embeddings": NaN}', "max_position_embeddings"),
        ("generation_config.json", b'{"eos_token_id": "2"}', "eos_token_id"),
        ("chat_template.jinja", b"\xff", "chat_template.jinja"),
    ],
)
def test_a_missing_or_damaged_file_is_named(tmp_path, name, content, cause):
    path = write_folder(tmp_path) / name
    path.unlink() if content is None else path.write_bytes(content)
    with pytest.raises(ModelError, match=cause):
        reader_of(tmp_path)


def test_a_source_or_file_that_is_not_one(tmp_path):
    write_folder(tmp_path)
    for source, file, error, cause in [
        (tmp_path / "absent", None, ModelError, "no folder"),
        (tmp_path / "model.onnx", None, InputError, "give its folder"),
        (b"bytes", None, InputError, "a folder or hf://"),
        (tmp_path, "absent.onnx", ModelError, "no file 'absent.onnx'"),
        (tmp_path, "../model.onnx", InputError, "inside the folder"),
        (tmp_path, 5, InputError, "inside the folder"),
    ]:
        with pytest.raises(error, match=cause):
            Folder(source, file)


def test_the_template_comes_from_its_file_or_from_the_config(tmp_path):
    named = [
        {"name": "tool_use", "template": "b"},
        {"name": "default", "template": "{{ x_token }}"},
    ]
    config = {"chat_template": named, "x_token": {"content": "</s>"}}
    assert ids_of(write_folder(tmp_path, tokenizer_config=config), HELLO) == [1]
    (tmp_path / "chat_template.jinja").write_text("<pad>\r\n", encoding="utf-8-sig")
    assert ids_of(tmp_path, HELLO) == [2]


def test_messages_need_a_template(tmp_path):
    with pytest.raises(InputError, match="no chat template"):
        ids_of(write_folder(tmp_path, tokenizer_config=None), HELLO)


@pytest.mark.parametrize("prompt", ["ab", "<s>ab", HELLO, "ab " * 700], ids=range(4))
def test_a_prompt_starts_with_one_first_token(tmp_path, prompt):
    ids = ids_of(write_folder(tmp_path, config=None), prompt)
    assert ids[0] == BOS and ids.count(BOS) == 1


def test_a_tokenizer_neither_truncates_nor_pads(tmp_path):
    cutting = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
    padding = {"strategy": {"Fixed": 50}, "direction": "Right", "pad_to_multiple_of": None}
    padding |= {"pad_id": 2, "pad_type_id": 0, "pad_token": "<pad>"}
    saved = TOKENIZERS["byte_level"] | {"truncation": cutting, "padding": padding}
    (write_folder(tmp_path) / "tokenizer.json").write_text(json.dumps(saved))
    assert ids_of(tmp_path, "x y z") == library_tokenizer().encode("x y z").ids


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    """A repository in the cache of the hub's real client, which is offline."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    repository, commit = tmp_path / "models--owner--repo", "5" * 40
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/v1").write_text(commit)
    return write_folder(repository / "snapshots" / commit, file="onnx/model.onnx")


def test_a_repository_that_was_fetched_before_is_found_offline(snapshot):
    folder = Folder("hf://owner/repo@v1", None)
    assert (folder.name, folder.root, folder.file) == ("repo", snapshot, "onnx/model.onnx")
    write_folder(snapshot / "cpu/int4")
    assert Folder("hf://owner/repo@v1/cpu/int4", None).root == snapshot / "cpu/int4"
    with pytest.raises(ModelError, match="cannot list the files of owner/other"):
        Folder("hf://owner/other", None)


def test_only_the_files_that_are_needed_are_fetched(snapshot, monkeypatch):
    external = {"save_as_external_data": True, "location": "q4.data"}
    onnx.save(decoder_model(), snapshot / "onnx/q4.onnx", **external)
    (snapshot / "model.safetensors").touch()
    fetched = set()

    def download(repository, name, revision):
        fetched.add(name)
        return snapshot / name

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    Folder("hf://owner/repo@v1", "onnx/q4.onnx")
    configs = {"config.json", "tokenizer.json", "tokenizer_config.json"}
    assert fetched == {"onnx/q4.onnx", "onnx/q4.data", *configs}
