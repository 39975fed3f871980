"""Devices that complete by themselves, through `calrt_submit`."""

import contextvars
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import anyio
import numpy as np
import pytest

import calrt_async as calrt
from calrt_async import backend
from calrt_async.backend import hookimpl
from tests.support.callback_backend import (
    SPLIT,
    CallbackBackend,
    ResidentBackend,
    SplittingBackend,
)
from tests.support.gated_backend import (
    DOUBLE,
    PATIENCE,
    GatedBackend,
    assert_answers,
    tagged,
    until_sync,
)
from tests.support.simulators import assert_dense, dense_model, rows

WHOLE_AND_SPLIT = pytest.mark.parametrize(
    ("kind", "source"),
    [(CallbackBackend, DOUBLE), (SplittingBackend, SPLIT)],
    ids=["whole", "split"],
)


@WHOLE_AND_SPLIT
def test_one_thread_fills_every_slot_and_stays_free(carded, kind, source):
    runtime, card = carded(kind, slots=32)
    model = runtime.load_sync(source, device="card")
    futures = [model.submit(tagged(tag)) for tag in range(40)]
    tickets = card.take(32)
    assert_answers(runtime.load_sync(DOUBLE).submit(tagged(7)).result(PATIENCE), 7)
    assert (model.stats().running, model.stats().queued) == (32, 8)
    for ticket in reversed(tickets):
        ticket.complete()
        assert_answers(futures[ticket.tags[0]].result(PATIENCE), ticket.tags[0])
    card.drain()
    for tag, future in enumerate(futures):
        assert_answers(future.result(PATIENCE), tag)


def test_a_split_model_holds_no_thread_while_a_result_is_held_back():
    class Splitting(GatedBackend):
        calrt_refuse_nodes = SplittingBackend.calrt_refuse_nodes

    paced = Splitting("paced", slots=2)
    paced.actions[-1] = lambda request: setattr(request, "not_before", time.monotonic() + 3600)
    with calrt.Runtime(threads=1, plugins=[paced]) as runtime:
        model = runtime.load_sync(SPLIT, device="paced")
        held = model.submit(tagged(1))
        assert_answers(model.infer_sync(tagged(2), timeout=PATIENCE), 2)
        assert held.cancel()


@pytest.mark.anyio
@WHOLE_AND_SPLIT
async def test_cancelling_frees_the_waiter_at_once_and_the_slot_later(carded, kind, source):
    runtime, card = carded(kind, slots=1)
    model = await runtime.load(source, device="card")
    async with anyio.create_task_group() as group:
        group.start_soon(model.infer, tagged(1))
        ticket = await anyio.to_thread.run_sync(card.take)
        group.cancel_scope.cancel()
    assert ticket.told.is_set() and ticket.request.seat.cancelled
    assert not ticket.future.done()
    behind = model.submit(tagged(2))
    assert model.stats().queued == 1
    ticket.complete()
    card.take().complete()
    assert_answers(await behind, 2)


def test_a_cancellation_after_the_end_reaches_no_callback(carded):
    runtime, card = carded(SplittingBackend)
    model = runtime.load_sync(SPLIT, device="card")
    blocker, started = threading.Event(), threading.Event()
    future, other = model.submit(tagged(1)), model.submit(tagged(2))
    ticket, blocking = card.take(2)
    other.add_done_callback(lambda _: (started.set(), blocker.wait(PATIENCE)))
    blocking.complete()  # whose callback keeps the only worker, so the last part has to wait
    assert started.wait(PATIENCE)
    ticket.complete()
    assert future.cancel()
    blocker.set()
    assert not ticket.told.is_set()


@pytest.mark.parametrize("kind", [CallbackBackend, ResidentBackend], ids=["staged", "in place"])
def test_buffers_stay_until_the_card_lets_go(carded, kind):
    runtime, card = carded(kind)
    model = runtime.load_sync(DOUBLE, device="card")
    inputs = model.input_buffer({"x": (1, 2)})
    outputs = model.output_buffer(inputs, {"y": (1, 2)})
    inputs["x"].write(tagged(3))
    model.submit_buffers(inputs, outputs)
    card.take().complete()
    assert outputs.wait_sync(timeout=PATIENCE).device == "card:0"
    assert outputs["y"].read().tolist() == [[6, 6]]

    cancelled = model.submit_buffers(inputs, outputs)
    ticket = card.take()
    assert cancelled.cancel() and outputs.in_flight
    with pytest.raises(calrt.InputError, match="in flight"):
        inputs["x"].write(tagged(4))
    with pytest.raises(TimeoutError):
        outputs.wait_sync(timeout=0)
    inputs.release()
    assert ticket.device.usage().used == 128
    ticket.complete()
    with pytest.raises(calrt.CancelledError):
        outputs.wait_sync(timeout=PATIENCE)
    assert not outputs.in_flight and ticket.device.usage().used == 64


