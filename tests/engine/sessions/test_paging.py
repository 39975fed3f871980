import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper

import calrt_async as calrt
from calrt_async.backend import hookimpl
from calrt_async.engine.sessions.paging import Paged
from calrt_async.kernels.pages import POSITIONS
from tests.support.cached_decoders import (
    DEPTH,
    GROUPS,
    PAIRS,
    SPELLINGS,
    WORDS,
    cached_decoder,
    outputs_by_hand,
    token_feeds,
)
from tests.support.stateful import OneWorker

PAGE_BYTES = len(PAIRS) * GROUPS * POSITIONS * DEPTH * 4

every_spelling = pytest.mark.parametrize("spelling", SPELLINGS)


@pytest.fixture(scope="module")
def one():
    one = OneWorker()
    with one.runtime:
        yield one


def assert_close(outputs, expected):
    np.testing.assert_allclose(outputs["logits"], expected["logits"], atol=2e-4)


def assert_follows(session, model, feeds, *, paged=True):
    for feed, expected in zip(feeds, outputs_by_hand(model, feeds), strict=True):
        assert_close(session.infer_sync(feed), expected)
        assert isinstance(session._state.value, Paged) == paged


@every_spelling
@pytest.mark.parametrize("device", ["xg", "pcie_sim", "zynqmp"])
def test_steps_across_pages_give_the_models_answers(one, spelling, device):
    model = cached_decoder(spelling)
    feeds = token_feeds([5, 1, 1, 56, 1, 1, 130, 1])
    session = one.runtime.load_sync(model, device=device).session()
    if device == "zynqmp":  # whose products are of halves
        last = [session.infer_sync(feed) for feed in feeds[:3]][-1]["logits"]
        np.testing.assert_allclose(last, outputs_by_hand(model, feeds[:3])[-1]["logits"], atol=0.1)
    else:
        assert_follows(session, model, feeds)


@every_spelling
def test_sessions_of_any_lengths_run_as_one_batch(one, spelling):
    model = cached_decoder(spelling)
    loaded = one.runtime.load_sync(model)
    stepper = loaded._stepper(None)
    histories = [token_feeds([length, 1, 1, 3], seed=length) for length in (1, 2, 63, 64, 150)]
    states = [stepper.submit(feeds[0], None).result()._state for feeds in histories]
    answers = [outputs_by_hand(model, feeds) for feeds in histories]
    for time in (1, 2, 3):
        results = one.together(stepper, [feeds[time] for feeds in histories], states)
        states = [outputs._state for outputs in results]
        for outputs, expected in zip(results, answers, strict=True):
            assert_close(outputs, expected[time])
    assert loaded.stats().batches == 3


@every_spelling
def test_rows_of_one_session_may_be_padded(one, spelling):
    model, feeds = cached_decoder(spelling), token_feeds([66, 1, 1], rows=2)
    for feed in feeds:  # The two operators expect the padding on opposite sides.
        feed["attention_mask"][1, slice(60, 66) if spelling == "grouped" else slice(6)] = 0
    session = one.runtime.load_sync(model).session()
    session.infer_sync(feeds[0])
    for feed, expected in zip(feeds[1:], outputs_by_hand(model, feeds)[1:], strict=True):
        assert_close(session.infer_sync(feed), expected)
    assert isinstance(session._state.value, Paged)


@every_spelling
@pytest.mark.parametrize("fed", [4, 1])
def test_a_cache_can_be_set_whole_or_in_part(one, spelling, fed):
    model, feeds = cached_decoder(spelling), token_feeds([70, 1, 1])
    rng = np.random.default_rng(1)
    feeds[1] |= {name: rng.standard_normal((1, GROUPS, 70, DEPTH), "f") for name in [*PAIRS][:fed]}
    assert_follows(one.runtime.load_sync(model).session(), model, feeds)


@every_spelling
def test_a_step_that_does_not_fit_is_refused_and_changes_nothing(one, spelling):
    model, feeds = cached_decoder(spelling), token_feeds([5, 2, 1])
    session, expected = one.runtime.load_sync(model).session(), outputs_by_hand(model, feeds)
    session.infer_sync(feeds[0])
    for wrong in (
        {"attention_mask": np.ones((1, 200), np.int64)},
        {"attention_mask": np.ones((2, 7), np.int64), "input_ids": [[1, 2]] * 2},
        {"input_ids": [[1, WORDS]]},
        {"past_key_values.0.key": np.zeros((1, GROUPS, 5, DEPTH + 1), np.float32)},
    ):
        with pytest.raises(calrt.InputError):
            session.infer_sync(feeds[1] | wrong)
    for feed, outputs in zip(feeds[1:], expected[1:], strict=True):
        assert_close(session.infer_sync(feed), outputs)
    assert isinstance(session._state.value, Paged)


