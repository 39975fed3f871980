"""A graph that a backend has configured: a whole model, or one part of a split one."""

import concurrent.futures
import time
from collections.abc import Sequence
from typing import Any

from calrt_async.backend.types import DeviceTensor, LoadOptions
from calrt_async.core.graph import ModelSource
from calrt_async.core.steps import Step
from calrt_async.core.tensors import TensorType
from calrt_async.devices.detached_seat import DetachedSeat
from calrt_async.devices.hooks import around, typed_error
from calrt_async.devices.open_device import OpenDevice
from calrt_async.devices.request import Pausing, RunningRequest
from calrt_async.errors import DeviceError


class DevicePart:
    def __init__(self, device: OpenDevice, source: ModelSource, options: LoadOptions) -> None:
        self.graph = source.graph
        self._device = device
        self._hooks = device.hooks
        self.configured = self._hooks.configure(device.handle, source, options)

    def infer(
        self, request: RunningRequest, into: Sequence[DeviceTensor] | None = None
    ) -> Pausing[Any]:
        """Give what the backend gives, unchecked. With `into`, run between device tensors."""
        hooks, device = self._hooks, self._device
        try:
            if hooks.submit is not None:
                results = yield from self._submit(request, into)
            elif into is None and hooks.infer is not None:
                results = hooks.infer(device.handle, self.configured, request)
            else:
                hook = device.require("infer_resident")
                results = hook(device.handle, self.configured, request, into)
        except Exception:
            yield from _hold_back(request)
            raise
        if request.not_before is not None:
            yield from _hold_back(request)
        return results

    def step(self, request: RunningRequest, steps: Sequence[Step]) -> Pausing[Any]:
        try:
            hook = self._device.require("step")
            results = hook(self._device.handle, self.configured, request, steps)
        except Exception:
            yield from _hold_back(request)
            raise
        yield from _hold_back(request)
        return results

    def output_types(self, inputs: Sequence[TensorType]) -> Sequence[TensorType] | None:
        hook = self._hooks.output_types
        return hook(self._device.handle, self.configured, inputs) if hook else None

    def activation_bytes(self, inputs: Sequence[TensorType]) -> int | None:
        hook = self._hooks.activation_bytes
        return hook(self._device.handle, self.configured, inputs) if hook else None

    def release(self) -> None:
        if self._hooks.release:
            self._hooks.release(self._device.handle, self.configured)

    def _submit(self, request: RunningRequest, into: Sequence[DeviceTensor] | None) -> Pausing[Any]:
        device, forget_listeners = self._device, request.start_listening()
        seat = request.seat = DetachedSeat(request.seat)
        request.on_cancel(seat.cancel)
        arguments = {"device": device.handle, "configured": self.configured, "request": request}

        def call(name: str, *more: object) -> Pausing[Any]:
            try:
                future = device.require(name)(*arguments.values(), *more)
            finally:
                seat.let_go()
            if isinstance(future, concurrent.futures.Future):
                future.add_done_callback(forget_listeners)
                return (yield from _outcome(future, f"{device.name}: calrt_{name}"))
            if into is None:  # `calrt_infer_resident` may also finish within the call.
                given = type(future).__name__
                raise DeviceError(
                    f"{device.name}: calrt_submit gave {given}, not a concurrent Future"
                )
            return None

        if into is not None:
            return call("infer_resident", into)
        label = f"{device.name}: calrt_infer"
        return around(self._hooks.infer_wrappers, arguments, call("submit"), label)


def _outcome(future: concurrent.futures.Future, label: str) -> Pausing[Any]:
    if not future.done():
        yield future
    if future.cancelled():
        raise DeviceError(f"{label} gave a future that the backend then cancelled")
    if (error := future.exception()) is not None:
        raise typed_error(error, label)
    return future.result()


def _hold_back(request: RunningRequest) -> Pausing[None]:
    deadline, request.not_before = request.not_before, None
    if deadline is not None and deadline > time.monotonic():
        yield float(deadline)
