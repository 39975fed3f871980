"""Embedding texts: what comes out, and how a call shares the model with others."""

import asyncio
import threading
import weakref

import ml_dtypes
import numpy as np
import pytest
import trio

from calrt_async import ClosedError, InputError, ModelError, Runtime, UnsupportedError
from calrt_async.text.kinds import holds_encoder
from calrt_async.text.pooling import Pooling
from tests.support.decoders import BOS, EOS, write_folder
from tests.support.embedders import (
    MAX_TOKENS,
    WIDTH,
    encoder_model,
    expected_vectors,
    ids_of,
    token_vectors,
    write_encoder_folder,
)

TEXTS = ["The ferry", "", "leaves at dawn, é€", "ab"]
MEAN, NORMALIZE = ("Pooling", {"pooling_mode": "mean"}), ("Normalize", None)
PROMPT = {"prompts": {"query": "Q:", "other": "no"}, "default_prompt_name": "query"}
WEIGHT = np.arange(3 * WIDTH, dtype=np.float32).reshape(3, WIDTH) / 16 - 1
LINEAR = {"linear.weight": WEIGHT.astype(ml_dtypes.bfloat16), "linear.bias": WEIGHT[:, 0].copy()}
POOLING_GRAPH = {
    "outputs": f"float[B, T, {WIDTH}] token_embeddings, float[B, {WIDTH}] sentence_embedding",
    "end": "token_embeddings = Identity(h) sentence_embedding = ReduceMin <keepdims=0> (h, second)",
}


@pytest.fixture(scope="module")
def runtime():
    with Runtime(threads=2) as runtime:
        yield runtime


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_encoder_folder(tmp_path_factory.mktemp("encoder") / "tiny")


@pytest.fixture
def embedder(runtime, folder):
    return runtime.load_embedder_sync(folder)


def assert_close(embeddings, expected):
    assert embeddings.vectors.dtype == np.float32
    np.testing.assert_allclose(embeddings.vectors, expected, rtol=1e-4, atol=1e-5)


def unit(x):
    return x / np.linalg.norm(x)


def weighted(rows, first=1):
    return np.average(rows, 0, np.arange(len(rows)) + first)


def test_strings_and_ids_under_both_loops(runtime, folder):
    embedder = trio.run(runtime.load_embedder, folder)
    assert (embedder.name, embedder.dimensions, embedder.max_tokens) == ("tiny", WIDTH, MAX_TOKENS)
    ids = [*map(ids_of, TEXTS)]
    for result in (
        asyncio.run(embedder.embed(TEXTS)),
        trio.run(embedder.embed, ids),
        embedder.embed_sync(np.array(TEXTS)),
    ):
        assert_close(result, expected_vectors(TEXTS))
        assert result.token_count == sum(map(len, ids))
    assert embedder.embed_sync([]).vectors.shape == (0, WIDTH)


@pytest.mark.parametrize(
    ("modules", "options", "pool"),
    [
        ([("Pooling", {"pooling_mode_cls_token": True})], {}, lambda x: x[0]),
        ([("Pooling", {"pooling_mode": "weightedmean"})], {}, weighted),
        (
            [("Pooling", {"pooling_mode_mean_sqrt_len_tokens": True})],
            {},
            lambda x: x.sum(0) / np.sqrt(len(x)),
        ),
        (
            [("Pooling", {"pooling_mode_lasttoken": True, "pooling_mode_max_tokens": True})],
            {},
            lambda x: [*x.max(0), *x[-1]],
        ),
        ([("Pooling", {"pooling_mode": ["lasttoken", "cls"]})], {}, lambda x: [*x[-1], *x[0]]),
        (
            [MEAN, NORMALIZE, ("Dense", {"bias": True}, LINEAR), NORMALIZE],
            {},
            lambda x: unit(np.tanh(WEIGHT @ unit(x.mean(0)) + WEIGHT[:, 0])),
        ),
        (
            [MEAN, ("Dense", {"bias": False, "activation_function": "torch.nn.Identity"}, LINEAR)],
            {},
            lambda x: WEIGHT @ x.mean(0),
        ),
        ([MEAN, NORMALIZE], {"normalize": False}, lambda x: x.mean(0)),
        ([MEAN, NORMALIZE], {"pooling": "CLS"}, lambda x: unit(x[0])),
        ([], {"pooling": "mean"}, lambda x: x.mean(0)),
        ([], {"pooling": "max", "normalize": True}, lambda x: unit(x.max(0))),
    ],
)
def test_pooling(runtime, tmp_path, modules, options, pool):
    write_encoder_folder(tmp_path, modules=modules)
    embedder = runtime.load_embedder_sync(tmp_path, **options)
    assert_close(embedder.embed_sync(TEXTS), [pool(token_vectors(text)) for text in TEXTS])


