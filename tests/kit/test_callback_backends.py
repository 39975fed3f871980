"""The kit passes a card that completes by callback, and fails each break of that hook's rules."""

import itertools
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import pytest

from calrt_async import backend
from calrt_async.backend import BackendInfo, DeviceInfo, hookimpl
from calrt_async.errors import InputError
from calrt_async.kit import BackendConformance, probe
from tests.kit.running import FAILURE, SkippedError, run_kit_test


class Card:
    """A device that takes `latency` over each request, with the one quirk that it is given."""

    def __init__(self, quirk=None, *, latency=0.02, slots=32):
        self.quirk, self.latency, self.slots = quirk, latency, slots
        self.lock = threading.Lock()
        self.ring, self.turns = {}, itertools.count()

    @hookimpl
    def calrt_backend(self):
        return BackendInfo(name="card", api_version=1)

    @hookimpl
    def calrt_discover(self, settings):
        if settings:
            raise InputError(f"no settings {list(settings)}")
        return [DeviceInfo(name="card:0", slots=self.slots)]

    @hookimpl
    def calrt_open(self, info):
        engines = ThreadPoolExecutor(1 if self.quirk == "has one engine" else self.slots)
        return backend.DeviceMemory(info.name, 1 << 28), engines

    @hookimpl
    def calrt_close(self, device):
        device[1].shutdown()

    @hookimpl
    def calrt_configure(self, model):
        return backend.compile_graph(model.graph)

    def compute(self, program, inputs):
        return backend.Executor(program).run(inputs, backend.Seat())

    def work(self, program, inputs):
        with self.lock if self.quirk == "has a lock" else threading.Lock():
            time.sleep(self.latency)
            return self.compute(program, inputs)


class BlockingCard(Card):
    @hookimpl
    def calrt_infer(self, configured, request):
        return self.work(configured, request.inputs)


class CallbackCard(Card):
    @hookimpl
    def calrt_allocate(self, device, nbytes):
        return device[0].allocate(nbytes)

    @hookimpl
    def calrt_free(self, device, address):
        device[0].free(address)

    @hookimpl
    def calrt_copy_to_device(self, device, address, offset, data):
        device[0].view(address, offset, data.size)[:] = data

    @hookimpl
    def calrt_copy_from_device(self, device, address, offset, out):
        out[:] = device[0].view(address, offset, out.size)

    @hookimpl
    def calrt_output_types(self, configured, inputs):
        return configured.measure(inputs).outputs

    @hookimpl
    def calrt_infer_resident(self, device, configured, request, outputs):
        def views(tensors):
            return [np.ndarray(x.shape, x.dtype, device[0].view(x.address)) for x in tensors]

        def run(inputs, targets):
            for target, y in zip(targets, self.work(configured, inputs), strict=True):
                target[...] = y

        running = device[1].submit(run, views(request.inputs), views(outputs))
        if self.quirk != "lets go of a cancelled request too soon":
            return running
        future = Future()
        request.on_cancel(future.cancel)
        running.add_done_callback(lambda _: future.cancelled() or future.set_result(None))
        return future

    @hookimpl
    def calrt_submit(self, device, configured, request):
        future = Future()
        if self.quirk == "waits for its turn in submit":
            self.lock.acquire()
            future.add_done_callback(lambda _: self.lock.release())
        running = device[1].submit(self.complete, future, configured, request, request.inputs)
        match self.quirk:
            case "waits in submit":
                running.result()
            case "forgets what it takes off its queue":
                request.on_cancel(running.cancel)
            case "cancels what it takes off its queue":
                request.on_cancel(lambda: running.cancel() and future.cancel())
        return future

    def complete(self, future, program, request, inputs):
        try:
            outputs = self.work(program, inputs)
        except Exception as error:
            future.set_exception(error)
            return
        match self.quirk:
            case "drops cancelled requests" if request.seat.cancelled:
                pass
            case "has a ring of output buffers":
                reused = self.ring.setdefault(next(self.turns) % (2 * self.slots), outputs[0])
                reused[...] = outputs[0]
                future.set_result([reused])
            case "settles before it has written":
                unwritten = np.zeros_like(outputs[0])
                future.set_result([unwritten])
                time.sleep(self.latency / 4)
                unwritten[...] = outputs[0]
            case "changes inputs after it has settled":
                future.set_result(outputs)
                time.sleep(self.latency / 4)
                inputs[0].fill(0)
            case _:
                future.set_result(outputs)


class NarrowCard(CallbackCard):
    """It runs two requests at once, so that the others wait in its own queue."""

    @hookimpl
    def calrt_open(self, info):
        return backend.DeviceMemory(info.name, 1 << 28), ThreadPoolExecutor(2)


class TestCardWithADeepQueue(BackendConformance):
    backend = "card"
    plugins = (CallbackCard(latency=0.05),)


OVERLAP = "overlap_of_declared_slots_is_real"
PROMPT = "overlap_needs_no_thread_to_wait_in_submit"
SETTLES = "cancellation_still_settles_the_backends_future"
OUTPUTS = "lifetime_of_outputs_passes_later_requests"
INPUTS = "lifetime_of_inputs_leaves_them_unchanged"
BUFFERS = "lifetime_of_buffers_ends_with_a_cancelled_requests_future"


@pytest.mark.parametrize(
    ("quirk", "test", "message"),
    [
        ("has a lock", OVERLAP, "serialises its slots: one request takes"),
        ("has one engine", OVERLAP, "serialises its slots: one request takes"),
        ("waits for its turn in submit", OVERLAP, "serialises its slots: one request takes"),
        ("waits in submit", PROMPT, "held its thread"),
        ("has a ring of output buffers", OUTPUTS, "overwritten"),
        ("settles before it has written", OUTPUTS, "overwritten|wrong answer"),
        ("changes inputs after it has settled", INPUTS, "changed its inputs"),
        ("lets go of a cancelled request too soon", BUFFERS, "wrote to a buffer"),
    ],
)
def test_the_kit_fails_a_card_that(quirk, test, message):
    with pytest.raises(FAILURE, match=message):
        run_kit_test(test, CallbackCard(quirk, latency=0.04))


@pytest.mark.parametrize(
    "quirk", ["drops cancelled requests", "forgets what it takes off its queue"]
)
def test_the_kit_fails_without_hanging_a_card_that(quirk, monkeypatch):
    run_kit_test(SETTLES, NarrowCard("cancels what it takes off its queue"))
    monkeypatch.setattr(probe, "SETTLING_PATIENCE", 0.5)
    with pytest.raises(FAILURE, match="never settled"):
        run_kit_test(SETTLES, NarrowCard(quirk))


@pytest.mark.parametrize(
    ("card", "quirk", "latency"),
    [
        (BlockingCard, "has a lock", 0.04),
        (BlockingCard, "has a lock", 0),
        (CallbackCard, "has one engine", 0),
    ],
)
def test_overlap_is_judged_for_either_hook_and_for_host_arithmetic(card, quirk, latency):
    run_kit_test(OVERLAP, card(latency=latency, slots=2))
    with pytest.raises(FAILURE, match="serialises its slots"):
        run_kit_test(OVERLAP, card(quirk, latency=latency, slots=2))


def test_one_slot_promises_no_overlap():
    with pytest.raises(SkippedError, match="slots=1"):
        run_kit_test(OVERLAP, CallbackCard("has one engine", slots=1))
