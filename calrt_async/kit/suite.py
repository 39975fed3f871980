"""The conformance tests. Each name starts with its area, so `-k` picks one."""

import asyncio
import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from copy import deepcopy
from typing import Any, ClassVar, ParamSpec

import numpy as np
import pytest

from calrt_async import Runtime, errors
from calrt_async.kit import cancelling, cases, overlap
from calrt_async.kit.cases import Case
from calrt_async.kit.probe import Probe
from calrt_async.kit.rig import PATIENCE, THREADS, TOLERANCES, Rig, arrays_left_by

P = ParamSpec("P")


def _optional(test: Callable[P, None]) -> Callable[P, None]:
    """Skip, with the backend's own reason, a test of something that it says it cannot do."""

    @functools.wraps(test)
    def run(*args: P.args, **kwargs: P.kwargs) -> None:
        try:
            test(*args, **kwargs)
        except errors.UnsupportedError as error:
            pytest.skip(str(error))

    return run


class BackendConformance:
    """Subclass this under a name that starts with `Test`, and set `backend`."""

    backend: ClassVar[str]
    """A backend, whose first device is tested, or one device."""
    settings: ClassVar[Mapping[str, Any]] = {}
    plugins: ClassVar[Sequence[object]] = ()
    """Modules or objects to register, for a backend that is not installed."""
    interruptible: ClassVar[bool] = True
    """False for hardware that cannot stop a request once it has started."""

    @property
    def _name(self) -> str:
        return self.backend.partition(":")[0].lower()

    @contextlib.contextmanager
    def _open(self, **extra_settings: Any) -> Iterator[Rig]:
        probe, options = Probe(), {self._name: {**self.settings, **extra_settings}}
        with Runtime(
            threads=THREADS,
            options=options,
            plugins=[*self.plugins, probe],
            entry_points=not self.plugins,
        ) as runtime:
            yield Rig(runtime, self.backend, probe)

    @pytest.fixture
    def rig(self) -> Iterator[Rig]:
        with self._open() as rig:
            yield rig
            rig.probe.require_settled()  # or closing would wait for ever

    def test_discovery_describes_devices(self, rig: Rig) -> None:
        devices = [info for info in rig.runtime.devices() if info.name.startswith(f"{self._name}:")]
        assert rig.device.info in devices
        for info in devices:
            assert info.name.removeprefix(f"{self._name}:").isdecimal()
            assert info.precision in TOLERANCES
            assert info.slots is None or info.slots >= 1
            assert info.memory_bytes is None or info.memory_bytes > 0

    def test_discovery_is_repeatable(self, rig: Rig) -> None:
        with self._open() as second:
            assert second.runtime.devices() == rig.runtime.devices()

    def test_discovery_refuses_an_unknown_setting(self) -> None:
        with (
            pytest.raises(errors.InputError, match="no_such_setting"),
            self._open(no_such_setting=1),
        ):
            pass

    @_optional
    @pytest.mark.parametrize("case", cases.CASES, ids=lambda case: case.name)
    def test_answers_are_right(self, rig: Rig, case: Case) -> None:
        model = rig.load(case)
        for seed in range(2):
            rig.infer(case, model, seed)

    @_optional
    def test_answers_follow_dynamic_shapes(self, rig: Rig) -> None:
        case, _ = rig.load_any()
        model = rig.load(case, extent=None)
        for seed, extent in enumerate([2, 1, 17, 2]):
            rig.infer(case, model, seed, extent)

    @_optional
    def test_answers_to_a_bad_request_hurt_no_other(self, rig: Rig) -> None:
        model = rig.load(cases.GATHER)
        bad = cases.GATHER.feed(0)
        bad["index"][0, 0] = cases.TABLE_ROWS
        with pytest.raises(errors.InputError):
            model.submit(bad).result(PATIENCE)
        rig.infer(cases.GATHER, model)

    def test_configure_refuses_an_unknown_operator(self, rig: Rig) -> None:
        with pytest.raises(errors.UnsupportedError, match="NoSuchOperator"):
            rig.load(cases.UNKNOWN_OPERATOR)
        rig.infer(*rig.load_any())

    def test_configure_keeps_models_apart(self, rig: Rig) -> None:
        case, first = rig.load_any()
        other = case.with_other_weights()
        second = rig.load(other)
        rig.infer(case, first)
        rig.infer(other, second)
        first.unload().result(PATIENCE)
        rig.infer(other, second)

    @_optional
    def test_sessions_keep_their_own_states(self, rig: Rig) -> None:
        case, model = cases.ADD, rig.load(cases.ADD, extent=None)

        async def add_up(seed: int) -> None:
            feed = case.feed(seed)
            async with model.session({"a": "y"}) as session:
                outputs = await session.infer(feed)
                for _ in range(3):
                    feed["a"], outputs = outputs["y"], await session.infer({"b": feed["b"]})
                    rig.check(case, feed, outputs)

        async def run_all() -> None:
            await asyncio.wait_for(asyncio.gather(*map(add_up, range(16))), PATIENCE)

        asyncio.run(run_all())

    def test_concurrency_gives_each_request_its_own_answer(self, rig: Rig) -> None:
        case, model = rig.load_any()
        other = case.with_other_weights()
        loaded = [(case, model), (other, rig.load(other))]
        jobs = [(*loaded[seed // 8 % 2], case.feed(seed)) for seed in range(64)]

        async def run_all() -> list[Any]:
            requests = (model.infer(feed) for _, model, feed in jobs)
            return await asyncio.wait_for(asyncio.gather(*requests), PATIENCE)

        for (case, _, feed), outputs in zip(jobs, asyncio.run(run_all()), strict=True):
            rig.check(case, feed, outputs)

    @_optional
    def test_overlap_of_declared_slots_is_real(self, rig: Rig) -> None:
        if (rig.device.info.slots or 1) == 1:
            pytest.skip(f"the device declares slots={rig.device.info.slots}")
        overlap.require_overlap(rig)

    def test_overlap_needs_no_thread_to_wait_in_submit(self, rig: Rig) -> None:
        overlap.require_prompt_submit(rig)

    def test_cancellation_still_settles_the_backends_future(self, rig: Rig) -> None:
        model, feed = rig.load_submitted()
        cancelling.cancel_at(rig, "before", lambda: model.submit(feed))
        cancelling.cancel_at(rig, "accepted", lambda: model.submit(feed))
        cancelling.cancel_in_every_slot(rig, model, feed)
        rig.infer(*rig.load_any())

    def test_cancellation_leaves_other_requests_right(self, rig: Rig) -> None:
        case, model = rig.load_any()
        feeds = [case.feed(seed) for seed in range(24)]
        futures = [model.submit(feed) for feed in feeds]
        for future in futures[::2]:
            future.cancel()
        rig.probe.require_settled()
        for feed, future in zip(feeds[1::2], futures[1::2], strict=True):
            rig.check(case, feed, future.result(PATIENCE))

    @_optional
    def test_cancellation_stops_a_running_request(self, rig: Rig) -> None:
        if not self.interruptible:
            pytest.skip("the backend is declared uninterruptible")
        stopped = cancelling.stops_early(rig, *rig.load_long())
        rig.infer(*rig.load_any())
        if rig.probe.submits and not stopped:
            pytest.skip("the device finishes cancelled requests, as calrt_submit allows")
        assert stopped, "cancelled requests ran on; poll request.seat, or use request.on_cancel"

    def test_lifetime_of_outputs_passes_later_requests(self, rig: Rig) -> None:
        case, model = rig.load_any()
        given: list[tuple[np.ndarray, np.ndarray]] = []
        rig.probe.watch(after=lambda _, outputs: given.extend((y, y.copy()) for y in outputs or ()))
        # Enough to come round a ring of buffers that has two for each slot.
        feeds = [case.feed(seed) for seed in range(max(8, 2 * rig.slots + 1))]
        futures = [model.submit(feed) for feed in feeds]
        on_arrival = [deepcopy(dict(future.result(PATIENCE))) for future in futures]
        model.unload().result(PATIENCE)
        rig.load(case).submit(case.feed(len(feeds))).result(PATIENCE)
        intact = all(output.tobytes() == copy.tobytes() for output, copy in given)
        assert intact, "an output was overwritten after the backend had handed it over"
        for feed, outputs in zip(feeds, on_arrival, strict=True):  # It may not be written yet.
            rig.check(case, feed, outputs)

    @_optional
    def test_lifetime_of_outputs_is_apart_from_inputs_and_weights(self, rig: Rig) -> None:
        case = cases.PASS_THROUGH
        model, feed = rig.load(case), case.feed(0)
        outputs = model.infer_sync(feed)
        for name, output in outputs.items():
            others = [array for key, array in {**outputs, **feed}.items() if key != name]
            shared = any(np.shares_memory(output, other) for other in others)
            assert not shared, f"output {name!r} shares memory with another tensor"
            output.fill(np.nan)
        rig.infer(case, model)

    def test_lifetime_of_inputs_leaves_them_unchanged(self, rig: Rig) -> None:
        case, model = rig.load_any()
        lent: list[tuple[np.ndarray, np.ndarray]] = []
        rig.probe.watch(before=lambda request: lent.extend((x, x.copy()) for x in request.inputs))
        for seed in range(4):  # The later ones give a device time to write after it has settled.
            rig.infer(case, model, seed)
        assert all(np.array_equal(x, copy) for x, copy in lent), "the backend changed its inputs"

    @_optional
    def test_lifetime_of_buffers_ends_with_a_cancelled_requests_future(self, rig: Rig) -> None:
        model, feed = rig.load_submitted()
        with model.input_buffer() as inputs, model.output_buffer(inputs) as outputs:
            for name, x in feed.items():
                inputs[name].write(x)
            cancelling.cancel_at(rig, "accepted", lambda: model.submit_buffers(inputs, outputs))
            with contextlib.suppress(CancelledError):
                outputs.wait_sync(timeout=PATIENCE)
            for y in outputs.values():
                y.write(bytes(y.nbytes))
            for _ in range(2):  # as long as the cancelled one could still take
                model.submit(feed).result(PATIENCE)
            touched = any(any(y.read().tobytes()) for y in outputs.values())
        assert not touched, "the device wrote to a buffer after its future had settled"

    @_optional
    def test_buffers_keep_their_bytes(self, rig: Rig) -> None:
        _, model = rig.load_any()
        rng = np.random.default_rng(0)
        buffers = [model.input_buffer() for _ in range(3)]
        tensors = [tensor for buffer in buffers for tensor in buffer.values()]
        contents = [bytearray(rng.bytes(tensor.nbytes)) for tensor in tensors]
        for tensor, content in zip(tensors, contents, strict=True):
            tensor.write(content)
            content[5:12] = rng.bytes(7)
            tensor.write(content[5:12], offset=5)
        for tensor, content in zip(tensors, contents, strict=True):
            assert tensor.read().tobytes() == content, "device memory lost what was written"
            part = bytearray(9)
            tensor.read_into(part, offset=3)
            assert part == content[3:12], "a read at an offset gave other bytes"

    @_optional
    def test_buffers_carry_a_request_and_are_given_back(self, rig: Rig) -> None:
        start = rig.device_bytes()
        case, model = rig.load_any()
        with model.input_buffer() as inputs, model.output_buffer(inputs) as outputs:
            for seed in range(2):
                feed = case.feed(seed)
                for name, x in feed.items():
                    inputs[name].write(x)
                model.submit_buffers(inputs, outputs).result(PATIENCE)
                rig.check(case, feed, {name: y.read() for name, y in outputs.items()})
        model.unload().result(PATIENCE)
        assert rig.device_bytes() == start, "device memory leaked"

    @_optional
    def test_memory_on_the_device_is_given_back(self, rig: Rig) -> None:
        start = rig.device_bytes()
        case, model = rig.load_any()
        for seed in range(4):
            rig.infer(case, model, seed)
        usage = rig.device.memory()
        assert start <= usage.used <= usage.peak <= (rig.device.info.memory_bytes or usage.peak)
        futures = [model.submit(case.feed(seed)) for seed in range(8)]
        for future in futures[::2]:
            future.cancel()
        rig.probe.require_settled()
        model.unload().result(PATIENCE)
        with contextlib.suppress(errors.UnsupportedError):
            rig.load(cases.UNKNOWN_OPERATOR)
        assert rig.device_bytes() == start, "device memory leaked"

    def test_memory_on_the_host_does_not_grow_with_requests(self, rig: Rig) -> None:
        case, model = rig.load_any()
        feed = case.feed(0)
        assert arrays_left_by(lambda: model.infer_sync(feed), times=40) < 20, "host memory leaked"

    def test_memory_on_the_host_does_not_grow_with_loads(self, rig: Rig) -> None:
        case, _ = rig.load_any()

        def load_and_unload() -> None:
            model = rig.load(case)
            rig.infer(case, model)
            model.unload().result(PATIENCE)

        assert arrays_left_by(load_and_unload, times=4) < 4, "host memory leaked"

    @_optional
    def test_power_modes_keep_answers_right(self, rig: Rig) -> None:
        case, model = rig.load_any()
        for mode in ("high_performance", "balance"):
            rig.device.power_mode = mode
            rig.infer(case, model)

    def test_reset_leaves_models_usable(self, rig: Rig) -> None:
        case, model = rig.load_any()
        rig.infer(case, model)
        rig.device.reset().result(PATIENCE)
        rig.infer(case, model, seed=1)

    @_optional
    def test_reset_frees_device_memory(self, rig: Rig) -> None:
        start = rig.device_bytes()
        case, model = rig.load_any()
        rig.infer(case, model)
        rig.device.reset().result(PATIENCE)
        assert rig.device_bytes() == start, "device memory leaked"

    def test_close_finishes_accepted_work_and_lets_the_device_open_again(self) -> None:
        for _ in range(2):
            with self._open() as rig:
                case, model = rig.load_any()
                feeds = [case.feed(seed) for seed in range(4)]
                futures = [model.submit(feed) for feed in feeds]
            for feed, future in zip(feeds, futures, strict=True):
                rig.check(case, feed, future.result(0))

    def test_close_leaves_no_thread(self) -> None:
        before = set(threading.enumerate())
        with self._open() as rig:
            rig.infer(*rig.load_any())
        deadline = time.monotonic() + 2
        while left := set(threading.enumerate()) - before:  # `join` refuses one that is starting
            assert time.monotonic() < deadline, f"thread {left.pop().name!r} outlived the runtime"
            time.sleep(0.005)
