"""The plugin's hooks. Discovery imports this module, so the rest loads only when it is needed."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from calrt_async.backend import BackendInfo, DeviceInfo, MemoryUsage, hookimpl, parse_settings
from calrt_zynqmp.settings import Settings

if TYPE_CHECKING:
    import numpy as np

    from calrt_async.backend import Graph, Host, LoadOptions, ModelSource, Node, Request
    from calrt_zynqmp.simulator import Fpga, FpgaSimulator, Loaded

NAME = "zynqmp"


@hookimpl
def calrt_backend() -> BackendInfo:
    return BackendInfo(name=NAME, api_version=1)


@hookimpl
def calrt_discover(settings: Mapping[str, Any]) -> list[DeviceInfo]:
    chosen = parse_settings(Settings, settings, backend=NAME)
    return [
        DeviceInfo(
            name=f"{NAME}:{index}",
            type="fpga",
            path=f"/sim/{NAME}/{index}",
            description=f"Simulated Zynq UltraScale+ {chosen.board.upper()} CNN accelerator",
            simulated=True,
            slots=chosen.slots,
            precision="int8",
            memory_bytes=chosen.memory_mb << 20,
        )
        for index in range(chosen.count)
    ]


@hookimpl
def calrt_open(info: DeviceInfo, settings: Mapping[str, Any], host: Host) -> Fpga:
    from calrt_zynqmp.simulator import Fpga

    return Fpga(info.name, parse_settings(Settings, settings, backend=NAME), host)


@hookimpl
def calrt_close(device: Fpga) -> None:
    device.driver.close()


@hookimpl
def calrt_reset(device: Fpga) -> None:
    device.reset()


@hookimpl
def calrt_simulator(device: Fpga) -> FpgaSimulator:
    return device.simulator


@hookimpl
def calrt_allocate(device: Fpga, nbytes: int) -> int:
    device.admit_allocation()
    return device.driver.malloc(nbytes)


@hookimpl
def calrt_free(device: Fpga, address: int) -> None:
    device.driver.free(address)


@hookimpl
def calrt_copy_to_device(device: Fpga, address: int, offset: int, data: np.ndarray) -> None:
    device.copy_to_device(address + offset, data)


@hookimpl
def calrt_copy_from_device(device: Fpga, address: int, offset: int, out: np.ndarray) -> None:
    device.copy_from_device(address + offset, out)


@hookimpl
def calrt_memory_usage(device: Fpga) -> MemoryUsage:
    return MemoryUsage(device.driver.diagnose_memory(), device.driver.memory_peak())


@hookimpl
def calrt_refuse_nodes(device: Fpga, graph: Graph) -> dict[Node, str]:
    from calrt_zynqmp.lowering.selection import refuse_nodes

    return refuse_nodes(graph, device.filter_cap)


@hookimpl
def calrt_configure(device: Fpga, model: ModelSource, options: LoadOptions) -> Loaded:
    return device.configure(model.graph, options)


@hookimpl
def calrt_release(configured: Loaded) -> None:
    configured.program.release()


@hookimpl
def calrt_infer(device: Fpga, configured: Loaded, request: Request) -> list[np.ndarray]:
    return device.infer(configured, request)
