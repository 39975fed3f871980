"""Generators from end to end, on a tiny decoder whose logits numpy gives."""

import contextlib
import gc
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import anyio
import numpy as np
import pytest

import calrt_async as calrt
from calrt_async.text import pieces
from calrt_async.text.tokenizer import Tokenizer
from tests.support.decoders import (
    CONTEXT,
    VOCABULARY,
    assert_greedy,
    decoder_model,
    library_tokenizer,
    logits_of,
    write_folder,
)
from tests.support.models import parse_model

PROMPT = [5, 60, 7, 200]
TOKENIZER = library_tokenizer()
ENDLESS = {"ignore_eos": True}


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def runtime():
    with calrt.Runtime(threads=2) as runtime:
        yield runtime


@pytest.fixture
def generator(runtime, folder):
    return runtime.load_generator_sync(folder)


def random_prompt(length):
    return np.random.default_rng(length).integers(3, VOCABULARY, length).tolist()


def assert_stopped(generator, answer):
    """The stream is cancelled, no step is left, and nothing of it is there to be reused."""
    assert isinstance(answer.exception(30), calrt.CancelledError)
    assert generator.generate_sync(PROMPT, max_tokens=1).reused_length == 0
    stats = generator.stats()
    assert stats.running + stats.queued == 0


@pytest.mark.anyio
async def test_streams_of_any_lengths_run_together(runtime, folder):
    generator, results = await runtime.load_generator(folder), {}

    async def read(length):
        stream = generator.stream(random_prompt(length), max_tokens=20, **ENDLESS)
        results[length] = [piece async for piece in stream]

    async with anyio.create_task_group() as group:
        for length in (1, 2, 9, 40, 257, 700):
            group.start_soon(read, length)
    for length, got in results.items():
        tokens = [piece.token for piece in got]
        assert_greedy(random_prompt(length), tokens)
        assert "".join(piece.text for piece in got) == TOKENIZER.decode(tokens)
        assert [piece.finish_reason for piece in got] == [None] * 19 + ["length"]


@pytest.mark.anyio
async def test_a_second_turn_starts_from_the_first(generator):
    prompt = TOKENIZER.encode("[user]ab é</s>[assistant]").ids
    first = await generator.generate([{"role": "user", "content": "ab é"}], max_tokens=9, **ENDLESS)
    assert (first.prompt_length, first.reused_length) == (len(prompt), 0)
    assert_greedy(prompt, first.tokens)
    longer = np.array([*prompt, *first.tokens, 8, 9])
    second = await generator.generate(longer, max_tokens=9, **ENDLESS)
    assert second.reused_length == len(prompt) + 8
    assert_greedy(longer, second.tokens)
    other = [*prompt[:7], 8, 9]
    assert_greedy(other, (await generator.generate(other, max_tokens=9, **ENDLESS)).tokens)


