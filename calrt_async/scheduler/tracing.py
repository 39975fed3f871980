"""Traces of requests and their steps, in the Chrome format that Perfetto opens."""

from __future__ import annotations

import itertools
import json
import os
import threading
import time
from collections import deque
from typing import IO, TYPE_CHECKING, Any

if TYPE_CHECKING:
    from calrt_async.planning.plan import StepInfo

MAX_EVENTS = 500_000


class Trace:
    """What `Runtime.trace` has recorded. Past half a million events, the oldest are dropped."""

    def __init__(self) -> None:
        self._origin = time.perf_counter()
        self._process = os.getpid()
        self._events: deque[dict[str, Any]] = deque(maxlen=MAX_EVENTS)
        self._thread_names: dict[int, str] = {}
        self._numbers = itertools.count()

    @property
    def events(self) -> list[dict[str, Any]]:
        """With times in microseconds. `cat` is "request", "slot", "run" or "step"."""
        return list(self._events.copy())

    def _add_step(
        self,
        model: str,
        device: str,
        step: StepInfo,
        start: float,
        end: float,
        *,
        modelled: float | None = None,
    ) -> None:
        work = {"kind": step.kind, "flops": int(step.flops), "bytes": int(step.nbytes)}
        if modelled is not None:
            work["modelled_us"] = float(modelled) * 1e6
        self._add_span(
            "step", step.name or step.kind, start, end, model=model, device=device, **work
        )

    def _add_span(self, category: str, name: str, start: float, end: float, **args: Any) -> None:
        duration = float(end - start) * 1e6
        self._add(ph="X", cat=category, name=name, ts=self._stamp(start), dur=duration, args=args)

    def _add_overlapping(self, category: str, name: str, start: float, **args: Any) -> None:
        """What belongs to no thread is a pair of the format's async events. It ends now."""
        shared = {"cat": category, "name": name, "id": next(self._numbers)}
        self._add(ph="b", ts=self._stamp(start), args=args, **shared)
        self._add(ph="e", ts=self._stamp(time.perf_counter()), **shared)

    def _add(self, **event: Any) -> None:
        thread = threading.get_native_id()
        if thread not in self._thread_names:
            self._thread_names[thread] = threading.current_thread().name
        self._events.append({**event, "pid": self._process, "tid": thread})

    def _stamp(self, moment: float) -> float:
        return float(moment - self._origin) * 1e6

    def _write(self, file: IO[bytes]) -> None:
        naming = {"ph": "M", "name": "thread_name", "pid": self._process}
        names = [
            {**naming, "tid": thread, "args": {"name": name}}
            for thread, name in self._thread_names.copy().items()
        ]
        file.write(json.dumps({"traceEvents": names + self.events}).encode())
