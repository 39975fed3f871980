"""The thread budget: one long-lived worker for each seat of the kernels' team."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from queue import SimpleQueue
from time import perf_counter
from typing import TYPE_CHECKING

from calrt_async.core.cpu_budget import available_cpus
from calrt_async.scheduler import relay

if TYPE_CHECKING:
    from calrt_async.kernels.team import Seat

log = logging.getLogger(__name__)


class Worker:
    __slots__ = ("assisting", "inbox", "invited", "seat")

    def __init__(self, seat: Seat) -> None:
        self.seat = seat
        self.inbox: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self.assisting = False
        """Its seat is in `assist`, or soon will be."""
        self.invited = False
        """A plan has started since `assist` did."""

    def serve(self) -> None:
        inbox = self.inbox
        while (order := inbox.get()) is not None:
            start = perf_counter()
            try:
                order()
            except BaseException:  # such as a done callback's `sys.exit`
                log.exception("an exception reached %s", threading.current_thread().name)
            del order  # It holds the request's tensors, which must not outlast it.
            if perf_counter() - start < relay.SHORT_SECONDS and relay.workers.is_worth_it():
                relay.workers.spin(relay.loops, inbox.empty)
            else:
                relay.loops.give_way()


class WorkerPool:
    """Apart from `start` and `stop`, methods are called with `lock` held."""

    def __init__(self, size: int, lock: threading.Lock) -> None:
        self.size = size
        self.idle: list[Worker] = []
        """Without a request. The last was used last, so its cache is the warmest."""
        self._cpus = available_cpus()
        self._lock = lock
        self._threads: dict[Worker, threading.Thread] = {}
        self.help_wanted = False
        """A plan that is worth sharing may still be running."""
        self._stopped = False
        self._starting = threading.Lock()

    def start(self) -> None:
        """Left until the first load, because the team brings the kernels' imports with it."""
        from calrt_async.kernels.team import Team, load_count_down

        with self._starting:
            if self._threads or self._stopped:
                return
            relay.workers.prepare(load_count_down())
            relay.loops.prepare(load_count_down())
            for index, seat in enumerate(Team(self.size, self._invite).seats):
                worker = Worker(seat)
                name = f"calrt-worker-{index}"
                thread = threading.Thread(target=worker.serve, name=name, daemon=True)
                thread.start()
                self._threads[worker] = thread
                with self._lock:
                    self.idle.append(worker)

    def stop(self) -> None:
        with self._starting:
            self._stopped = True
        for worker in self._threads:
            worker.inbox.put(None)
        for thread in self._threads.values():
            thread.join()

    def choose(self) -> Worker:
        """The idle worker to give a request to: one that sleeps, or else one that now helps."""
        for worker in reversed(self.idle):
            if not worker.assisting:
                return worker
        return self.idle[-1]

    def take(self, worker: Worker) -> None:
        if worker in self.idle:
            self.idle.remove(worker)
        if self.size - len(self.idle) >= self._cpus:
            _stop_spinning()
        if worker.assisting:
            worker.invited = False
            worker.seat.recall()

    def give_back(self, worker: Worker) -> None:
        worker.seat.reset()
        self.idle.append(worker)
        if len(self.idle) == self.size:
            self.help_wanted = False

    def offer_help(self) -> None:
        """Send workers that have just become idle to the plans that are still running."""
        for worker in self.idle:
            self._send_to_assist(worker)

    def _invite(self) -> None:
        _stop_spinning()
        with self._lock:
            self.help_wanted = True
            for worker in self.idle:
                worker.invited = worker.assisting
                self._send_to_assist(worker)

    def _send_to_assist(self, worker: Worker) -> None:
        if not worker.assisting:
            worker.assisting = True
            worker.inbox.put(lambda: self._assist(worker))

    def _assist(self, worker: Worker) -> None:
        while worker.assisting:
            worker.seat.assist()
            with self._lock:
                # An invitation may have come while this thread was waiting for the GIL.
                worker.assisting = worker.invited and self.help_wanted
                worker.invited = False


def _stop_spinning() -> None:
    relay.workers.stand_down()
    relay.loops.stand_down()