def test_a_seed_gives_the_same_answer_alone_and_among_threads(generator):
    def draw(seed):
        options = {"temperature": 2, "top_k": 20, "top_p": 0.95, "seed": seed, **ENDLESS}
        return [piece.token for piece in generator.stream(PROMPT, max_tokens=20, **options)]

    alone = [draw(seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(draw, range(4))) == alone
    assert len({*map(tuple, alone)}) == 4
    logits = logits_of(PROMPT + alone[0][:-1])[len(PROMPT) - 1 :]
    assert all((row > row[token]).sum() < 20 for row, token in zip(logits, alone[0], strict=True))


def test_an_end_token_a_stop_string_or_the_context_ends_an_answer(runtime, generator, tmp_path):
    whole = generator.generate_sync(PROMPT, max_tokens=30, **ENDLESS)
    stop = whole.text[12:15]
    stopped = generator.generate_sync(PROMPT, max_tokens=30, stop=["never", stop], **ENDLESS)
    assert (stopped.text, stopped.finish_reason) == (whole.text.partition(stop)[0], "stop")

    end = whole.tokens[5]
    write_folder(tmp_path, generation_config={"eos_token_id": [end]}, tokenizer_config=None)
    ended = runtime.load_generator_sync(tmp_path).generate_sync(PROMPT)
    assert ended.tokens == whole.tokens[: whole.tokens.index(end) + 1]
    assert (ended.text, ended.finish_reason) == (TOKENIZER.decode(ended.tokens[:-1]), "stop")

    full = generator.generate_sync(random_prompt(CONTEXT - 3), **ENDLESS)
    assert (len(full.tokens), full.finish_reason) == (3, "length")


GENAI_NAMES = {
    "inputs": {"position_ids": "at", "past_key_names": "k%d_key", "past_conv_names": "k%d_value"},
    "outputs": {"present_key_names": "p%d_key", "present_conv_names": "p%d_value"},
}
EXPORTS = {
    "halves": ({"logits": "float16"}, {}),
    "other inputs": (
        {
            "inputs": "int32[S] cache_position, bool[1] use_cache_branch, int64 num_logits_to_keep",
            "at": """later = Cast <to = 6> (use_cache_branch) start = Gather(cache_position, zero)
                counted = Mul(start, later) offset = Sub(cache_position, start)
                narrow = Add(offset, counted) long = Cast <to = 7> (narrow)
                at = Mul(long, num_logits_to_keep)""",
        },
        {},
    ),
    "a state under another name": ({"past": "past_conv.0.", "present": "present_conv.0."}, {}),
    "names from a config": (
        {"inputs": "int32[B, S] at", "at": "", "past": "k0_", "present": "p0_"},
        {"genai_config": {"model": {"decoder": GENAI_NAMES}}},
    ),
}


@pytest.mark.parametrize("export", EXPORTS)
def test_other_kinds_of_export(runtime, tmp_path, export):
    graph, configs = EXPORTS[export]
    generator = runtime.load_generator_sync(
        write_folder(tmp_path, decoder_model(**graph), **configs)
    )
    prompts = [random_prompt(length) for length in (3, 4, 300)]
    streams = [generator.stream(prompt, max_tokens=9, **ENDLESS) for prompt in prompts]
    for prompt, stream in zip(prompts, streams, strict=True):
        assert_greedy(prompt, [piece.token for piece in stream], tolerance=0.02)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (decoder_model(inputs="int64[B, S] position_ids, float[B, 4] pixels"), "inputs 'pixels'"),
        (
            decoder_model(inputs="int64[B, S] position_ids, int64[B, 9] attention_mask"),
            "any length",
        ),
        (parse_model("g (float[2] x) => (float[2] y) { y = Neg(x) }"), "no text decoder"),
        (
            parse_model(
                "g (int64[B, S] input_ids) => (float[B, S, 2] logits)"
                "{ logits = Gather(w, input_ids) }",
                w=np.eye(2, dtype=np.float32),
            ),
            "takes no cache",
        ),
    ],
    ids=range(4),
)
def test_a_model_that_cannot_be_driven_is_refused(runtime, tmp_path, model, cause):
    with pytest.raises(calrt.UnsupportedError, match=cause):
        runtime.load_generator_sync(write_folder(tmp_path, model))