def test_other_state_travels_beside_the_pages(one):
    model = cached_decoder(
        "grouped",
        inputs=f", float[B,1,{WORDS}] sum",
        outputs=f", float[B,1,{WORDS}] next",
        ending="""own = MatMul(x2, head) logits = Add(own, sum)
            second = Constant<value_ints=[1]>() next = ReduceMean(logits, second)""",
    )
    loaded, more = one.runtime.load_sync(model), {"sum": "next"}
    stepper, histories = loaded._stepper(PAIRS | more), [token_feeds([n, 1]) for n in (3, 9)]
    states = [stepper.submit(feeds[0], None).result()._state for feeds in histories]
    results = one.together(stepper, [feeds[1] for feeds in histories], states)
    for outputs, feeds in zip(results, histories, strict=True):
        start = {"sum": np.zeros((1, 1, WORDS), np.float32)}
        assert_close(outputs, outputs_by_hand(model, feeds, start, more)[1])
    assert loaded.stats().batches == 1
    assert states[0].prefix(2) is None


def test_a_cache_that_something_else_reads_stays_a_tensor(one):
    ending = 'own = MatMul(x2, head) most = ReduceMax<keepdims=0>("present.0.key")'
    model = cached_decoder("spelt", ending=f"{ending} logits = Add(own, most)")
    assert_follows(one.runtime.load_sync(model).session(), model, token_feeds([3, 1]), paged=False)


def test_memory_follows_the_length_and_the_link_carries_no_cache(one):
    device = one.runtime.device("usb_sim:0")
    model = one.runtime.load_sync(cached_decoder("grouped"), device=device.name)
    loaded, session = device.memory().used, model.session()
    for feed, pages in zip(token_feeds([POSITIONS, 1, 130, 1]), [1, 2, 4, 4], strict=True):
        before = device.simulator.stats()
        outputs = session.infer_sync(feed)
        after = device.simulator.stats()
        assert device.memory().used - loaded == pages * PAGE_BYTES
        assert after.bytes_to_host - before.bytes_to_host == outputs["logits"].nbytes
        assert after.bytes_to_device - before.bytes_to_device == sum(
            x.nbytes for x in feed.values()
        )
    assert model._stepper(None).nbytes(3 * POSITIONS + 1) == 4 * PAGE_BYTES
    session.close()
    assert device.memory().used == loaded


@every_spelling
def test_no_step_changes_a_state_however_they_branch(one, spelling):
    model = cached_decoder(spelling)
    loaded = one.runtime.load_sync(model)
    stepper = loaded._stepper(None)
    branch = st.tuples(st.integers(0, 99), st.integers(0, 70), st.sampled_from([1, 1, 3, 62]))

    @settings(max_examples=8)
    @given(st.lists(branch, min_size=4, max_size=4))
    def check(branches):
        (first,) = token_feeds([POSITIONS - 1])
        known = [(first["input_ids"], stepper.submit(first, None).result()._state)]
        for seed, (choice, dropped, count) in enumerate(branches):
            tokens, state = known[choice % len(known)]
            kept = max(tokens.size - dropped * (choice % 2), 0)
            (feed,) = token_feeds([count], seed=seed, start=kept)
            outputs = stepper.submit(feed, state.prefix(kept)).result()
            tokens = np.hstack([tokens[:, :kept], feed["input_ids"]])
            (whole,) = outputs_by_hand(model, [feed | {"input_ids": tokens}])
            assert_close(outputs, {"logits": whole["logits"][:, kept:]})
            known.append((tokens, outputs._state))

    check()


def test_steps_on_different_branches_run_apart_and_later_together(one):
    branch = "{} = {} () => (float y{}) {{ y{} = Constant<value_float={}>() }}"
    model = cached_decoder(
        "grouped",
        ending=f"""own = MatMul(x2, head) four = Constant<value_int=4>() long = Greater(wide, four)
            factor = If(long) <{branch.format("then_branch", "a", "a", "a", 2.0)},
                {branch.format("else_branch", "b", "b", "b", 3.0)}>
            logits = Mul(own, factor)""",
    )
    loaded = one.runtime.load_sync(model)
    stepper, histories = loaded._stepper(None), [token_feeds([n, 1, 1]) for n in (3, 9)]
    states = [stepper.submit(feeds[0], None).result()._state for feeds in histories]
    for time in (1, 2):
        results = one.together(stepper, [feeds[time] for feeds in histories], states)
        states = [outputs._state for outputs in results]
        for outputs, feeds in zip(results, histories, strict=True):
            assert_close(outputs, outputs_by_hand(model, feeds)[time])
        assert loaded.stats().batches == time - 1


class Onlooker:
    """With it, the core carries the state through `calrt_infer`."""

    @hookimpl(wrapper=True)
    def calrt_infer(self):
        return (yield)


@pytest.mark.parametrize("paged", [True, False])
def test_a_cache_that_slides_gives_the_answers_of_a_whole_one(paged):
    def with_attributes(**attributes):
        model = cached_decoder("grouped")
        for node in model.graph.node:
            if node.op_type == "GroupQueryAttention":
                node.attribute.extend(helper.make_attribute(*x) for x in attributes.items())
        return model

    feeds = token_feeds([5, 1, 30, 1, 1, 70, 1])
    sliding = with_attributes(local_window_size=20, sliding_window_cache=1)
    with calrt.Runtime(plugins=[] if paged else [Onlooker()]) as runtime:
        session = runtime.load_sync(sliding).session()
        assert_follows(session, with_attributes(local_window_size=20), feeds, paged=paged)
