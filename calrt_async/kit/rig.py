"""What the kit's tests work with: a device under observation, and ways to judge it."""

from __future__ import annotations

import gc
import time
import tracemalloc
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pytest

from calrt_async.errors import UnsupportedError
from calrt_async.kit.cases import CASES, EXTENT, LONG_CASES, Case

if TYPE_CHECKING:
    from calrt_async import Model, Runtime
    from calrt_async.kit.probe import Probe

TOLERANCES = {"float32": 1e-4, "float16": 1e-2, "int8": 6e-2}
"""By `DeviceInfo.precision`: the largest error, as a share of the largest expected value."""

PATIENCE = 120.0
"""Seconds after which a wait counts as a hang. A first request may have kernels to compile."""

THREADS = 2
_MOST_SLOTS = 256  # so that twice as many requests fit a model's queue
_LONG_RUN_SECONDS = 0.1


class Rig:
    """One device of the backend under test, in a runtime of its own."""

    def __init__(self, runtime: Runtime, device: str, probe: Probe) -> None:
        self.runtime = runtime
        self.device = runtime.device(device)
        self.probe = probe
        self.slots = min(self.device.info.slots or THREADS, _MOST_SLOTS)

    def load(self, case: Case, extent: int | None = EXTENT) -> Model:
        """Load with no fallback to the host, whose answers say nothing about the backend."""
        return self.runtime.load_sync(case.model(extent), device=self.device.name, strict=True)

    def load_first(self, cases: Iterable[Case]) -> tuple[Case, Model]:
        """The first of `cases` that the device runs, or else `UnsupportedError`."""
        reasons = []
        for case in cases:
            try:
                return case, self.load(case)
            except UnsupportedError as error:
                reasons.append(f"{case.name}: {error}")
        raise UnsupportedError("; ".join(reasons))

    def load_any(self) -> tuple[Case, Model]:
        """A model for tests that do not care which. Refusing them all is no way to pass."""
        try:
            return self.load_first(CASES)
        except UnsupportedError as error:
            pytest.fail(f"{self.device.name} runs none of the kit's models: {error}")

    def load_submitted(self) -> tuple[Model, dict[str, np.ndarray]]:
        """A model that has run, and an input, for tests of `calrt_submit` alone."""
        case, model = self.load_any()
        self.infer(case, model)
        if not self.probe.submits:
            pytest.skip("the backend has no calrt_submit")
        return model, case.feed(0)

    def load_long(self) -> tuple[Model, dict[str, np.ndarray], float]:
        """A model, an input that keeps the device busy for a while, and the time that it takes."""
        case, model = self.load_first(LONG_CASES)
        extent = EXTENT
        while True:
            feed = case.feed(0, extent)
            seconds = min(_time_request(model, feed) for _ in range(2))
            if seconds >= _LONG_RUN_SECONDS:
                return model, feed, seconds
            if extent > 1000:
                pytest.skip("the device ends the kit's longest request too soon to tell")
            extent *= 4 if seconds < _LONG_RUN_SECONDS / 4 else 2
            model.unload().result(PATIENCE)
            model = self.load(case, extent)

    def check(self, case: Case, feed: Mapping[str, Any], outputs: Mapping[str, Any]) -> None:
        precision = self.device.info.precision
        for (name, got), expected in zip(outputs.items(), case.expected(feed), strict=True):
            exact = expected.dtype.kind != "f"
            message = f"wrong answer for {name!r} of {case.name}, at {precision} precision"
            if exact:
                np.testing.assert_array_equal(got, expected, message, strict=True)
            else:
                bound = TOLERANCES[precision] * np.abs(expected).max()
                np.testing.assert_allclose(got, expected, 0, bound, err_msg=message, strict=True)

    def infer(
        self, case: Case, model: Model, seed: int = 0, extent: int = EXTENT
    ) -> dict[str, Any]:
        """Run one request, and check its answer."""
        feed = case.feed(seed, extent)
        outputs = dict(model.submit(feed).result(PATIENCE))
        self.check(case, feed, outputs)
        return outputs

    def device_bytes(self) -> int:
        return self.device.memory().used


def _time_request(model: Model, feed: Mapping[str, Any]) -> float:
    start = time.perf_counter()
    model.submit(feed).result(PATIENCE)
    return time.perf_counter() - start


def arrays_left_by(action: Callable[[], object], *, times: int) -> int:
    """How many more numpy arrays are alive after `action` has been repeated, once warmed up."""

    def repeat_and_count() -> int:
        for _ in range(times):
            action()
        gc.collect()
        only_arrays = tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)
        return len(tracemalloc.take_snapshot().filter_traces([only_arrays]).traces)

    action()  # compiling under tracemalloc would be slow
    was_tracing = tracemalloc.is_tracing()
    tracemalloc.start()
    try:
        warm = repeat_and_count()
        return repeat_and_count() - warm
    finally:
        if not was_tracing:
            tracemalloc.stop()
