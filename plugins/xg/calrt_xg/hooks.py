"""The `xg` backend: the shared engine, run straight on host memory."""

from __future__ import annotations

import math
import platform
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import attrs

from calrt_async import backend
from calrt_async.backend import BackendInfo, DeviceInfo, DeviceTensor, hookimpl, parse_settings

if TYPE_CHECKING:
    import numpy as np

    from calrt_async.backend import (
        BriefExecutor,
        DeviceMemory,
        Executor,
        ExecutorPool,
        LoadOptions,
        MemoryUsage,
        ModelSource,
        Program,
        Request,
        State,
        StateKeeper,
        Step,
        TensorType,
    )

# Device buffers are host pages, so the host runs out long before their address space does.
_ADDRESS_SPACE = 1 << 40


@attrs.frozen
class Settings:
    """There are none: the thread budget belongs to the runtime."""


@attrs.frozen
class Configured:
    program: Program
    brief: BriefExecutor
    executors: ExecutorPool[Executor]
    states: StateKeeper


@hookimpl
def calrt_backend() -> BackendInfo:
    return BackendInfo(name="xg", api_version=1)


@hookimpl
def calrt_discover(settings: Mapping[str, Any]) -> list[DeviceInfo]:
    parse_settings(Settings, settings, backend="xg")
    description = f"Host graph executor on this {platform.machine()} CPU"
    return [DeviceInfo(name="xg:0", description=description, priority=100)]


@hookimpl
def calrt_open(info: DeviceInfo) -> DeviceMemory:
    return backend.DeviceMemory(info.name, _ADDRESS_SPACE)


@hookimpl
def calrt_close(device: DeviceMemory) -> None:
    device.clear()


@hookimpl
def calrt_reset(device: DeviceMemory) -> None:
    device.clear(keep_peak=False)


@hookimpl
def calrt_allocate(device: DeviceMemory, nbytes: int) -> int:
    return device.allocate(nbytes)


@hookimpl
def calrt_free(device: DeviceMemory, address: int) -> None:
    device.free(address)


@hookimpl
def calrt_copy_to_device(device: DeviceMemory, address: int, offset: int, data: np.ndarray) -> None:
    device.view(address, offset, data.size)[:] = data


@hookimpl
def calrt_copy_from_device(
    device: DeviceMemory, address: int, offset: int, out: np.ndarray
) -> None:
    out[:] = device.view(address, offset, out.size)


@hookimpl
def calrt_memory_usage(device: DeviceMemory) -> MemoryUsage:
    return device.usage()


@hookimpl
def calrt_configure(device: DeviceMemory, model: ModelSource, options: LoadOptions) -> Configured:
    program = backend.compile_graph(
        model.graph,
        operators=options.operators,
        disable=options.disable,
        precision=options.precision,
    )
    executors = backend.ExecutorPool(lambda: backend.Executor(program))
    states = backend.StateKeeper(program, device)
    return Configured(program, backend.BriefExecutor(program), executors, states)


@hookimpl
def calrt_release(configured: Configured) -> None:
    configured.states.close()
    configured.executors.close()
    configured.program.close()


# These two run for every request. Taking all their arguments spares the core from adapting them.
@hookimpl
def calrt_infer(device: DeviceMemory, configured: Configured, request: Request) -> list[Any]:
    return configured.executors.run(request.inputs, request.seat, on_step=request.on_step)


@hookimpl
def calrt_infer_brief(configured: Configured, inputs: Sequence[Any]) -> list[Any] | None:
    return configured.brief.run(inputs)


@hookimpl
def calrt_step(
    device: DeviceMemory, configured: Configured, request: Request, steps: Sequence[Step]
) -> Sequence[tuple[Sequence[Any], State]]:
    executor = configured.executors.take()
    try:
        return configured.states.step(steps, executor, request.seat, on_step=request.on_step)
    finally:
        configured.executors.give_back(executor)


@hookimpl
def calrt_step_brief(
    configured: Configured, steps: Sequence[Step]
) -> Sequence[tuple[Sequence[Any], State]] | None:
    return configured.states.step_brief(steps)


@hookimpl
def calrt_infer_resident(
    device: DeviceMemory, configured: Configured, request: Request, outputs: Sequence[DeviceTensor]
) -> None:
    inputs = [_array(device, x) if isinstance(x, DeviceTensor) else x for x in request.inputs]
    out = [_array(device, y) for y in outputs]
    configured.executors.run(inputs, request.seat, out=out, on_step=request.on_step)


@hookimpl
def calrt_output_types(
    configured: Configured, inputs: Sequence[TensorType]
) -> Sequence[TensorType]:
    return configured.program.measure(inputs).outputs


@hookimpl
def calrt_activation_bytes(configured: Configured, inputs: Sequence[TensorType]) -> int:
    return configured.program.measure(inputs).arena_bytes


def _array(device: DeviceMemory, tensor: DeviceTensor) -> np.ndarray:
    nbytes = math.prod(tensor.shape) * tensor.dtype.itemsize
    return device.view(tensor.address, 0, nbytes).view(tensor.dtype).reshape(tensor.shape)