def test_a_default_prompt_lower_case_and_fewer_dimensions(runtime, tmp_path):
    write_encoder_folder(
        tmp_path,
        modules=[("Pooling", {"pooling_mode": "weightedmean", "include_prompt": False})],
        config_sentence_transformers=PROMPT | {"truncate_dim": 3},
        sentence_bert_config={"do_lower_case": True},
        tokenizer_config={"model_max_length": 1e30},
    )
    embedder = runtime.load_embedder_sync(tmp_path)
    assert (embedder.dimensions, embedder.max_tokens) == (3, 2 * MAX_TOKENS)
    expected = [weighted(token_vectors("q:tide")[3:], 4), weighted(token_vectors([5, 6]))]
    assert_close(embedder.embed_sync(["Tide", [5, 6]]), np.array(expected)[:, :3])


@pytest.mark.parametrize(
    ("graph", "options", "pool"),
    [
        (POOLING_GRAPH, {}, lambda x: x.min(0)),
        (POOLING_GRAPH, {"pooling": "cls"}, lambda x: x[0]),
        ({"outputs": "float[B, T, W] z", "end": "z = Neg(h)"}, {"pooling": "cls"}, lambda x: -x[0]),
        (
            {"inputs": ', float[B, 2, P, 4] "past_key_values.0.key"'},
            {"pooling": "cls"},
            lambda x: x[0],
        ),
    ],
)
def test_other_graphs(runtime, tmp_path, graph, options, pool):
    write_encoder_folder(tmp_path, encoder_model(**graph), modules=[])
    embedder = runtime.load_embedder_sync(tmp_path, **options)
    assert_close(embedder.embed_sync(TEXTS), [pool(token_vectors(text)) for text in TEXTS])


def test_a_model_that_cannot_batch_takes_texts_singly(runtime, tmp_path):
    end = "top = ReduceMax(h) last_hidden_state = Sub(h, top)"
    write_encoder_folder(tmp_path, encoder_model(end=end), modules=[MEAN])
    embedder = runtime.load_embedder_sync(tmp_path, max_batch=8)
    rows = [*map(token_vectors, TEXTS * 8)]
    assert_close(embedder.embed_sync(TEXTS * 8), [x.mean(0) - x.max() for x in rows])
    assert embedder.stats().batches == 0


@pytest.mark.parametrize(
    ("contents", "options", "error", "cause"),
    [
        ({"modules": []}, {}, InputError, "does not say how to pool.*`pooling`"),
        ({"modules": [("Pooling", None)]}, {}, InputError, "1_Pooling/config.json"),
        ({}, {"pooling": "average"}, InputError, "pooling must be among"),
        ({}, {"normalize": "no"}, InputError, "normalize"),
        ({"modules": [("Pooling", {"pooling_mode": "sum"})]}, {}, ModelError, "'sum'"),
        ({"modules": [("Pooling", {"pooling_mode_cls_token": "no"})]}, {}, ModelError, "true or"),
        ({"modules": [MEAN, ("LayerNorm", {})]}, {}, UnsupportedError, "LayerNorm"),
        ({"modules": [NORMALIZE, MEAN]}, {}, UnsupportedError, "module 1"),
        ({"modules": [MEAN, ("Dense", {"bias": True})]}, {}, UnsupportedError, "safetensors"),
        (
            {"modules": [MEAN, ("Dense", {"activation_function": "torch.nn.ELU"}, LINEAR)]},
            {},
            UnsupportedError,
            "ELU",
        ),
        (
            {"modules": [MEAN, ("Dense", {"bias": True}, LINEAR)]},
            {"pooling": ["cls", "max"]},
            ModelError,
            "do not fit vectors of 16",
        ),
        ({"config_sentence_transformers": {"default_prompt_name": "x"}}, {}, ModelError, "'x'"),
        ({"model": encoder_model(inputs=", int64[B] task")}, {}, UnsupportedError, "'task'"),
    ],
)
def test_a_folder_that_cannot_be_followed(runtime, tmp_path, contents, options, error, cause):
    with pytest.raises(error, match=cause):
        runtime.load_embedder_sync(write_encoder_folder(tmp_path, **contents), **options)


