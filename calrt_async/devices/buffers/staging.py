"""Running between buffers by way of host arrays, where the backend cannot do it in place."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from calrt_async.backend.types import DeviceTensor
from calrt_async.devices.open_device import OpenDevice
from calrt_async.errors import InputError


def fetch(device: OpenDevice, inputs: Sequence[Any]) -> list[Any]:
    """The inputs, with an array in place of each `DeviceTensor`."""
    arrays = [np.empty(x.shape, x.dtype) if isinstance(x, DeviceTensor) else x for x in inputs]
    for x, array in zip(inputs, arrays, strict=True):
        if array is not x:
            device.require("copy_from_device")(device.handle, x.address, 0, _as_bytes(array))
    return arrays


def store(device: OpenDevice, results: Mapping[str, Any], targets: Sequence[DeviceTensor]) -> None:
    for (name, y), target in zip(results.items(), targets, strict=True):
        if (y.dtype, y.shape) != (target.dtype, target.shape):
            raise InputError(
                f"output {name!r} is {y.dtype} {list(y.shape)}, but its buffer holds "
                f"{target.dtype} {list(target.shape)}"
            )
    for y, target in zip(results.values(), targets, strict=True):
        device.require("copy_to_device")(device.handle, target.address, 0, _as_bytes(y))


def _as_bytes(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