@WHOLE_AND_SPLIT
@pytest.mark.parametrize(
    ("outcome", "error", "message"),
    [
        (OSError("bus fault"), calrt.DeviceError, "card:0: calrt_submit raised OSError: bus fault"),
        (SystemExit(), calrt.DeviceError, "SystemExit"),
        (MemoryError(), calrt.DeviceMemoryError, "card:0"),
        (calrt.InputError("too dark"), calrt.InputError, "too dark"),
        (None, calrt.DeviceError, "card:0"),
        ([], calrt.DeviceError, "card:0"),
        ([np.zeros((1, 2), np.int8)], calrt.DeviceError, "card:0 returned int8"),
        (["text"], calrt.DeviceError, "card:0 returned str"),
    ],
)
def test_a_bad_outcome_harms_only_its_request(carded, kind, source, outcome, error, message):
    runtime, card = carded(kind)
    model = runtime.load_sync(source, device="card")
    bad, good = model.submit(tagged(1)), model.submit(tagged(2))
    tickets = card.take(2)
    tickets[0].settle(outcome)
    with pytest.raises(error, match=message):
        bad.result(PATIENCE)
    tickets[1].complete()
    assert_answers(good.result(PATIENCE), 2)


def test_a_hook_that_gives_no_future_or_cancels_it_fails_the_request(carded):
    class Careless(CallbackBackend):
        @hookimpl
        def calrt_submit(self, device, configured, request):
            if request.inputs[0].any():
                return [2 * request.inputs[0]]
            future = super().calrt_submit(device, configured, request)
            self.held.clear()
            future.cancel()
            return future

    model = carded(Careless)[0].load_sync(DOUBLE, device="card")
    with pytest.raises(calrt.DeviceError, match="gave list, not a concurrent Future"):
        model.infer_sync(tagged(1))
    with pytest.raises(calrt.DeviceError, match="then cancelled"):
        model.infer_sync(tagged(0))


def test_a_batch_is_one_submission_that_outlives_a_cancelled_member(carded):
    runtime, card = carded()
    model = runtime.load_sync(DOUBLE, device="card", max_batch=3, max_wait=3600)
    futures = [model.submit(tagged(tag)) for tag in range(3)]
    ticket = card.take()
    assert ticket.tags == [0, 1, 2]
    assert futures[1].cancel() and not ticket.told.is_set()
    ticket.complete()
    for tag in (0, 2):
        assert_answers(futures[tag].result(PATIENCE), tag)


@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize("how", ["reset", "reset_configuration", "loss"])
def test_a_future_that_settles_after_a_reset_harms_nothing(carded, how):
    runtime, card = carded(slots=1 + (how == "reset_configuration"))
    model = runtime.load_sync(DOUBLE, device="card")
    stopped = model.submit(tagged(1))
    stuck = card.take()
    if how == "loss":
        card.unplug_briefly("card:0")
        card.take().complete()
        assert_answers(stopped.result(PATIENCE), 1)
    else:
        getattr(runtime.device("card"), how)().result(PATIENCE)
        assert "was reset" in str(stopped.exception(0))
    assert stuck.told.is_set()
    later = model.submit(tagged(2))
    ticket = card.take()
    stuck.settle(calrt.DeviceLostError("stale") if stuck.wiped else [tagged(9)])
    ticket.complete()
    assert_answers(later.result(PATIENCE), 2)
    assert model.ready


def test_unload_and_a_plain_close_wait_for_the_card(carded):
    runtime, card = carded()
    first, second = (runtime.load_sync(DOUBLE, device="card") for _ in range(2))
    futures = [first.submit(tagged(0)), second.submit(tagged(1))]
    tickets = card.take(2)
    unloading = first.unload(cancel=True)
    with ThreadPoolExecutor(1) as thread:
        closing = thread.submit(runtime.close)
        until_sync(lambda: runtime.closed)
        assert not (unloading.done() or closing.done())
        for ticket in tickets:
            ticket.complete()
    assert futures[0].cancelled() and unloading.done()
    assert_answers(futures[1].result(0), 1)
    assert card.events == [("close", "card:0")]


