"""A device, as applications see it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from calrt_async.errors import InputError, UnsupportedError

if TYPE_CHECKING:
    from calrt_async.api.model import Model
    from calrt_async.backend.types import DeviceInfo, MemoryUsage, PowerMode
    from calrt_async.devices.open_device import OpenDevice
    from calrt_async.scheduler.future import Future
    from calrt_async.scheduler.stats import Stats
    from calrt_async.scheduler.supervisor import Supervisor


class Device:
    """An open device. `Runtime.device` gives it, and it closes with its runtime.

    What the backend does not offer raises `UnsupportedError`. Methods that return a future start
    at once: await the future, or call its `result`, to wait for the end.
    """

    def __init__(
        self, device: OpenDevice, supervisor: Supervisor, load: Callable[..., Model]
    ) -> None:
        self._device = device
        self._supervisor = supervisor
        self._load = load

    @property
    def name(self) -> str:
        return self._device.name

    @property
    def info(self) -> DeviceInfo:
        return self._device.info

    @property
    def lost(self) -> bool:
        """Whether it is unreachable. It returns by itself, as after a replug, or by `reset`."""
        return self._device.lost

    @property
    def simulator(self) -> Any:
        """A simulated device's controls, such as `unplug` and `replug`."""
        self._supervisor.check_open()
        hook = self._device.hooks.simulator
        controls = hook(self._device.handle) if hook else None
        if controls is None:
            raise UnsupportedError(f"{self.name} has no simulator controls")
        return controls

    @property
    def power_mode(self) -> PowerMode:
        """Either "balance", as it is after a reset, or "high_performance"."""
        return self._device.power_mode

    @power_mode.setter
    def power_mode(self, mode: PowerMode) -> None:
        self._device.set_power_mode(mode)

    def memory(self) -> MemoryUsage:
        """Bytes of device memory in use, and their peak."""
        return self._device.memory_usage()

    def stats(self) -> Stats:
        """The requests that ran here, and those queued that may."""
        return self._supervisor.stats(self._device)

    def configure(self, calbin: Any) -> Future[dict[str, Model]]:
        """Load every model of a calbin on this device, or none if one fails."""
        return self._supervisor.start_load(lambda: self._load_all(calbin))

    def reset_configuration(self) -> Future[None]:
        """Take all models off the device. Each configures itself again on its next request.

        Running requests fail with `DeviceError`. Queued ones run afterwards. Buffers are kept.
        """
        return self._supervisor.reset(self._device, hardware=False)

    def reset(self) -> Future[None]:
        """Like `reset_configuration`, and return the device to its power-on state as well."""
        return self._supervisor.reset(self._device, hardware=True)

    def __repr__(self) -> str:
        return f"<Device {self.name}{' (lost)' * self.lost}>"

    def _load_all(self, calbin: Any) -> dict[str, Model]:
        from calrt_async.formats.sources import model_names

        names = model_names(calbin)
        if names is None:
            raise InputError("configure takes a calbin; Runtime.load takes ONNX models too")
        models: dict[str, Model] = {}
        try:
            for name in names:
                models[name] = self._load(calbin, name=name, device=self.name)
        except BaseException:
            for model in models.values():
                model.unload().result()
            raise
        return models
