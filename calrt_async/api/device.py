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
    """An open device. `Runtime.device` gives it, and it lasts until `release` or the runtime's end.

    What the backend does not offer raises `UnsupportedError`. Methods that return a future start
    at once: await the future, or call its `result`, to wait for the end.
    """

    def __init__(
        self,
        device: OpenDevice,
        supervisor: Supervisor,
        load: Callable[..., Model],
        kept: set[Device],
    ) -> None:
        self._device = device
        self._supervisor = supervisor
        self._load = load
        self._slots = supervisor.slots_of(device)
        self._models: dict[str, Model] = {}
        self._kept = kept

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
    def models(self) -> dict[str, Model]:
        """By name, those that `configure` has loaded, and that are still loaded."""
        return {name: model for name, model in self._models.items() if not model.closed}

    @property
    def simulator(self) -> Any:
        """A simulated device's controls, such as `unplug` and `replug`."""
        self._supervisor.slots_of(self._device)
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
        return self._supervisor.stats(self._slots)

    def configure(self, calbin: Any) -> Future[dict[str, Model]]:
        """Load every model of a calbin on this device, or none if one fails.

        The device keeps them in `models` until a reset, so the caller need not.
        """
        self._supervisor.slots_of(self._device)
        return self._supervisor.start_load(lambda: self._load_all(calbin))

    def reset_configuration(self) -> Future[None]:
        """Take all models off the device. Each configures itself again on its next request.

        Running requests fail with `DeviceError`. Queued ones run afterwards. Buffers are kept.
        The device forgets its `models`, so those that nothing else refers to are unloaded.
        """
        self._keep({})
        return self._supervisor.reset(self._device, hardware=False)

    def reset(self) -> Future[None]:
        """Like `reset_configuration`, and return the device to its power-on state as well."""
        self._keep({})
        return self._supervisor.reset(self._device, hardware=True)

    def release(self) -> Future[None]:
        """Close this device alone, once the requests that were accepted for it have ended.

        Pools carry on without it, and models that have no other device are unloaded. Afterwards
        this object raises `ClosedError`, and `Runtime.device` or a load opens the device afresh.
        """
        releasing = self._supervisor.release(self._device)
        self._keep({})
        return releasing

    def __repr__(self) -> str:
        return f"<Device {self.name}{' (lost)' * self.lost}>"

    def _keep(self, models: dict[str, Model]) -> None:
        self._models = models
        (self._kept.add if models else self._kept.discard)(self)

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
        self._keep(self.models | models)
        return models
