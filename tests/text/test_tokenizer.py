"""A faulty tokenizer.json ends neither the process nor, unseen, a thread that others wait for."""

import json

import pytest

from calrt_async import ModelError, Runtime
from calrt_async.text.tokenizer import Tokenizer
from tests.support.decoders import TOKENIZERS, library_tokenizer, write_folder

SOUND = TOKENIZERS["metaspace"]
CHAT = [{"role": "user", "content": "ab"}]


@pytest.mark.parametrize(
    "change",
    [
        {"model": SOUND["model"] | {"vocab": SOUND["model"]["vocab"] | {"z": 10**7}}},
        {"added_tokens": [SOUND["added_tokens"][0] | {"id": 10**7}]},
    ],
)
def test_a_huge_id_is_refused_before_a_table_is_made_for_it(tmp_path, change):
    (path := tmp_path / "tokenizer.json").write_text(json.dumps(SOUND | change))
    with pytest.raises(ModelError, match="token id 10,000,000"):
        Tokenizer(path)


def test_a_large_number_elsewhere_is_no_id(tmp_path):
    model = SOUND["model"] | {"vocab": SOUND["model"]["vocab"] | {":123456789": 20}}
    (path := tmp_path / "tokenizer.json").write_text(json.dumps(SOUND | {"model": model}))
    assert Tokenizer(path).id_of(":123456789") == 20


class Panic(BaseException):
    """As Rust's is. Which files cause one differs between the package's versions."""


@pytest.mark.parametrize("method", ["encode", "decode"])
def test_a_panic_fails_the_answer(tmp_path, monkeypatch, method):
    class Panicking:
        def __init__(self, sound):
            self._sound = sound

        def __getattr__(self, name):
            return self._panic if name == method else getattr(self._sound, name)

        def _panic(self, *arguments, **options):
            raise Panic("index out of bounds")

    panicking = Panicking(library_tokenizer())
    monkeypatch.setattr("calrt_async.text.tokenizer._build", lambda *arguments: panicking)
    with Runtime(threads=1) as runtime, pytest.raises(ModelError, match="index out of bounds"):
        runtime.load_generator_sync(write_folder(tmp_path)).generate_sync(CHAT, timeout=30)


def test_an_end_token_that_is_half_a_character(tmp_path):
    write_folder(tmp_path, tokenizer_config={"eos_token": "\ud800"})
    with Runtime(threads=1) as runtime, pytest.raises(ModelError, match="surrogates"):
        runtime.load_generator_sync(tmp_path)
