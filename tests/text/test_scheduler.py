"""The token scheduler over a decoder whose steps end when the test says so.

A state is the tokens that it has seen and takes a byte for each. The next token is a hash of them.
"""

import weakref
import zlib
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from calrt_async import DeviceError, Future, InputError
from calrt_async.text import cache, pieces, scheduler
from calrt_async.text.chunking import Chunking
from calrt_async.text.generation import Generation
from calrt_async.text.pieces import Outbox
from calrt_async.text.scheduler import PROMPT_BUDGET, SHARED_CHUNK, TokenScheduler
from calrt_async.text.settings import Settings

VOCABULARY = 50


def next_token(tokens):
    return zlib.crc32(bytes(tokens)) % VOCABULARY


def answer_to(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(next_token(tokens))
    return tokens[len(prompt) :]


class State:
    def __init__(self, bench, tokens):
        self.bench, self.tokens = bench, tokens
        bench.states.add(self)

    def prefix(self, length):
        return State(self.bench, self.tokens[:length]) if self.bench.can_cut else None


class Bench:
    """Both the decoder and its scheduler's caller."""

    chunking = Chunking()

    def __init__(self, limit=1 << 30, *, can_cut=True):
        self.can_cut, self.steps, self.fed, self.count = can_cut, [], 0, 0
        self.states = weakref.WeakSet()
        self.scheduler = TokenScheduler(self, limit)
        self.scheduler._chores = SimpleNamespace(start=lambda chore: chore())

    def nbytes(self, positions):
        return positions

    def step(self, tokens, past, state):
        assert past == (len(state.tokens) if state else 0)
        step = SimpleNamespace(tokens=tokens, state=state, future=Future(lambda: True))
        step.future._listen(None, lambda: self.steps.remove(step))
        self.steps.append(step)
        return step.future

    def batch_of(self, outputs):
        return outputs.batch

    def last_logits(self, outputs):
        return np.arange(VOCABULARY) == next_token(outputs._state.tokens)

    def start(self, prompt, max_tokens, outbox=None):
        self.count += 1
        generation = Generation(self.count, Settings(max_tokens=max_tokens), outbox)
        silence = SimpleNamespace(add=lambda token, last: "", stopped=False)
        generation.begin(list(prompt), silence, (), None)
        self.scheduler.add(generation)
        return generation

    def end_step(self, index=0, batch=None):
        step = self.steps[index]
        self.fed += len(step.tokens)
        seen = step.state.tokens if step.state else []
        step.state = None
        state = State(self, seen + step.tokens)
        step.future._succeed(SimpleNamespace(_state=state, batch=batch or (object(), 1)))

    def run(self):
        while self.steps:
            self.end_step()

    def read(self, generation):
        piece = generation.outbox.pieces.popleft()
        if generation.outbox.has_room_again():
            self.scheduler.resume(generation)
        return piece.token

    @property
    def held(self):
        return sum(len(state.tokens) for state in self.states)


def test_decoding_alternates_with_the_chunks_of_a_long_prompt():
    bench = Bench()
    bench.start([1], 100)
    long, sizes = bench.start([2] * 1000, 1), []
    while not long.answer.done():
        sizes.append(len(bench.steps[0].tokens))
        bench.end_step()
    assert sizes == [1, SHARED_CHUNK] * (1000 // SHARED_CHUNK) + [1, 1000 % SHARED_CHUNK]
    assert long.answer.result().tokens == answer_to([2] * 1000, 1)


def test_short_prompts_go_together_and_pass_a_long_one():
    bench = Bench()
    long = bench.start([1] * 2000, 1)
    short = [bench.start([2 + index] * 16, 1) for index in range(8)]
    bench.end_step()
    assert [len(step.tokens) for step in bench.steps] == [16] * 8 + [SHARED_CHUNK]
    for _ in short:
        bench.end_step()
    assert all(each.answer.done() for each in short) and not long.answer.done()


@pytest.mark.parametrize(("can_cut", "reused"), [(True, 25), (False, 0)])
def test_a_prompt_starts_from_the_longest_prefix_that_is_kept(can_cut, reused):
    bench, first = Bench(can_cut=can_cut), list(range(30))
    for prompt in (first, [*first[:10], 49]):
        bench.start(prompt, 5)
        bench.run()
    for prompt, expected in [
        ([*first[:25], 49, 49], reused),
        ([*first, *answer_to(first, 5), 7, 8], 34),
    ]:
        bench.fed, generation = 0, bench.start(prompt, 1)
        bench.run()
        answer = generation.answer.result()
        assert (answer.tokens, answer.reused_length) == (answer_to(prompt, 1), expected)
        assert bench.fed == len(prompt) - expected


@pytest.mark.parametrize("size", [2, 3])
def test_readers_wake_when_their_batch_has_gone_on_or_else_with_the_next(size):
    bench, batch = Bench(), (object(), size)
    news = [bench.start([token], 9, Outbox()).outbox.news for token in (1, 2)]
    bench.end_step(batch=batch)
    assert not news[0].done()
    bench.end_step(batch=batch)
    assert len(bench.steps) == 2
    assert [each.done() for each in news] == [size == 2] * 2
    bench.end_step(batch=(object(), 2))
    assert all(each.done() for each in news)


def test_only_so_many_answers_are_kept_and_one_for_each_chat():
    bench, chat = Bench(), [1]
    for _ in range(5):
        bench.start(chat, 1)
        chat += [*answer_to(chat, 1), 2]
        bench.run()
    assert len(bench.states) == 1
    for index in range(40):
        bench.start([5 + index], 2)
        bench.run()
    assert len(bench.states) == cache.KEPT_ANSWERS


def test_a_cancelled_stream_stops_its_step_and_keeps_nothing():
    bench = Bench()
    generation = bench.start([1, 2, 3], 10)
    bench.end_step()
    step = bench.steps[0].future
    generation.answer.cancel()
    assert step.cancelled() and not bench.steps and not bench.states


def test_a_slow_reader_pauses_its_stream_and_gives_way_to_others():
    bench = Bench(limit=400)
    slow = bench.start([1], 300, Outbox())
    bench.run()
    assert len(slow.outbox.pieces) == pieces.MAX_UNREAD
    other = bench.start([2] * 300, 50)
    bench.run()
    assert other.answer.result().tokens == answer_to([2] * 300, 50)
    tokens = []
    while slow.outbox.pieces:
        tokens.append(bench.read(slow))
        bench.run()
    assert tokens == answer_to([1], 300)


def test_a_paused_stream_goes_on_from_its_state():
    bench = Bench(can_cut=False)
    slow = bench.start([1], 600, Outbox())
    bench.run()
    while slow.outbox.pieces:
        bench.read(slow)
        bench.run()
    assert bench.fed == 600


def test_a_stream_that_can_never_fit_fails_alone():
    bench = Bench(limit=100)
    at_once, later, fine = bench.start([1] * 101, 1), bench.start([2], 200), bench.start([3], 90)
    bench.run()
    for generation in (at_once, later):
        with pytest.raises(InputError, match=r"101 tokens.*cache_bytes is 100"):
            generation.answer.result()
    assert fine.answer.result().tokens == answer_to([3], 90)


def test_a_failed_step_is_made_again_from_the_tokens_but_only_once():
    bench = Bench()
    saved, lost = bench.start([1, 2], 4), DeviceError("it was reset")
    bench.end_step()
    bench.steps[0].future._fail(lost)
    assert bench.steps[0].state is None
    bench.run()
    assert saved.answer.result().tokens == answer_to([1, 2], 4)
    failing = bench.start([1, 2], 4)
    for _ in range(2):
        bench.steps[0].future._fail(lost)
    assert failing.answer.exception() is lost and not bench.steps


@settings(max_examples=60)
@given(data=st.data(), limit=st.integers(60, 400), can_cut=st.booleans())
def test_any_interleaving_ends_with_the_right_answers_within_the_limits(data, limit, can_cut):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pieces, "MAX_UNREAD", 4)
        patch.setattr(scheduler, "MAX_RUNNING", 4)
        patch.setattr(scheduler, "_HEADROOM", 2)
        bench, streams = Bench(limit, can_cut=can_cut), {}

        def readable():
            return [each for each in streams if each.outbox.pieces]

        for action in data.draw(st.lists(st.sampled_from("ssseeeeeeerrrc"), min_size=30)):
            if action == "s":
                prompt = [0] * data.draw(st.integers(0, 30)) + [data.draw(st.integers(1, 3))]
                count = data.draw(st.integers(1, 29))
                streams[bench.start(prompt, count, Outbox())] = answer_to(prompt, count), []
            elif action == "e" and bench.steps:
                batch = object(), data.draw(st.integers(0, 3))
                bench.end_step(data.draw(st.integers(0, len(bench.steps) - 1)), batch)
            elif action == "r" and readable():
                generation = data.draw(st.sampled_from(readable()))
                streams[generation][1].append(bench.read(generation))
            elif action == "c" and streams:
                data.draw(st.sampled_from(list(streams))).answer.cancel()
            assert bench.held <= limit and len(bench.steps) <= 4
            assert sum(n for step in bench.steps if (n := len(step.tokens)) > 1) <= PROMPT_BUDGET
            assert all(len(each.outbox.pieces) <= 4 for each in streams)
        while bench.steps or readable():
            bench.run()
            assert bench.held <= limit
            for generation in readable():
                streams[generation][1].append(bench.read(generation))
    for generation, (expected, read) in streams.items():
        assert generation.answer.done()
        assert read == (expected[: len(read)] if generation.answer.cancelled() else expected)
    bench.scheduler.drop_spares()
    assert not bench.states
