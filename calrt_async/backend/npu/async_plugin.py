"""The simulated NPU as a card that completes its requests by itself."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any

from calrt_async.backend.hookspecs import hookimpl
from calrt_async.backend.npu.plugin import NpuBackend

if TYPE_CHECKING:
    from calrt_async.backend.npu.chip import Npu
    from calrt_async.backend.npu.workspace import ConfiguredModel
    from calrt_async.backend.types import Request


class AsyncNpuBackend(NpuBackend):
    """An `NpuBackend` that takes requests through `calrt_submit`.

    The arithmetic that stands in for the chip's is done within the call, so that it keeps to the
    runtime's thread budget. The device's own thread then completes the request when it is due.
    """

    @hookimpl
    def calrt_submit(
        self, device: Npu, configured: ConfiguredModel, request: Request
    ) -> Future[Sequence[Any]]:
        future: Future[Sequence[Any]] = Future()
        try:
            complete = partial(future.set_result, self.calrt_infer(device, configured, request))
        except Exception as error:
            if request.not_before is None:
                raise
            complete = partial(future.set_exception, error)
        due, request.not_before = request.not_before, None
        if due is None:
            complete()
            return future

        def abort() -> None:
            if device.interrupts.clear(future):
                complete()

        device.interrupts.set(future, due, complete)
        request.on_cancel(abort)
        return future
