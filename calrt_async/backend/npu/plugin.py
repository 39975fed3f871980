"""The hooks of a backend that is the simulated NPU behind some transport."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from calrt_async.backend.hookspecs import hookimpl
from calrt_async.backend.npu.link import Link
from calrt_async.backend.npu.settings import MEBIBYTE, NpuSettings
from calrt_async.backend.settings import parse_settings
from calrt_async.backend.types import BackendInfo, DeviceInfo

if TYPE_CHECKING:
    import numpy as np

    from calrt_async.backend.npu.chip import Npu
    from calrt_async.backend.npu.simulator import Simulator
    from calrt_async.backend.npu.workspace import ConfiguredModel
    from calrt_async.backend.types import (
        DeviceTensor,
        Host,
        LoadOptions,
        MemoryUsage,
        PowerMode,
        Request,
    )
    from calrt_async.core.graph import ModelSource
    from calrt_async.core.steps import State, Step
    from calrt_async.core.tensors import TensorType


class NpuBackend:
    """A complete plugin. Subclass it, set the attributes, and name an instance as entry point."""

    name: str
    device_type: str
    settings_class: type[NpuSettings] = NpuSettings
    link_class: type[Link] = Link

    def describe(self, settings: Any) -> str:
        """One line for `DeviceInfo.description`."""
        return "Simulated NPU"

    def create_npu(self, info: DeviceInfo, settings: NpuSettings, host: Host) -> Npu:
        # Imported here because it brings in the compiler, which discovery must do without.
        from calrt_async.backend.npu.chip import Npu

        return Npu(info, settings, host, self.link_class)

    @hookimpl
    def calrt_backend(self) -> BackendInfo:
        return BackendInfo(name=self.name, api_version=1)

    @hookimpl
    def calrt_discover(self, settings: Mapping[str, Any]) -> list[DeviceInfo]:
        parsed = parse_settings(self.settings_class, settings, backend=self.name)
        return [
            DeviceInfo(
                name=f"{self.name}:{index}",
                type=self.device_type,
                path=f"/sim/{self.name}/{index}",
                description=self.describe(parsed),
                simulated=True,
                slots=parsed.slots,
                memory_bytes=parsed.memory_mb * MEBIBYTE,
                sram_bytes=parsed.sram_mb * MEBIBYTE,
                sram_mhz=parsed.sram_mhz,
            )
            for index in range(parsed.count)
        ]

    @hookimpl
    def calrt_open(self, info: DeviceInfo, settings: Mapping[str, Any], host: Host) -> Npu:
        parsed = parse_settings(self.settings_class, settings, backend=self.name)
        return self.create_npu(info, parsed, host)

    @hookimpl
    def calrt_close(self, device: Npu) -> None:
        device.close()

    @hookimpl
    def calrt_reset(self, device: Npu) -> None:
        device.reset()

    @hookimpl
    def calrt_set_power_mode(self, device: Npu, mode: PowerMode) -> None:
        device.set_power_mode(mode)

    @hookimpl
    def calrt_simulator(self, device: Npu) -> Simulator:
        return device.simulator

    @hookimpl
    def calrt_allocate(self, device: Npu, nbytes: int) -> int:
        return device.allocate(nbytes)

    @hookimpl
    def calrt_free(self, device: Npu, address: int) -> None:
        device.free(address)

    @hookimpl
    def calrt_copy_to_device(
        self, device: Npu, address: int, offset: int, data: np.ndarray
    ) -> None:
        device.copy_to_device(address, offset, data)

    @hookimpl
    def calrt_copy_from_device(
        self, device: Npu, address: int, offset: int, out: np.ndarray
    ) -> None:
        device.copy_from_device(address, offset, out)

    @hookimpl
    def calrt_memory_usage(self, device: Npu) -> MemoryUsage:
        return device.memory_usage()

    @hookimpl
    def calrt_configure(
        self, device: Npu, model: ModelSource, options: LoadOptions
    ) -> ConfiguredModel:
        return device.configure(model, options)

    @hookimpl
    def calrt_release(self, device: Npu, configured: ConfiguredModel) -> None:
        device.release(configured)

    @hookimpl
    def calrt_output_types(
        self, configured: ConfiguredModel, inputs: Sequence[TensorType]
    ) -> Sequence[TensorType]:
        return configured.program.measure(inputs).outputs

    @hookimpl
    def calrt_activation_bytes(
        self, configured: ConfiguredModel, inputs: Sequence[TensorType]
    ) -> int:
        return configured.program.measure(inputs).arena_bytes

    @hookimpl
    def calrt_infer(
        self, device: Npu, configured: ConfiguredModel, request: Request
    ) -> Sequence[Any]:
        return device.infer(configured, request)

    @hookimpl
    def calrt_infer_resident(
        self,
        device: Npu,
        configured: ConfiguredModel,
        request: Request,
        outputs: Sequence[DeviceTensor],
    ) -> None:
        device.infer(configured, request, outputs)

    @hookimpl
    def calrt_step(
        self, device: Npu, configured: ConfiguredModel, request: Request, steps: Sequence[Step]
    ) -> Sequence[tuple[Sequence[Any], State]]:
        return device.step(configured, request, steps)
