"""A graph that a backend has configured: a whole model, or one part of a split one."""

from collections.abc import Sequence
from typing import Any

from calrt_async.backend.types import DeviceTensor, LoadOptions, Request
from calrt_async.core.graph import ModelSource
from calrt_async.core.tensors import TensorType
from calrt_async.devices.open_device import OpenDevice


class DevicePart:
    def __init__(self, device: OpenDevice, source: ModelSource, options: LoadOptions) -> None:
        self.graph = source.graph
        self._device = device
        self._hooks = device.hooks
        self.configured = self._hooks.configure(device.handle, source, options)

    def infer(self, request: Request) -> Sequence[Any]:
        return self._hooks.infer(self._device.handle, self.configured, request)

    def infer_resident(self, request: Request, outputs: Sequence[DeviceTensor]) -> None:
        hook = self._device.require("infer_resident")
        hook(self._device.handle, self.configured, request, outputs)

    def output_types(self, inputs: Sequence[TensorType]) -> Sequence[TensorType] | None:
        hook = self._hooks.output_types
        return hook(self._device.handle, self.configured, inputs) if hook else None

    def activation_bytes(self, inputs: Sequence[TensorType]) -> int | None:
        hook = self._hooks.activation_bytes
        return hook(self._device.handle, self.configured, inputs) if hook else None

    def release(self) -> None:
        if self._hooks.release:
            self._hooks.release(self._device.handle, self.configured)
