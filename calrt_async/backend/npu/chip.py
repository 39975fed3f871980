"""The NPU itself: it computes real results from the bytes that reached its memory."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from calrt_async.backend.memory import DeviceMemory
from calrt_async.backend.npu.link import Link
from calrt_async.backend.npu.roofline import Meter, Roofline
from calrt_async.backend.npu.settings import MEBIBYTE, NpuSettings
from calrt_async.backend.npu.simulated_device import SimulatedDevice
from calrt_async.backend.npu.simulator import Simulator
from calrt_async.backend.npu.workspace import ConfiguredModel, Workspace
from calrt_async.backend.types import DeviceTensor, MemoryUsage
from calrt_async.core.alarm import Alarm
from calrt_async.engine.pool import ExecutorPool
from calrt_async.engine.program import compile_graph
from calrt_async.engine.sessions.keeper import StateKeeper
from calrt_async.errors import DeviceMemoryError
from calrt_async.planning.plan import StepInfo

if TYPE_CHECKING:
    from calrt_async.backend.types import DeviceInfo, Host, LoadOptions, PowerMode, Request
    from calrt_async.core.graph import ModelSource
    from calrt_async.core.steps import State, Step


class Npu(SimulatedDevice):
    """One simulated device. `NpuBackend` passes the hooks on to these methods."""

    def __init__(
        self, info: DeviceInfo, settings: NpuSettings, host: Host, link: type[Link] = Link
    ) -> None:
        super().__init__(
            info.name, host, watchdog=settings.watchdog, pace=settings.pace, overlap=settings.slots
        )
        self.memory = DeviceMemory(self.name, settings.memory_mb * MEBIBYTE)
        self.simulator = Simulator(self)
        self._settings = settings
        self._link = link(self.name, settings, self.faults.corrupt)
        self.half_duplex = self._link.half_duplex
        self._models: set[ConfiguredModel] = set()
        self.interrupts = Alarm(f"calrt-{self.name}")
        self.reset()

    # Power

    def reset(self) -> None:
        super().reset()
        self.set_power_mode("balance")

    def close(self) -> None:
        self.interrupts.stop()
        self.lose_memory()

    def set_power_mode(self, mode: PowerMode) -> None:
        self._roofline = Roofline(self._settings, mode)

    def lose_memory(self, *, keep_peak: bool = True) -> None:
        super().lose_memory(keep_peak=keep_peak)
        self.memory.clear(keep_peak=keep_peak)

    # Memory

    def allocate(self, nbytes: int) -> int:
        self.admit_allocation()
        return self.reserve(nbytes)

    def reserve(self, nbytes: int) -> int:
        """Allocate, if need be at the cost of the workspaces that no request is using."""
        self.require_power()
        try:
            return self.memory.allocate(nbytes)
        except DeviceMemoryError:
            for model in list(self._models):
                model.workspaces.close()
        return self.memory.allocate(nbytes)

    def free(self, address: int) -> None:
        self.memory.free(address)

    def memory_usage(self) -> MemoryUsage:
        """Idle workspaces do not count as used: whoever needs their room gets it."""
        models = [model for model in list(self._models) if model.power_cycle == self.power_cycle]
        idle = sum(each.reserved_bytes for model in models for each in list(model.workspaces.idle))
        usage = self.memory.usage()
        return MemoryUsage(max(usage.used - idle, 0), usage.peak)

    def copy_to_device(self, address: int, offset: int, data: np.ndarray) -> None:
        self._copy(data, self.memory.view(address, offset, data.nbytes), to_device=True)

    def copy_from_device(self, address: int, offset: int, out: np.ndarray) -> None:
        self._copy(self.memory.view(address, offset, out.nbytes), out, to_device=False)

    def _copy(self, source: np.ndarray, target: np.ndarray, *, to_device: bool) -> None:
        power_cycle = self.power_cycle
        seconds = self._link.transfer([source], [target], source.nbytes, to_device)
        self.require_power(since=power_cycle)
        self.record_copy(nbytes=source.nbytes, seconds=seconds, to_device=to_device)

    # Models

    def configure(self, source: ModelSource, options: LoadOptions) -> ConfiguredModel:
        power_cycle = self.power_cycle
        self.require_power(since=power_cycle)
        program = compile_graph(
            source.graph,
            operators=options.operators,
            disable=options.disable,
            precision=options.precision,
        )
        address = None
        try:
            address = self.allocate(program.weights.nbytes)
            self.copy_to_device(address, 0, program.weights)
            self.require_power(since=power_cycle)
        except BaseException:
            if address is not None:
                self.free(address)
            program.close()
            raise
        model = ConfiguredModel(
            source=source,
            options=options,
            program=program,
            weights_address=address,
            power_cycle=power_cycle,
            workspaces=ExecutorPool(
                partial(Workspace, program, address, self.memory, self.reserve)
            ),
            states=StateKeeper(program, self.memory, reserve=self.reserve),
        )
        self._models.add(model)
        return model

    def release(self, model: ConfiguredModel) -> None:
        model.states.close()
        model.workspaces.close()
        self._models.discard(model)
        self.free(model.weights_address)
        model.program.close()

    # Requests

    def infer(
        self, model: ConfiguredModel, request: Request, into: Sequence[DeviceTensor] | None = None
    ) -> Sequence[Any]:
        """Upload, compute and download; with `into`, leave the outputs in those device tensors."""

        def compute(workspace: Workspace, inputs: Sequence[Any]) -> tuple[Sequence[Any], float]:
            return self.compute(model, workspace, request, inputs, into)

        return self._serve(model, request, request.inputs, compute)

    def step(
        self, model: ConfiguredModel, request: Request, steps: Sequence[Step]
    ) -> list[tuple[Sequence[Any], State]]:
        """As `infer`, but only what the steps feed and return crosses the link."""
        states: list[State] = []
        fed = [x for step in steps for x in step.inputs.values()]
        compute = partial(self._compute_steps, model, request, steps, states)
        outputs, each = self._serve(model, request, fed, compute), len(steps[0].carry.returned)
        return [(outputs[i * each : (i + 1) * each], state) for i, state in enumerate(states)]

    def _compute_steps(
        self,
        model: ConfiguredModel,
        request: Request,
        steps: Sequence[Step],
        states: list[State],
        workspace: Workspace,
        inputs: Sequence[Any],
    ) -> tuple[list[Any], float]:
        arrived = iter(inputs)
        here = [x._replace(inputs={name: next(arrived) for name in x.inputs}) for x in steps]
        with Meter(self._roofline, request.on_step) as meter:
            results = model.states.step(
                here, workspace, request.seat, on_work=meter.on_work, on_step=meter.on_step
            )
        states += [state for _, state in results]
        return [y for ys, _ in results for y in ys], meter.seconds

    def _serve(
        self,
        model: ConfiguredModel,
        request: Request,
        values: Sequence[Any],
        run: Callable[[Workspace, Sequence[Any]], tuple[Sequence[Any], float]],
    ) -> Sequence[Any]:
        arrival = time.monotonic()
        stall = self.admit(request, since=model.power_cycle)
        workspace = model.workspaces.take()
        try:
            started = time.perf_counter()
            sent = _arrays(values)
            received = workspace.room_for(sent)
            bytes_in = workspace.input_bytes
            upload = self._link.transfer(sent, received, bytes_in, True)
            inputs = _replace_arrays(values, received)
            uploaded = time.perf_counter()
            if request.on_step is not None:
                step = StepInfo("inputs", "upload", 0, bytes_in)
                request.on_step(step, started, uploaded, modelled=upload)

            outputs, compute = run(workspace, inputs)

            computed = time.perf_counter()
            sent = _arrays(outputs)
            received = [np.empty(y.shape, y.dtype) for y in sent]
            bytes_out = sum([y.nbytes for y in sent])
            download = self._link.transfer(sent, received, bytes_out, False)
            downloaded = time.perf_counter()
            request.transfer_time = uploaded - started + downloaded - computed
            if request.on_step is not None:
                step = StepInfo("outputs", "download", 0, bytes_out)
                request.on_step(step, computed, downloaded, modelled=download)
        finally:
            model.workspaces.give_back(workspace)
        self.require_power(since=model.power_cycle)
        self.record_request(
            request,
            arrival=arrival,
            stall=stall,
            nbytes=(bytes_in, bytes_out),
            seconds=(upload, compute, download),
        )
        return _replace_arrays(outputs, received)

    def compute(
        self,
        model: ConfiguredModel,
        workspace: Workspace,
        request: Request,
        inputs: Sequence[Any],
        into: Sequence[DeviceTensor] | None,
    ) -> tuple[Sequence[Any], float]:
        """Run in device memory. Return the outputs that go to the host, and the modelled time."""
        out = None
        if into is not None:
            inputs, out = self.resolve(inputs), self.resolve(into)
        with Meter(self._roofline, request.on_step) as meter:
            outputs = workspace.run(
                inputs, request.seat, out=out, on_work=meter.on_work, on_step=meter.on_step
            )
        return outputs if out is None else (), meter.seconds

    def resolve(self, values: Sequence[Any]) -> list[Any]:
        """The values, with each `DeviceTensor` as an array over its memory."""
        return [
            np.ndarray(x.shape, x.dtype, self.memory.view(x.address))
            if isinstance(x, DeviceTensor)
            else x
            for x in values
        ]


def _arrays(values: Sequence[Any]) -> list[np.ndarray]:
    """The values that cross the link. Strings and sequences stay on the host."""
    return [x for x in values if isinstance(x, np.ndarray) and not x.dtype.hasobject]


def _replace_arrays(values: Sequence[Any], copies: list[np.ndarray]) -> Sequence[Any]:
    """The values, with those that crossed the link as they came out on the other side."""
    if len(copies) == len(values):
        return copies
    remaining = iter(copies)
    return [next(remaining) if _arrays([x]) else x for x in values]
