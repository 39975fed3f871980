"""The hooks that a backend plugin implements. docs/hooks.md is the reference.

Hooks are synchronous and may take fewer arguments than listed here. `calrt_backend`,
`calrt_discover`, `calrt_open`, `calrt_configure` and either `calrt_infer` or `calrt_submit` are
required. Every hook that takes `device` goes only to the plugin that opened it; `device` and
`configured` are whatever that plugin returned. Hooks may be called from several threads at once.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pluggy

if TYPE_CHECKING:
    from concurrent.futures import Future

    import numpy as np

    from calrt_async.backend.types import (
        BackendInfo,
        DeviceInfo,
        Host,
        LoadOptions,
        MemoryUsage,
        PowerMode,
        Request,
    )
    from calrt_async.core.graph import Graph, ModelSource, Node
    from calrt_async.core.steps import State, Step
    from calrt_async.core.tensors import TensorType
    from calrt_async.ops.base import Operator

hookspec = pluggy.HookspecMarker("calrt_async")
hookimpl = pluggy.HookimplMarker("calrt_async")


@hookspec
def calrt_backend() -> BackendInfo:
    """Name the backend, and say which version of this API it was written for."""
    raise NotImplementedError


@hookspec
def calrt_operators() -> Sequence[type[Operator]]:
    """Offer custom operators. A plugin may do this without being a backend."""
    raise NotImplementedError


@hookspec
def calrt_discover(settings: Mapping[str, Any]) -> Sequence[DeviceInfo]:
    """List devices, cheaply and without opening them. Raise `InputError` for bad settings."""
    raise NotImplementedError


@hookspec(firstresult=True)
def calrt_open(info: DeviceInfo, settings: Mapping[str, Any], host: Host) -> Any:
    """Open a device, and return the object that holds its state."""


@hookspec(firstresult=True)
def calrt_close(device: Any) -> None:
    """Close a device. No request is running, and its models have been released."""


@hookspec(firstresult=True)
def calrt_reset(device: Any) -> None:
    """Return a device to its power-on state. No request is running; models have been released.

    The exception is a device that sits on submitted requests: it is reset first, to stop them.
    """


@hookspec(firstresult=True)
def calrt_set_power_mode(device: Any, mode: PowerMode) -> None:
    """Change the power mode."""


@hookspec(firstresult=True)
def calrt_simulator(device: Any) -> Any:
    """Return the controls that applications reach as `device.simulator`."""


@hookspec(firstresult=True)
def calrt_allocate(device: Any, nbytes: int) -> int:
    """Reserve device memory and return its address, or raise `DeviceMemoryError`."""
    raise NotImplementedError


@hookspec(firstresult=True)
def calrt_free(device: Any, address: int) -> None:
    """Give back an allocation."""


@hookspec(firstresult=True)
def calrt_copy_to_device(device: Any, address: int, offset: int, data: np.ndarray) -> None:
    """Write the flat uint8 array `data` into an allocation, `offset` bytes from its start."""


@hookspec(firstresult=True)
def calrt_copy_from_device(device: Any, address: int, offset: int, out: np.ndarray) -> None:
    """Fill the flat uint8 array `out` from an allocation, `offset` bytes from its start."""


@hookspec(firstresult=True)
def calrt_memory_usage(device: Any) -> MemoryUsage:
    """Report device memory in use, and its peak."""
    raise NotImplementedError


@hookspec(firstresult=True)
def calrt_refuse_nodes(device: Any, graph: Graph) -> Mapping[Node, str]:
    """Name the nodes that the device cannot run, each with the reason; the host runs those.

    Without this hook, the backend is given the whole model as it was read.
    """
    raise NotImplementedError


@hookspec(firstresult=True)
def calrt_configure(device: Any, model: ModelSource, options: LoadOptions) -> Any:
    """Compile a model and put its weights on the device. Return the object that stands for it."""


@hookspec(firstresult=True)
def calrt_release(device: Any, configured: Any) -> None:
    """Free all that `calrt_configure` took. None of the model's requests is running."""


@hookspec(firstresult=True)
def calrt_infer(device: Any, configured: Any, request: Request) -> Sequence[Any]:
    """Run one request, and return its outputs in graph order as arrays that the caller may keep.

    At most `DeviceInfo.slots` requests run on a device at once. Raise `DeviceLostError` to have a
    pool try another device.
    """
    raise NotImplementedError


@hookspec(firstresult=True)
def calrt_submit(device: Any, configured: Any, request: Request) -> Future[Sequence[Any]]:
    """Start one request on a device that completes by itself, and return a future of its outputs.

    Settle it from any thread, and only once the device has let go of the request: its slot, inputs
    and buffers are kept until then, even if it is cancelled. The core never cancels the future
    itself. It tells through `request.on_cancel` and `request.seat`.
    """
    raise NotImplementedError


@hookspec(firstresult=True)
def calrt_infer_resident(
    device: Any, configured: Any, request: Request, outputs: Sequence[Any]
) -> Future[None] | None:
    """Run one request between tensors in device memory, with no host copies.

    `request.inputs` holds a `DeviceTensor` for each input, or an array for one set as a CSR.
    `outputs` holds a `DeviceTensor` to fill for each output. A backend with `calrt_submit` may
    return a future, by the same rules.
    """


@hookspec(firstresult=True)
def calrt_output_types(
    device: Any, configured: Any, inputs: Sequence[TensorType]
) -> Sequence[TensorType]:
    """Give the outputs' types for inputs of these types, so that buffers can size themselves.

    Raise `UnsupportedError` if they depend on the data.
    """
    raise NotImplementedError


@hookspec(firstresult=True)
def calrt_activation_bytes(device: Any, configured: Any, inputs: Sequence[TensorType]) -> int:
    """Give the working memory of one request with inputs of these types, for `model.info`."""
    raise NotImplementedError


@hookspec(firstresult=True)
def calrt_infer_brief(configured: Any, inputs: Sequence[Any]) -> Sequence[Any] | None:
    """Give the outputs at once, if that surely takes about 0.2 ms or less. Otherwise give None.

    It runs on the caller's thread, which costs less than waking a worker, so it must not block.
    It takes no slot, and a model has one such call at a time. If it gives None or raises, the
    request goes to `calrt_infer`.
    """
    raise NotImplementedError


@hookspec(firstresult=True)
def calrt_step(
    device: Any, configured: Any, request: Request, steps: Sequence[Step]
) -> Sequence[tuple[Sequence[Any], State]]:
    """Run one step of each of several sessions as a batch, and keep their states on the device.

    For each step, give the outputs that `step.carry.returned` names, and a new `State`. The one
    that it started from must stay as it is. Raise `UnsupportedError` if the steps do not merge:
    they then come one by one. Without this hook the core carries the state through `calrt_infer`.
    """
    raise NotImplementedError


@hookspec(firstresult=True)
def calrt_step_brief(
    configured: Any, steps: Sequence[Step]
) -> Sequence[tuple[Sequence[Any], State]] | None:
    """Is to `calrt_step` what `calrt_infer_brief` is to `calrt_infer`.

    Each step after the first may add 0.03 ms, which is what it would cost to queue it.
    """
    raise NotImplementedError
