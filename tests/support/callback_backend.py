"""A card that completes a request only when a test says so, and notices any early reuse."""

import queue
import threading
from concurrent.futures import Future

import numpy as np

from calrt_async.backend import BackendInfo, DeviceInfo, DeviceMemory, hookimpl
from tests.support.gated_backend import PATIENCE
from tests.support.models import parse_model

SPLIT = parse_model(
    """g (float[N,M] x) => (float[N,M] y) {
        a = Neg(x)  b = Add(a, a)  y = Neg(b)
    }"""
).SerializeToString()
"""Like DOUBLE, with a node for the host on either side of the card's."""


class Ticket:
    """One request on the card."""

    def __init__(self, card, device, configured, request, x, out=None, addresses=()):
        self.card, self.device, self.configured, self.request = card, device, configured, request
        self.x, self.out, self.addresses = x, out, addresses
        self.sent = x.copy()
        self.tags = [abs(int(tag)) for tag in x[:, 0]]
        self.future = Future()
        self.told = threading.Event()
        self.wiped = False
        request.on_cancel(self.told.set)

    def complete(self):
        if not (self.wiped or np.array_equal(self.x, self.sent)):
            self.card.misuse.append("an input changed while the card had it")
        if self.out is not None:
            self.out[...] = 2 * self.sent
        self.settle(None if self.out is not None else [2 * self.sent])

    def settle(self, outcome):
        with self.card.lock:  # as drivers do, which the core must not deadlock on
            if self not in self.card.held:
                return
            self.card.held.remove(self)
            if isinstance(outcome, BaseException):
                self.future.set_exception(outcome)
            else:
                self.future.set_result(outcome)


class CallbackBackend:
    """Runs every model, or every part, as DOUBLE. With `automatic` set it completes at once."""

    def __init__(self, name="card", *, count=1, slots=32):
        self.name, self.count, self.slots = name, count, slots
        self.lock = threading.Lock()
        self.arrivals = queue.SimpleQueue()
        self.held, self.misuse, self.events = [], [], []
        self.hosts, self.configured = {}, set()
        self.automatic = None

    def take(self, count=None):
        """The next ticket, or a list of the next `count`."""
        if count is None:
            return self.arrivals.get(timeout=PATIENCE)
        return [self.take() for _ in range(count)]

    def drain(self, finish=Ticket.complete):
        """From now on, `finish` every ticket."""
        self.automatic = finish
        for ticket in self.held[:]:
            finish(ticket)

    def wipe(self, name):
        """The card has stopped, though it may yet settle what it had."""
        with self.lock:
            for ticket in self.held:
                ticket.wiped |= ticket.device.name == name

    def unplug_briefly(self, name):
        self.wipe(name)
        self.hosts[name].device_lost()
        self.wipe(name)  # for a request that was on its way in
        self.hosts[name].device_returned()

    def _working(self, device):
        return [each for each in self.held[:] if each.device is device and not each.wiped]

    def _accept(self, ticket):
        with self.lock:
            working = self._working(ticket.device)
            if len(working) >= self.slots or ticket.configured not in self.configured:
                self.misuse.append("past the slots, or a released model")
            if any(set(ticket.addresses) & set(other.addresses) for other in working):
                self.misuse.append("a buffer went into two requests")
            ticket.wiped = ticket.told.is_set()  # It does not start what is already cancelled.
            self.held.append(ticket)
        self.arrivals.put(ticket)
        if finish := self.automatic:
            finish(ticket)
        return ticket.future

    @hookimpl
    def calrt_backend(self):
        return BackendInfo(name=self.name, api_version=1)

    @hookimpl
    def calrt_discover(self):
        return [DeviceInfo(name=f"{self.name}:{n}", slots=self.slots) for n in range(self.count)]

    @hookimpl
    def calrt_open(self, info, host):
        self.hosts[info.name] = host
        return DeviceMemory(info.name, 1 << 30)

    @hookimpl
    def calrt_close(self, device):
        self.events.append(("close", device.name))
        if self._working(device):
            self.misuse.append("closed under a request")

    @hookimpl
    def calrt_reset(self, device):
        self.events.append(("reset", device.name))
        self.wipe(device.name)
        device.clear()

    @hookimpl
    def calrt_configure(self):
        self.configured.add(configured := object())
        return configured

    @hookimpl
    def calrt_release(self, device, configured):
        self.configured.remove(configured)
        if any(each.configured is configured for each in self._working(device)):
            self.misuse.append("released a model under a request")

    @hookimpl
    def calrt_allocate(self, device, nbytes):
        return device.allocate(nbytes)

    @hookimpl
    def calrt_free(self, device, address):
        with self.lock:
            if any(address in each.addresses for each in self._working(device)):
                self.misuse.append("freed a buffer under a request")
        device.free(address)

    @hookimpl
    def calrt_copy_to_device(self, device, address, offset, data):
        device.view(address, offset, data.size)[:] = data

    @hookimpl
    def calrt_copy_from_device(self, device, address, offset, out):
        out[:] = device.view(address, offset, out.size)

    @hookimpl
    def calrt_submit(self, device, configured, request):
        return self._accept(Ticket(self, device, configured, request, request.inputs[0]))


class ResidentBackend(CallbackBackend):
    """Works on device buffers in place."""

    @hookimpl
    def calrt_infer_resident(self, device, configured, request, outputs):
        tensors = (request.inputs[0], outputs[0])
        x, out = (np.ndarray(t.shape, t.dtype, device.view(t.address)) for t in tensors)
        addresses = [t.address for t in tensors]
        return self._accept(Ticket(self, device, configured, request, x, out, addresses))


class SplittingBackend(CallbackBackend):
    """Leaves Neg to the host."""

    @hookimpl
    def calrt_refuse_nodes(self, graph):
        return {node: "it only adds" for node in graph.nodes if node.op_type != "Add"}
