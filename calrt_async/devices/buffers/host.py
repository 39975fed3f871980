"""Buffers that belong to no device, so that they can be made from a calbin alone."""

import weakref
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from calrt_async.backend.memory import MAX_CAPACITY, DeviceMemory
from calrt_async.backend.types import DeviceInfo
from calrt_async.core.graph import ModelSource
from calrt_async.core.tensors import TensorType
from calrt_async.devices.hooks import Hooks
from calrt_async.devices.open_device import OpenDevice
from calrt_async.devices.placement import HOST


class OnHost:
    """A buffer's `Home` in host memory."""

    def __init__(self, source: ModelSource) -> None:
        self.source = source
        self.device = _host
        self.buffers: weakref.WeakSet[Any] = weakref.WeakSet()

    def output_types(self, inputs: Sequence[TensorType]) -> Sequence[TensorType] | None:
        from calrt_async.compiler.portable import output_types

        return output_types(self.source.graph, inputs)


def _write(memory: DeviceMemory, address: int, offset: int, data: np.ndarray) -> None:
    memory.view(address, offset, data.size)[:] = data


def _read(memory: DeviceMemory, address: int, offset: int, out: np.ndarray) -> None:
    out[:] = memory.view(address, offset, out.size)


_hooks: dict[str, Any] = dict.fromkeys(attrs.fields_dict(Hooks)) | {
    "allocate": DeviceMemory.allocate,
    "free": DeviceMemory.free,
    "copy_to_device": _write,
    "copy_from_device": _read,
}
_host = OpenDevice(DeviceInfo(name=HOST), Hooks(**_hooks), threads=1)
_host.handle = DeviceMemory(HOST, MAX_CAPACITY)
