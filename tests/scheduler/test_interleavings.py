"""Random interleavings of everything that can happen to a request."""

import contextlib
import queue
import re
import threading
import time
from collections import Counter
from functools import partial
from unittest import mock

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

import calrt_async as calrt
from calrt_async.scheduler import supervisor
from tests.support.callback_backend import (
    SPLIT,
    CallbackBackend,
    ResidentBackend,
    SplittingBackend,
    Ticket,
)
from tests.support.gated_backend import (
    DOUBLE,
    PATIENCE,
    GatedBackend,
    assert_answers,
    tagged,
    until_sync,
)

DEVICES = st.sampled_from(["gated:0", "gated:1"])
PICKS = st.integers(0, 1000)


def pick(items, index):
    return items[-1 - index % len(items)]


class Interleavings(RuleBasedStateMachine):
    """Rules have no preconditions: what is drawn must not depend on how the threads ran."""

    @initialize(threads=st.integers(1, 3), slots=st.integers(1, 2), brief=st.booleans())
    def open(self, threads, slots, brief):
        self.backend = GatedBackend(count=2, slots=slots, brief=brief)
        self.runtime = calrt.Runtime(threads=threads, plugins=[self.backend], entry_points=False)
        self.models, self.futures, self.chores = [], [], []
        self.settled, self.faulty, self.withdrawn = Counter(), set(), set()
        self.load("gated", 1)
        self.load("gated", 3)

    @rule(device=st.just("gated") | DEVICES, max_batch=st.sampled_from([1, 3]))
    def load(self, device, max_batch):
        options = {
            "queue_size": 6,
            "max_batch": max_batch,
            "max_wait": 0.001,
            "grace_period": 0.005,
        }
        try:
            self.models.append(self.runtime.load_sync(DOUBLE, device=device, **options))
        except calrt.ClosedError:
            assert self.runtime.closed
        except calrt.DeviceLostError:
            assert any(host.lost for host in self.backend.hosts.values())

    @rule(
        index=PICKS,
        kinds=st.lists(st.sampled_from(["plain", "gated", "held", "faulty"]), min_size=1),
        priority=st.integers(0, 2),
    )
    def submit(self, index, kinds, priority):
        model = pick(self.models, index)
        for kind in kinds:
            tag = len(self.futures)
            self.prepare(tag, kind)
            try:
                future = model.submit(tagged(tag), priority=priority)
            except (calrt.QueueFullError, calrt.ClosedError) as error:
                assert model.closed == isinstance(error, calrt.ClosedError)
                self.prepare(tag, "plain")
                return
            future.add_done_callback(lambda _, tag=tag: self.settled.update([tag]))
            self.futures.append(future)

    def prepare(self, tag, kind):
        self.backend.gates.pop(tag, None)
        self.backend.actions.pop(tag, None)
        self.faulty.discard(tag)
        if kind == "gated":
            self.backend.gate(tag)
        elif kind == "held":
            until = time.monotonic() + 0.003
            self.backend.actions[tag] = lambda request: setattr(request, "not_before", until)
        elif kind == "faulty":
            self.faulty.add(tag)
            self.backend.fail(tag, ValueError(f"fault {tag}."))

    @rule(index=PICKS)
    def cancel(self, index):
        if self.futures and (future := pick(self.futures, index)).cancel():
            self.withdrawn.add(future)

    @rule()
    def open_gates(self):
        for gate in self.backend.gates.values():
            gate.open()

    @rule(index=PICKS)
    def infer_blocking(self, index):
        self.open_gates()
        model = pick(self.models, index)
        try:
            assert_answers(model.infer_sync(tagged(-1), timeout=PATIENCE), -1)
        except (calrt.ClosedError, calrt.DeviceLostError):
            assert not model.ready

    @rule(index=PICKS, cancel=st.booleans())
    def unload(self, index, cancel):
        self.chores.append(pick(self.models, index).unload(cancel=cancel))

    @rule(device=DEVICES, lasting=st.booleans())
    def lose(self, device, lasting):
        self.backend.hosts[device].device_lost()
        if not lasting:
            self.backend.hosts[device].device_returned()

    @rule(device=DEVICES)
    def reset(self, device):
        if not self.runtime.closed:
            self.runtime.device(device).reset().result(PATIENCE)

    @rule()
    def close(self):
        if len(self.futures) > 10:
            self.runtime.close(cancel=True)

    def teardown(self):
        if not hasattr(self, "runtime"):
            return
        self.open_gates()
        self.runtime.close()
        for chore in self.chores:
            chore.result(PATIENCE)
        assert self.settled == Counter(range(len(self.futures)))
        for tag, future in enumerate(self.futures):
            error = future.exception(0)
            if error is None:
                assert_answers(future.result(), tag)
                assert tag not in self.faulty
            elif "fault" in str(error):
                assert f"fault {tag}." in str(error)
            elif not future.cancelled():
                assert isinstance(error, calrt.DeviceLostError) or "reset" in str(error)
            assert future.cancelled() or future not in self.withdrawn
        stats = self.runtime.stats()
        assert stats.cancelled == sum(future.cancelled() for future in self.futures)
        assert (stats.running, stats.queued, stats.waiting) == (0, 0, 0)
        assert not self.backend.misuse
        assert not any(self.backend.configured.values())


TestInterleavings = Interleavings.TestCase
TestInterleavings.settings = settings(max_examples=40, stateful_step_count=30)


CARDS = st.sampled_from(["card:0", "card:1"])
KINDS = [(CallbackBackend, DOUBLE), (ResidentBackend, DOUBLE), (SplittingBackend, SPLIT)]


