"""Pieces of text, against the tokenizer's own decoding of all the tokens at once."""

import functools
import json
import tempfile
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from calrt_async.text.tokenizer import Tokenizer
from calrt_async.text.transcript import Transcript
from tests.support.decoders import TOKENIZERS, VOCABULARY, library_tokenizer

TEXTS = st.text("ab é€😀\n", max_size=12)
library = functools.cache(library_tokenizer)


@functools.cache
def ours(kind):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "tokenizer.json")
        path.write_text(json.dumps(TOKENIZERS[kind]))
        return Tokenizer(path)


def pieces(kind, tokens, *, stops=(), prompt=()):
    transcript, texts = Transcript(ours(kind), stops, ours(kind).last_spoken(prompt)), []
    for index, token in enumerate(tokens):
        texts.append(transcript.add(token, last=index == len(tokens) - 1))
        if transcript.stopped:
            break
    return texts, transcript.stopped


@pytest.mark.parametrize("kind", TOKENIZERS)
@settings(max_examples=80)
@given(text=TEXTS, silent=st.lists(st.tuples(st.integers(0, 30), st.sampled_from([1, 2, 271]))))
def test_pieces_join_to_the_text_and_garble_no_character(kind, text, silent):
    tokens = library(kind).encode(text).ids
    for index, token in silent:
        tokens.insert(index, token)
    joined = "".join(pieces(kind, tokens)[0])
    assert joined == library(kind).decode(tokens)
    assert "\ufffd" not in joined


@pytest.mark.parametrize("kind", ["byte_level", "metaspace"])
@settings(max_examples=80)
@given(data=st.data())
def test_any_tokens_at_all_join_to_their_decoding(kind, data):
    ids = st.integers(0, min(library(kind).get_vocab_size() + 2, VOCABULARY))
    tokens = data.draw(st.lists(ids, max_size=12))
    assert "".join(pieces(kind, tokens)[0]) == library(kind).decode(tokens)


@given(st.binary(max_size=12))
@example("€\n€".encode()[:-1])
def test_a_stray_byte_spoils_no_character_beside_it(data):
    """The library would replace the whole run of byte tokens."""
    token = library("byte_fallback").token_to_id
    tokens = [token("a"), *(token(f"<0x{byte:02X}>") for byte in data), token("▁ab")]
    assert "".join(pieces("byte_fallback", tokens)[0]) == f"a{data.decode(errors='replace')} ab"


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_a_continuation_keeps_its_first_blank(kind):
    prompt, whole = library(kind).encode("ab").ids, library(kind).encode("ab ab").ids
    assert "".join(pieces(kind, whole[len(prompt) :], prompt=[*prompt, 2])[0]) == " ab"


@pytest.mark.parametrize("kind", TOKENIZERS)
@settings(max_examples=80)
@given(
    text=st.text("ab €", max_size=16),
    stops=st.lists(st.text("ab €", min_size=1, max_size=4), min_size=1, max_size=3),
)
def test_a_stop_string_ends_the_text_and_holds_back_no_more_than_it_must(kind, text, stops):
    tokens = library(kind).encode(text).ids
    texts, stopped = pieces(kind, tokens, stops=stops)
    plain = pieces(kind, tokens)[0]
    for count in range(1, len(tokens) + 1):
        so_far, shown = "".join(plain[:count]), "".join(texts[:count])
        if starts := [so_far.index(stop) for stop in stops if stop in so_far]:
            assert (shown, len(texts), stopped) == (so_far[: min(starts)], count, True)
            return
        doubtful = [
            start
            for start in range(len(so_far))
            if count < len(tokens) and any(stop.startswith(so_far[start:]) for stop in stops)
        ]
        assert shown == so_far[: min(doubtful, default=None)]
    assert not stopped