def test_the_absent_extra_is_named(runtime, folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(calrt.UnsupportedError, match=r"calrt-async\[text\]"):
        runtime.load_generator_sync(folder)


def test_bad_arguments_are_refused_by_the_call(generator):
    prompts = [None, b"ab", [], [1.5], [True], [[1]], [-1], [VOCABULARY], [5] * CONTEXT, ["a"]]
    prompts += [[{"role": "user"}], [{"role": "user", "content": "a", "more": object()}]]
    for prompt in prompts:
        with pytest.raises(calrt.InputError):
            generator.stream(prompt)
    for name, values in {
        "max_tokens": [0, 1.5, True],
        "temperature": [-1, np.nan, np.inf, "hot"],
        "top_k": [0, 0.5],
        "top_p": [0, 1.1, np.nan],
        "seed": [-1, "a"],
        "stop": ["", [""], [1], 5, ["a"] * 65],
        "ignore_eos": ["no"],
    }.items():
        for value in values:
            with pytest.raises(calrt.InputError, match=name):
                generator.stream(PROMPT, **{name: value})
    assert generator.stats().submitted == 0


@pytest.mark.parametrize(
    ("text", "cause"),
    [("x" * CONTEXT, "context of 1,024"), ("x" * 10**6, "characters"), ("\ud800", "surrogate")],
    ids=range(3),
)
def test_what_tokenizing_finds_takes_the_place_of_the_first_piece(generator, text, cause):
    with pytest.raises(calrt.InputError, match=cause):
        next(generator.stream(text))


@pytest.mark.anyio
async def test_tokenizing_holds_up_neither_the_loop_nor_other_streams(generator, monkeypatch):
    gate, encode = threading.Event(), Tokenizer.encode
    monkeypatch.setattr(Tokenizer, "encode", lambda *a, **k: gate.wait(30) and encode(*a, **k))
    held = generator.stream("ab", max_tokens=1)
    await generator.generate(PROMPT, max_tokens=1)
    gate.set()
    assert_greedy(TOKENIZER.encode("ab").ids, [piece.token async for piece in held])


@pytest.mark.anyio
@pytest.mark.parametrize("way", ["break", "raise", "cancel", "aclose", "drop"])
async def test_leaving_a_stream_stops_its_work_and_keeps_nothing(generator, way):
    stream = generator.stream(PROMPT, **ENDLESS)
    answer = stream._answer
    await anext(stream)
    if way == "break":
        async for _ in stream:
            break
    elif way == "raise":
        with contextlib.suppress(KeyError):
            async for _ in stream:
                raise KeyError
    elif way == "cancel":
        with anyio.CancelScope() as scope:
            scope.cancel()
            await anext(stream)
    elif way == "aclose":
        await stream.aclose()
    else:
        stream = ()
    assert_stopped(generator, answer)
    assert list(stream) == []


def test_a_timeout_stops_the_work(generator):
    with pytest.raises(TimeoutError):
        generator.generate_sync(PROMPT, timeout=0, **ENDLESS)
    assert generator.generate_sync(PROMPT, max_tokens=1).reused_length == 0


def test_streams_wait_for_memory_and_an_unread_one_holds_up_nobody(runtime, folder, monkeypatch):
    monkeypatch.setattr(pieces, "MAX_UNREAD", 8)
    generator = runtime.load_generator_sync(folder, cache_bytes=256 * 128)  # 256 positions
    prompts = [random_prompt(length) for length in range(50, 56)]
    streams = [generator.stream(prompt, max_tokens=90, **ENDLESS) for prompt in prompts]
    for prompt, stream in reversed([*zip(prompts, streams, strict=True)]):
        tokens = [piece.token for piece in stream]
        assert len(tokens) == 90
        assert_greedy(prompt, tokens)
    with pytest.raises(calrt.InputError, match="cache_bytes"):
        generator.generate_sync(random_prompt(300))


@pytest.mark.parametrize("closing", ["unload", "close", "cancel"])
def test_closing_ends_running_paused_and_waiting_streams(runtime, folder, closing):
    generator = runtime.load_generator_sync(folder, cache_bytes=CONTEXT * 128)
    streams = [generator.stream(random_prompt(n), **ENDLESS) for n in (5, 600, 601)]
    next(streams[0])
    if closing == "unload":
        generator.unload().result(30)
    else:
        runtime.close(cancel=closing == "cancel")
    assert generator.closed
    for stream in streams:
        with pytest.raises(calrt.ClosedError):
            list(stream)
    with pytest.raises(calrt.ClosedError):
        generator.stream(PROMPT)


def test_a_stream_keeps_its_generator_and_nothing_else_does(runtime, folder):
    generator, dropped = runtime.load_generator_sync(folder), threading.Event()
    weakref.finalize(generator._scheduler, dropped.set)
    stream = generator.stream("ab", max_tokens=5, **ENDLESS)
    gc.disable()  # Caches are too large to wait for the collector.
    try:
        del generator
        assert len(list(stream)) == 5
        del stream
        assert dropped.wait(30)
    finally:
        gc.enable()


def test_a_device_that_is_reset_loses_no_stream(runtime, folder, monkeypatch):
    monkeypatch.setattr(pieces, "MAX_UNREAD", 4)
    generator = runtime.load_generator_sync(folder, device="pcie_sim")
    generator.generate_sync(PROMPT, max_tokens=2)
    stream = generator.stream(PROMPT, max_tokens=20, **ENDLESS)
    tokens = [next(stream).token]
    runtime.device("pcie_sim").reset().result(30)
    tokens += [piece.token for piece in stream]
    assert len(tokens) == 20
    assert_greedy(PROMPT, tokens)
