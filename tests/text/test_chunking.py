"""Graphs whose answers would depend on how a prompt is cut, against one pass in numpy."""

import numpy as np
import pytest

import calrt_async as calrt
from calrt_async.text import scheduler
from tests.support.decoders import VOCABULARY, assert_greedy, decoder_model, logits_of, write_folder

TOKENS = np.random.default_rng(0).integers(3, VOCABULARY, 60).tolist()
NINE = {"max_tokens": 9, "ignore_eos": True}


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(scheduler, "PROMPT_BUDGET", 8)
    monkeypatch.setattr(scheduler, "SHARED_CHUNK", 4)
    with calrt.Runtime(threads=2) as runtime:
        yield lambda **graph: runtime.load_generator_sync(
            write_folder(tmp_path, decoder_model(**graph))
        )


@pytest.mark.parametrize(
    "graph",
    [
        {
            "at": """lit = Shape(attention_mask) ids = Mul(position_ids, zero)
                wanted = Expand(ids, lit) start = ReduceMax(wanted) at = Add(position_ids, start)"""
        },
        {
            "inputs": "int64[B, S] position_ids, bool[1] use_cache_branch",
            "at": """newest = ReduceMax(position_ids)
                at = Where(use_cache_branch, newest, position_ids)""",
        },
    ],
    ids=["fails", "goes wrong"],
)
def test_a_graph_that_takes_only_one_token_after_a_cache(load, graph):
    generator = load(**graph)
    for length, reused in [(40, 0), (44, 40), (60, 0)]:
        answer = generator.generate_sync(TOKENS[:length], **NINE)
        assert_greedy(TOKENS[:length], answer.tokens)
        assert answer.reused_length == reused
    assert generator.stats().failed <= 1


def test_keys_are_made_again_past_the_length_at_which_positions_change(load):
    generator = load(
        at="""lit = Shape(attention_mask) length = Gather(lit, one)
            bound = Constant <value_int = 20> () is_long = Greater(length, bound)
            shift = If(is_long) <
                then_branch = far () => (int64 a) { a = Constant <value_int = 99> () },
                else_branch = near () => (int64 b) { b = Identity(zero) }>
            at = Add(position_ids, shift)"""
    )
    for length in (16, 50, 20, 21, 5, 30):
        tokens = TOKENS[:length]
        answer = generator.generate_sync(tokens, **NINE)
        for token in answer.tokens:
            logits = logits_of(tokens, first_place=99 * (len(tokens) > 20))[-1]
            assert logits.max() - logits[token] < 1e-3
            tokens.append(token)
    assert answer.reused_length
