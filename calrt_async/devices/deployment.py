"""One model on one device."""

from __future__ import annotations

import logging
import threading
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

from calrt_async.devices.open_device import logging_failure
from calrt_async.devices.output_checks import OutputChecker
from calrt_async.devices.placement import Placement
from calrt_async.errors import CalrtError, ClosedError

if TYPE_CHECKING:
    from calrt_async.backend.types import LoadOptions
    from calrt_async.core.graph import ModelSource
    from calrt_async.core.tensors import TensorType
    from calrt_async.devices.open_device import OpenDevice
    from calrt_async.devices.request import RunningRequest

log = logging.getLogger(__name__)


class Configured(Protocol):
    """A model that is ready to run: whole on its device, or split between it and the host."""

    @property
    def placement(self) -> Placement: ...

    def infer(self, request: RunningRequest) -> Sequence[Any]: ...

    def infer_resident(self, request: RunningRequest, outputs: Sequence[Any]) -> None: ...

    def output_types(self, inputs: Sequence[TensorType]) -> Sequence[TensorType] | None: ...

    def release(self) -> None: ...


class WholeModel:
    """A model that a backend took as it was read."""

    def __init__(self, device: OpenDevice, source: ModelSource, options: LoadOptions) -> None:
        self._device = device
        self._hooks = device.hooks
        self.placement = Placement(source.graph, device.name, options.operators)
        self.handle = self._hooks.configure(device.handle, source, options)

    def infer(self, request: RunningRequest) -> Sequence[Any]:
        return self._hooks.infer(self._device.handle, self.handle, request)

    def infer_resident(self, request: RunningRequest, outputs: Sequence[Any]) -> None:
        self._device.require("infer_resident")(self._device.handle, self.handle, request, outputs)

    def output_types(self, inputs: Sequence[TensorType]) -> Sequence[TensorType] | None:
        hook = self._hooks.output_types
        return hook(self._device.handle, self.handle, inputs) if hook else None

    def activation_bytes(self, inputs: Sequence[TensorType]) -> int | None:
        hook = self._hooks.activation_bytes
        return hook(self._device.handle, self.handle, inputs) if hook else None

    def release(self) -> None:
        if self._hooks.release:
            self._hooks.release(self._device.handle, self.handle)


class Deployment:
    """Keeps the model's source, to configure it again after the device was reset or lost."""

    def __init__(
        self, device: OpenDevice, source: ModelSource, options: LoadOptions, *, strict: bool
    ) -> None:
        self.device = device
        self.source = source
        self.buffers: weakref.WeakSet[Any] = weakref.WeakSet()
        """Device buffers made for the model, which are released with it."""
        self.placement: Placement | None = None
        """Known from the first time that the model is configured."""
        self._options = options
        self._strict = strict
        self._outputs = OutputChecker(device.name, source.graph, options.operators)
        self._configured: Configured | None = None
        self._closed = False
        self._lock = threading.Lock()

    def configure(self) -> None:
        with self.device.in_use():
            self._ready()

    def infer_brief(self, inputs: Sequence[Any]) -> dict[str, Any] | None:
        """The outputs, if the backend gives them at once. The lock keeps a release away."""
        hook = self.device.hooks.infer_brief
        if hook is None or self._lock.locked():
            return None
        with self._lock:
            configured = self._configured
            if type(configured) is not WholeModel:
                return None
            try:
                results = hook(configured.handle, inputs)
                return None if results is None else self._outputs.check(results, inputs)
            except CalrtError:  # The request is run again by `infer`, which reports its error.
                log.debug("a brief request on %s failed", self.device.name, exc_info=True)
                return None

    def infer(self, request: RunningRequest) -> dict[str, Any]:
        inputs = request.inputs
        configured = self._configured or self._ready()
        return self._outputs.check(configured.infer(request), inputs)

    def infer_resident(self, request: RunningRequest, outputs: Sequence[Any]) -> None:
        self._ready().infer_resident(request, outputs)

    def output_types(self, inputs: Sequence[TensorType]) -> Sequence[TensorType] | None:
        with self.device.in_use(), self._lock:
            return self._ready_locked().output_types(inputs)

    def activation_bytes(self, inputs: Sequence[TensorType]) -> int | None:
        with self.device.in_use(), self._lock:
            configured = self._ready_locked()
            return configured.activation_bytes(inputs) if type(configured) is WholeModel else None

    def release(self) -> None:
        """Take the model off the device until its next request. None may be running."""
        with self._lock:
            configured, self._configured = self._configured, None
            if configured is not None:
                with logging_failure():
                    configured.release()
            self.device.deployments.discard(self)

    def close(self) -> None:
        """Release the model for good, with its buffers."""
        self._closed = True
        for buffer in list(self.buffers):
            with logging_failure():
                buffer.release()
        self.release()

    def _ready(self) -> Configured:
        with self._lock:
            return self._ready_locked()

    def _ready_locked(self) -> Configured:
        if self._closed:
            raise ClosedError(f"model {self.source.name!r} has been unloaded")
        if self._configured is None:
            self._configured = self._configure()
            self.placement = self._configured.placement
            self.device.deployments.add(self)
        return self._configured

    def _configure(self) -> Configured:
        if self.device.hooks.refuse_nodes is None:
            return WholeModel(self.device, self.source, self._options)
        from calrt_async.devices.fallback.split_model import SplitModel

        return SplitModel(self.device, self.source, self._options, strict=self._strict)