class Completions(RuleBasedStateMachine):
    """The same for cards that complete by themselves: in any order, and from any thread.

    The card notes a slot, input, buffer or model that is reused while it still has the request.
    """

    @initialize(threads=st.integers(1, 2), slots=st.integers(1, 4), kind=st.sampled_from(KINDS))
    def open(self, threads, slots, kind):
        self.patience = mock.patch.object(supervisor, "PATIENCE", 0.005)
        self.patience.start()
        self.card = kind[0](count=2, slots=slots)
        self.runtime = calrt.Runtime(threads=threads, plugins=[self.card], entry_points=False)
        self.models = [
            self.runtime.load_sync(kind[1], device=device, max_batch=batch, grace_period=0.005)
            for device, batch in (("card", 1), ("card", 3), ("card:0", 1))
        ]
        self.futures, self.chores, self.threads, self.buffers = [], [], [], []
        self.settled, self.stored = Counter(), {}

    def follow(self, future):
        tag = len(self.futures)
        future.add_done_callback(lambda _: self.settled.update([tag]))
        self.futures.append(future)

    def let_workers_catch_up(self):
        """Not needed for soundness, but without it few requests would be on the card in time."""
        with contextlib.suppress(queue.Empty):
            while True:
                self.card.arrivals.get(timeout=0.001)

    @rule(index=PICKS, count=st.integers(1, 6))
    def submit(self, index, count):
        with contextlib.suppress(calrt.ClosedError):
            for _ in range(count):
                self.follow(pick(self.models, index).submit(tagged(len(self.futures))))
        self.let_workers_catch_up()

    @rule(index=PICKS, fresh=st.booleans())
    def submit_buffers(self, index, fresh):
        """Buffers are used again as soon as the runtime allows it."""
        tag = len(self.futures)
        with contextlib.suppress(calrt.ClosedError, calrt.DeviceLostError, calrt.InputError):
            if fresh or not self.buffers:
                model = pick(self.models, index)
                inputs = model.input_buffer({"x": (1, 2)})
                self.buffers.append((model, inputs, model.output_buffer(inputs, {"y": (1, 2)})))
            model, inputs, outputs = pick(self.buffers, index)
            inputs["x"].write(tagged(tag))
            self.follow(model.submit_buffers(inputs, outputs))
            self.stored[id(outputs)] = tag, outputs
        self.let_workers_catch_up()

    @rule(index=PICKS)
    def release_buffers(self, index):
        for buffer in pick(self.buffers, index)[1:] if self.buffers else ():
            buffer.release()

    @rule(
        index=PICKS,
        outcome=st.sampled_from(["right", "right", "error", "wrong"]),
        where=st.sampled_from(["here", "a new thread"]),
    )
    def complete(self, index, outcome, where):
        if held := self.card.held[:]:
            ticket = pick(held, index)
            if outcome == "right":
                finish = ticket.complete
            else:
                is_error = outcome == "error" or ticket.out is not None
                finish = partial(ticket.settle, OSError("injected") if is_error else [])
            if where == "here":
                finish()
            else:
                self.threads.append(threading.Thread(target=finish))
                self.threads[-1].start()

    @rule(at_once=st.booleans())
    def complete_within_the_hook(self, at_once):
        self.card.automatic = Ticket.complete if at_once else None

    @rule(index=PICKS)
    def cancel(self, index):
        if self.futures:
            pick(self.futures, index).cancel()

    @rule(index=PICKS, cancel=st.booleans())
    def unload(self, index, cancel):
        if len(self.futures) > 10:
            self.chores.append(pick(self.models, index).unload(cancel=cancel))

    @rule(device=CARDS, how=st.sampled_from(["reset", "reset_configuration", "release", "loss"]))
    def disturb(self, device, how):
        if how == "loss":
            self.card.unplug_briefly(device)
        elif how != "release" or len(self.futures) > 10:
            with contextlib.suppress(calrt.ClosedError):
                self.chores.append(getattr(self.runtime.device(device), how)())

    @rule()
    def close(self):
        if len(self.futures) > 20:
            with mock.patch("calrt_async.api.runtime.PATIENCE", 0.005):
                self.runtime.close(cancel=True)

    def teardown(self):
        if not hasattr(self, "runtime"):
            return
        self.card.drain()
        for each in (*self.futures, *self.chores):
            each.exception(PATIENCE)
        for thread in self.threads:
            thread.join()
        for tag, outputs in self.stored.values():
            if self.futures[tag].exception() is None:
                with contextlib.suppress(calrt.ClosedError, calrt.DeviceLostError):
                    assert_answers({"y": outputs["y"].read()}, tag)
        self.runtime.close()
        self.patience.stop()
        until_sync(lambda: not self.card.configured and len(self.settled) == len(self.futures))
        assert self.settled == Counter(range(len(self.futures)))
        assert [chore.exception() for chore in self.chores] == [None] * len(self.chores)
        for tag, future in enumerate(self.futures):
            if future.exception() is not None:
                expected = "injected|list of 1 outputs|reset|lost"
                assert future.cancelled() or re.search(expected, str(future.exception()))
            elif future.result():
                assert_answers(future.result(), tag)
        stats = self.runtime.stats()
        assert stats.submitted == stats.completed + stats.failed + stats.cancelled
        assert stats.submitted == len(self.futures)
        assert not any(buffer.in_flight for _, *pair in self.buffers for buffer in pair)
        assert not self.card.misuse


TestCompletions = Completions.TestCase
TestCompletions.settings = settings(max_examples=60, stateful_step_count=40)
