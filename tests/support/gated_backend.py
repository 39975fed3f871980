"""A backend whose requests stop at gates that a test opens, so that tests need no sleeps."""

import threading
import time
from collections import defaultdict
from contextlib import nullcontext
from types import SimpleNamespace

import anyio
import numpy as np

from calrt_async.backend import BackendInfo, DeviceInfo, Seat, hookimpl
from tests.support.models import parse_model

DOUBLE = parse_model("g (float[N,M] x) => (float[N,M] y) { y = Add(x, x) }").SerializeToString()
PATIENCE = 30


def tagged(tag, rows=1, columns=2):
    """An input for DOUBLE that the backend, and the test, can tell from the others."""
    return np.full((rows, columns), tag, np.float32)


def assert_answers(outputs, tag, rows=1, columns=2):
    np.testing.assert_array_equal(outputs["y"], tagged(2 * tag, rows, columns), strict=True)


async def until(condition):
    with anyio.fail_after(PATIENCE):
        while not condition():
            await anyio.sleep(0.001)


def until_sync(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


class Gate:
    def __init__(self, *, stubborn):
        self.stubborn = stubborn
        self.reached = threading.Event()
        self._opened = threading.Event()

    def open(self):
        self._opened.set()

    def wait_reached(self):
        assert self.reached.wait(PATIENCE)

    def pass_through(self, request):
        with nullcontext() if self.stubborn else request.on_cancel(self.open):
            self.reached.set()
            assert self._opened.wait(PATIENCE)
        request.seat.raise_if_cancelled()


class GatedBackend:
    """Runs every model as DOUBLE, and records what it was asked to do."""

    def __init__(self, name="gated", *, count=1, slots=1, brief=False):
        self.name, self.count, self.slots, self.brief = name, count, slots, brief
        self.hosts = {}
        self.gates = {}
        self.actions = {}  # by tag: called with the request; a result replaces the answer
        self.runs = []  # the tags of each call's rows
        self.finished = []
        self.threads = []
        self.configured = defaultdict(set)
        self.configurations = self.brief_calls = 0
        self.events = []
        self.misuse = []
        self._running = defaultdict(list)

    @property
    def started(self):
        return [tag for run in self.runs for tag in run]

    def gate(self, tag, *, stubborn=False):
        """Stop requests with this tag. A stubborn one stays stopped when it is cancelled."""
        self.gates[tag] = Gate(stubborn=stubborn)
        return self.gates[tag]

    def fail(self, tag, error):
        def action(request):
            raise error

        self.actions[tag] = action

    @hookimpl
    def calrt_backend(self):
        return BackendInfo(name=self.name, api_version=1)

    @hookimpl
    def calrt_discover(self):
        return [
            DeviceInfo(name=f"{self.name}:{index}", slots=self.slots, path=f"/dev/gated{index}")
            for index in range(self.count)
        ]

    @hookimpl
    def calrt_open(self, info, host):
        self.hosts[info.name] = host
        return info.name

    @hookimpl
    def calrt_close(self, device):
        self._note("close", device)

    @hookimpl
    def calrt_reset(self, device):
        self._note("reset", device)

    @hookimpl
    def calrt_configure(self, device):
        configured = object()
        self.configured[device].add(configured)
        self.configurations += 1
        return configured

    @hookimpl
    def calrt_release(self, device, configured):
        if configured in self._running[device] or configured not in self.configured[device]:
            self.misuse.append("released while running, or twice")
        self.configured[device].discard(configured)

    @hookimpl
    def calrt_infer_brief(self, configured, inputs):
        self.brief_calls += 1
        if not any(configured in models for models in self.configured.values()):
            self.misuse.append("ran a released model")
        return self._infer(SimpleNamespace(inputs=inputs, seat=Seat())) if self.brief else None

    @hookimpl
    def calrt_infer(self, device, configured, request):
        running = self._running[device]
        running.append(configured)
        try:
            if configured not in self.configured[device] or len(running) > (self.slots or 99):
                self.misuse.append("ran a released model, or past the slots")
            return self._infer(request)
        finally:
            running.remove(configured)

    def _infer(self, request):
        (x,) = request.inputs
        tags = [int(tag) for tag in x[:, 0]]
        self.runs.append(tags)
        self.threads.append(threading.current_thread())
        for tag in tags:
            if gate := self.gates.get(tag):
                gate.pass_through(request)
            if tag in self.actions and (result := self.actions[tag](request)) is not None:
                return result
        self.finished += tags
        return [x + x]

    def _note(self, event, device):
        self.events.append((event, device))
        if self._running[device] or self.configured[device]:
            self.misuse.append(f"{event} with a model or a request left")