def test_encoders_and_generators_are_told_apart(runtime, folder, tmp_path):
    decoder = write_folder(tmp_path / "decoder")
    bare = write_encoder_folder(tmp_path / "bare", modules=[])
    assert [holds_encoder(x, None) for x in (folder, bare, decoder)] == [True, True, False]
    with pytest.raises(UnsupportedError, match="no text encoder"):
        runtime.load_embedder_sync(decoder)
    for name, configs in {
        "named": {"config": {"architectures": ["BertModel"]}},
        "generating": {"generation_config": {}},
    }.items():
        (write_folder(tmp_path / name, **configs) / "model.onnx").write_text("unread")
        assert holds_encoder(tmp_path / name, None) == (name == "named")


@pytest.mark.parametrize(
    ("texts", "cause"),
    [
        ("one", "a list of strings"),
        ([1, 2], "text 0: it must be a string or a list"),
        (["a", []], "text 1: it has no tokens"),
        ([[1.0]], "whole number"),
        ([[-1]], "outside"),
        ([[2**70]], "outside"),
        (["\ud800"], "cannot be tokenized"),
        (["a", "x" * (MAX_TOKENS - 1)], "text 1: it has 65 tokens.*at most 64"),
        (["x" * 10**6], "1,000,000 characters"),
        ([[5] * 65], "65 tokens"),
    ],
)
def test_a_bad_text_costs_no_inference(embedder, texts, cause):
    with pytest.raises(InputError, match=cause):
        embedder.embed_sync(texts)
    assert embedder.stats().submitted == 0


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_cut_text_keeps_its_first_and_last_token(runtime, tmp_path, side):
    write_encoder_folder(tmp_path, tokenizer_config={"truncation_side": side})
    text = "0123456789" * 10**5
    kept = text[: MAX_TOKENS - 2] if side == "right" else text[2 - MAX_TOKENS :]
    result = runtime.load_embedder_sync(tmp_path).embed_sync([text, [5] * 99], truncate=True)
    assert_close(result, expected_vectors([kept, [5] * MAX_TOKENS]))
    assert result.token_count == 2 * MAX_TOKENS


def test_many_texts_merge_and_keep_their_order(embedder):
    random = np.random.default_rng(0)
    texts = [[BOS, *random.integers(3, 250, random.integers(40)), EOS] for _ in range(2048)]
    assert_close(embedder.embed_sync(texts), expected_vectors(texts))
    assert 0 < embedder.stats().batches < len(texts) / 2


@pytest.fixture
def held(monkeypatch):
    """Workers stop where they would pool, until the second event is set. They set the first."""
    reached, released, apply = threading.Event(), threading.Event(), Pooling.apply

    def hold(self, output, prompt_length):
        if output.any():
            reached.set()
            assert released.wait(30)
        return apply(self, output, prompt_length)

    monkeypatch.setattr(Pooling, "apply", hold)
    yield reached, released
    released.set()


@pytest.mark.parametrize("end", ["cancel", "unload"])
def test_a_large_call_leaves_room_and_can_be_stopped(runtime, folder, held, end):
    reached, released = held

    async def main():
        embedder = await runtime.load_embedder(folder, queue_size=8)
        large = asyncio.create_task(embedder.embed(["tide"] * 2048))
        await asyncio.to_thread(reached.wait)
        assert embedder.stats().submitted <= 4
        if end == "unload":
            embedder.unload()
            released.set()
            for call in (large, embedder.embed(TEXTS)):
                with pytest.raises(ClosedError):
                    await call
            return
        large.cancel()
        await asyncio.wait([large])
        released.set()
        assert_close(await embedder.embed(TEXTS), expected_vectors(TEXTS))
        assert embedder.stats().submitted <= 4 + len(TEXTS)

    asyncio.run(main())


def test_a_dropped_embedder_lets_go_of_its_model(runtime, folder):
    embedder = runtime.load_embedder_sync(folder)
    embedder.embed_sync(TEXTS)
    gone = threading.Event()
    weakref.finalize(embedder._model, gone.set)
    del embedder
    assert gone.wait(30)
