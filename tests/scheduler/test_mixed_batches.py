"""`max_batch` on requests of unequal lengths."""

import json
import threading

import numpy as np
import pytest

import calrt_async as calrt
from calrt_async.backend import hookimpl
from calrt_async.scheduler.batching import MOST_POSITIONS
from tests.support.encoders import WORDS, assert_as_alone, encoder, sentence
from tests.support.models import parse_model

FOR_EVER = 3600
PATIENCE = 60
ENCODER = encoder()


class Onlooker:
    """Notes the shapes of each batch, and can hold mixed ones back."""

    def __init__(self):
        self.batches, self.reached, self.may_go = [], threading.Event(), threading.Event()
        self.may_go.set()

    @hookimpl(wrapper=True)
    def calrt_infer(self, request):
        self.batches.append(request.inputs[0].shape)
        return (yield)

    @hookimpl(wrapper=True)
    def calrt_step(self, steps):
        self.batches.append([step.inputs["ids"].shape for step in steps])
        self.reached.set()
        assert self.may_go.wait(PATIENCE)
        return (yield)


@pytest.fixture
def onlooker():
    return Onlooker()


@pytest.fixture
def runtime(onlooker):
    with calrt.Runtime(threads=1, plugins=[onlooker]) as runtime:
        yield runtime
        onlooker.may_go.set()


def assert_all_answered(model, feeds, graph=ENCODER):
    for feed, future in [(feed, model.submit(feed)) for feed in feeds]:
        assert_as_alone(graph, feed, future.result(PATIENCE))


@pytest.mark.parametrize("device", ["xg", "emu", "pcie_sim:0", "usb_sim:0"])
def test_unequal_lengths_merge(device):
    with calrt.Runtime(threads=1) as runtime:
        model = runtime.load_sync(ENCODER, device=device, max_batch=5, max_wait=FOR_EVER)
        for lengths in (3, 7, 12), (60, 2, 30):
            assert_all_answered(model, [*map(sentence, lengths), sentence(4, rows=2)])
        stats = model.stats()
        assert (stats.batches, stats.completed, stats.failed) == (2, 8, 0)


def test_many_of_one_length_are_joined_within_a_mixed_batch(runtime, onlooker):
    model = runtime.load_sync(ENCODER, max_batch=7, max_wait=FOR_EVER)
    feeds = [*map(sentence, (5, 3, 5, 3, 5, 9, 5))]
    for index, feed in enumerate(feeds):
        feed["ids"][0, 0] = index
    assert_all_answered(model, feeds)
    assert onlooker.batches == [[(4, 5), (1, 3), (1, 3), (1, 9)]]


def test_the_first_in_line_takes_its_equals_if_they_fill_a_batch(runtime, onlooker):
    model = runtime.load_sync(ENCODER, max_batch=2, max_wait=FOR_EVER)
    onlooker.may_go.clear()
    futures = [model.submit(sentence(length)) for length in (2, 3, 4, 5, 6, 4)]
    onlooker.may_go.set()
    for future in futures:
        future.result(PATIENCE)
    assert onlooker.batches == [[(1, 2), (1, 3)], (2, 4), [(1, 5), (1, 6)]]


def test_a_long_request_does_not_hold_up_a_batch_of_short_ones(runtime, onlooker):
    model = runtime.load_sync(ENCODER, max_batch=2, max_wait=FOR_EVER)
    long = MOST_POSITIONS + 1
    assert_all_answered(model, [*map(sentence, (3, long, 4, long))])
    assert onlooker.batches == [[(1, 3), (1, 4)], (2, long)]


def test_a_large_batch_is_shared_among_free_workers(onlooker):
    with calrt.Runtime(threads=2, plugins=[onlooker]) as runtime:
        model = runtime.load_sync(ENCODER, max_batch=4, max_wait=FOR_EVER)
        assert_all_answered(model, [*map(sentence, (150, 151, 152, 153))])
    assert sorted(onlooker.batches) == [[(1, 150), (1, 151)], [(1, 152), (1, 153)]]


@pytest.mark.parametrize("fault", [{"ids": np.full((1, 4), WORDS)}, {"mask": np.ones((1, 3), int)}])
def test_a_bad_request_fails_alone_and_later_ones_still_merge(runtime, fault):
    unlabelled = encoder()
    unlabelled.graph.input[1].type.tensor_type.shape.dim[1].dim_param = "other"
    model = runtime.load_sync(unlabelled, max_batch=3, max_wait=FOR_EVER)
    bad = model.submit(sentence(4) | fault)
    assert_all_answered(model, [sentence(3), sentence(7)])
    with pytest.raises(calrt.InputError):
        bad.result(PATIENCE)
    assert_all_answered(model, [*map(sentence, (3, 4, 7))])
    stats = model.stats()
    assert (stats.batches, stats.completed, stats.failed) == (1, 5, 1)


def test_a_cancelled_member_leaves_the_others_running(runtime, onlooker):
    model = runtime.load_sync(ENCODER, max_batch=2, max_wait=FOR_EVER)
    onlooker.may_go.clear()
    doomed, other = model.submit(sentence(3)), model.submit(sentence(6))
    assert onlooker.reached.wait(PATIENCE)
    assert doomed.cancel()
    onlooker.may_go.set()
    assert_as_alone(ENCODER, sentence(6), other.result(PATIENCE))
    assert (model.stats().cancelled, model.stats().completed) == (1, 1)


def test_a_trace_shows_the_batch_and_its_steps(runtime, tmp_path):
    model = runtime.load_sync(ENCODER, max_batch=2, max_wait=FOR_EVER)
    with runtime.trace(tmp_path / "trace.json"):
        assert_all_answered(model, [sentence(3), sentence(6)])
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [event["args"]["requests"] for event in events if event.get("cat") == "run"] == [2]
    assert sum("attention" in str(event) for event in events) == 2


def test_a_model_with_nothing_to_share_goes_back_to_equal_shapes(runtime, onlooker):
    graph = parse_model("g (float[N,T] ids) => (float[N,T] y) { y = Softmax(ids) }")
    model = runtime.load_sync(graph, max_batch=2, max_wait=FOR_EVER)
    feeds = [{"ids": sentence(n)["ids"].astype(np.float32)} for n in (3, 5, 3, 5) * 2]
    assert_all_answered(model, feeds, graph)
    assert onlooker.batches == [[(1, 3), (1, 5)], (2, 3), (2, 5), (2, 3), (2, 5)]
    assert (model.stats().batches, model.stats().failed) == (4, 0)