@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize("cancel", [True, False], ids=["by the close", "beforehand"])
def test_a_cancelled_request_that_never_settles_does_not_hang_a_close(carded, cancel):
    runtime, card = carded()
    future = (model := runtime.load_sync(DOUBLE, device="card")).submit(tagged(1))
    ticket = card.take()
    assert cancel or future.cancel()
    runtime.close(cancel=cancel)
    runtime.close()
    assert future.cancelled() and model.closed and not card.events
    ticket.complete()
    until_sync(lambda: card.events == [("close", "card:0")])


def test_a_backend_may_run_plans_on_the_seat_from_its_own_threads():
    class Threaded(CallbackBackend):
        @hookimpl
        def calrt_configure(self, model):
            program = backend.compile_graph(model.graph)
            return backend.ExecutorPool(lambda: backend.Executor(program))

        @hookimpl
        def calrt_release(self):
            pass

        @hookimpl
        def calrt_submit(self, configured, request):
            return threads.submit(configured.run, request.inputs, request.seat)

    with (
        ThreadPoolExecutor(4) as threads,
        calrt.Runtime(threads=1, plugins=[Threaded()]) as runtime,
    ):
        models = [runtime.load_sync(dense_model(), device=name) for name in ("card", "xg")]
        futures = [models[seed % 2].submit(rows(seed, 500)) for seed in range(200)]
        for future in futures[::5]:
            future.cancel()
        for seed, future in enumerate(futures):
            if not future.cancelled():
                assert_dense(future.result(PATIENCE)["y"], rows(seed, 500))


class Wrappers:
    def __init__(self):
        self.seen = []
        self.variable = contextvars.ContextVar("span")

    @hookimpl(wrapper=True)
    def calrt_infer(self, request):
        token = self.variable.set(request)
        try:
            (y,) = yield
        except calrt.DeviceError:
            y = tagged(100)
        self.variable.reset(token)
        return [y + 1]

    @hookimpl(hookwrapper=True, specname="calrt_infer")
    def calrt_infer_in_the_older_style(self):
        self.seen.append(((yield).exception, "infer"))

    @hookimpl(wrapper=True)
    def calrt_submit(self):
        future = yield
        self.seen.append((future.done(), "submit"))
        return future


def test_wrappers_of_either_hook_see_each_request_and_hold_no_thread(carded):
    wrappers = Wrappers()
    runtime, card = carded(plugins=[wrappers])
    model = runtime.load_sync(DOUBLE, device="card")
    futures = [model.submit(tagged(tag)) for tag in (1, 2)]
    tickets = card.take(2)
    until_sync(lambda: len(wrappers.seen) == 2)
    tickets[1].settle(OSError())
    tickets[0].complete()
    assert [future.result(PATIENCE)["y"][0, 0] for future in futures] == [3, 101]
    assert wrappers.seen == [(False, "submit")] * 2 + [(None, "infer")] * 2


def test_a_trace_shows_the_time_on_the_card_apart_from_the_time_on_a_worker(carded):
    runtime, card = carded()
    model = runtime.load_sync(DOUBLE, device="card")
    with runtime.trace() as trace:
        future = model.submit(tagged(1))
        ticket = card.take()
        until_sync(lambda: trace.events)
        ticket.complete()
        timing = future.result(PATIENCE).timing
    (on_worker,) = [event for event in trace.events if event["cat"] == "run"]
    begin, end = [event["ts"] for event in trace.events if event["cat"] == "slot"]
    assert begin == on_worker["ts"] and end > begin + on_worker["dur"]
    assert on_worker["dur"] < timing.compute * 1e6 <= end - begin


@pytest.mark.parametrize("name", ["pcie_sim", "usb_sim"])
def test_the_simulated_cards_complete_by_themselves(name):
    wrappers = Wrappers()
    with calrt.Runtime(threads=1, plugins=[wrappers], options={name: {"watchdog": 99}}) as runtime:
        model = runtime.load_sync(dense_model(), device=name)
        runtime.device(name).simulator.stall(60, times=4)
        stalled = [model.submit(rows(seed)) for seed in range(4)]
        until_sync(lambda: wrappers.seen == [(False, "submit")] * 4)
        stalled[0].cancel()  # which aborts it, and so frees a slot
        assert_dense(model.infer_sync(rows(5), timeout=PATIENCE)["y"] - 1, rows(5))
        model.unload(cancel=True).result(PATIENCE)
