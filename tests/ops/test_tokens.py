import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper

from calrt_async.errors import InputError, ModelError
from calrt_async.ops import patterns
from tests.support.differential import assert_node_agrees, run_outputs
from tests.support.models import graph_model, run_compiled, run_onnxruntime

TEXTS = st.lists(st.text("abé1_ .-\n\v", max_size=9), min_size=1, max_size=4).map(
    lambda texts: np.array(texts, object)
)
PLAIN = ["[a-zA-Z0-9_]+", r"\b\w\w+\b", r"\S+", r"\s", "[^a.]{2,}", r"\.", " ", "ab", r"\W+", "é"]
OTHERS = [
    "a|ab",
    "a*",
    r"\pL+",
    "a+?",
    r"\ba",
    "^.",
    "(a)(b)?",
    "[a-]+",
    r"[a-z]+\b",
    "[[:alpha:]]",
]


def tokenizer(**attributes):
    return {"mark": 0, "mincharnum": 1, "pad_value": "#", "domain": "com.microsoft"} | attributes


@pytest.mark.parametrize("pattern", PLAIN + OTHERS)
def test_tokens_are_those_that_re2_finds(pattern):
    texts = np.random.default_rng(0).choice(list("aabé1_ .-\n\v"), (40, 12))
    texts = np.array(["".join(text) for text in texts], object)
    assert (type(patterns.compile_pattern(pattern)) is patterns.PlainPattern) == (pattern in PLAIN)
    for least in (1, 2):
        assert_node_agrees("Tokenizer", texts, **tokenizer(tokenexp=pattern, mincharnum=least))
        assert_node_agrees("Tokenizer", texts, **tokenizer(separators=[pattern], mincharnum=least))


@given(
    texts=TEXTS,
    mark=st.integers(0, 1),
    separators=st.lists(st.sampled_from([" ", "", "a|ab", r"\."]), min_size=1, max_size=3),
)
def test_marks_padding_and_several_separators(texts, mark, separators):
    assert_node_agrees("Tokenizer", texts[None], **tokenizer(separators=separators, mark=mark))
    assert_node_agrees("Tokenizer", texts, **tokenizer(tokenexp=".", mark=mark))


@pytest.mark.parametrize(
    "attributes",
    [
        *({"tokenexp": pattern} for pattern in PLAIN),
        {"tokenexp": r"\S+", "mincharnum": 2},
        {"separators": [" ", r"\.", r"[_\-]+"], "mincharnum": 2},
        {"separators": [r"\W"]},
        {"separators": ["a{2,}"]},
        {"tokenexp": "[ab]+", "mark": 1},
    ],
)
def test_tokens_are_counted_whether_or_not_a_kernel_finds_them(attributes):
    texts = np.random.default_rng(0).choice(list("aabbé1_   .-\n"), (60, 12))
    texts = np.array(["", "a", *map("".join, texts)], object)
    singles = ["a", "b", "é", "ab", "aa", "aé", "éb", "bab", "#", "\x02"]
    pairs = ["a", "b", "aa", "#", "#", "#"]
    counting = helper.make_node(
        "TfIdfVectorizer", ["tokens"], ["y"], mode="TF", min_gram_length=1, max_gram_length=2,
        max_skip_count=1, pool_strings=singles + pairs, ngram_counts=[0, len(singles)],
        ngram_indexes=range(len(singles) + 3),
    )  # fmt: skip
    nodes = [helper.make_node("Tokenizer", ["x"], ["tokens"], **tokenizer(**attributes)), counting]
    for feed in ({"x": texts}, {"x": texts[:1]}, {"x": texts[2:3]}):
        model = graph_model(nodes, feed, ["y"])
        model.opset_import.add(domain="com.microsoft", version=1)
        np.testing.assert_array_equal(run_compiled(model, feed), run_onnxruntime(model, feed))


def test_a_pattern_that_would_backtrack_for_ever():
    texts = np.array(["a" * 200, "aab"], object)
    (tokens,) = run_outputs("Tokenizer", texts, **tokenizer(tokenexp="(a+)+b"))
    assert tokens.tolist() == [["#"], ["aab"]]


def test_a_pattern_that_reads_to_the_end_for_each_token_is_stopped(monkeypatch):
    seconds = iter(range(10**6))
    monkeypatch.setattr(patterns.time, "thread_time", lambda: next(seconds))
    with pytest.raises(InputError, match="too long"):
        run_outputs("Tokenizer", np.array(["a" * 99], object), **tokenizer(tokenexp="a*b|a"))


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"tokenexp": r"(a)\1"}, "RE2"),
        ({"tokenexp": "[z-a]+"}, "RE2"),
        ({}, "either"),
        ({"tokenexp": "a", "mincharnum": 0}, "mincharnum"),
        ({"separators": [""], "mincharnum": 2}, "mincharnum"),
    ],
)
def test_a_malformed_tokenizer_is_refused(attributes, message):
    with pytest.raises(ModelError, match=message):
        run_outputs("Tokenizer", np.array(["a"], object), **tokenizer(**attributes))


@pytest.mark.parametrize("dtype", ["i4", "u4", "i8", "u8", "f4", "f8", "O"])
@pytest.mark.parametrize(("positive", "seed"), [(0, 0), (1, -5)])
def test_hashes(dtype, positive, seed):
    x = np.array([["", "é"], ["four", "longer"]] if dtype == "O" else [[0, 3], [256, 9]], dtype)
    assert_node_agrees("MurmurHash3", x, positive=positive, seed=seed, domain="com.microsoft")
