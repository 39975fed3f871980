"""An open board: it runs requests, and lets an application watch them and make them fail."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import NamedTuple

import numpy as np

from calrt_async.backend import (
    Graph,
    Host,
    Link,
    LoadOptions,
    Request,
    SimulatedDevice,
    Simulator,
    StepInfo,
)
from calrt_async.errors import ClosedError
from calrt_zynqmp.boards import BOARDS, CLOCK_HZ, Cost
from calrt_zynqmp.driver import Call, Driver
from calrt_zynqmp.driver.formats import HALF_BYTES
from calrt_zynqmp.lowering.program import DOWNLOAD, UPLOAD, FpgaProgram, LayerTiming
from calrt_zynqmp.settings import Settings


class FpgaSimulator(Simulator):
    """What an application reaches as `device.simulator`."""

    def __init__(self, fpga: "Fpga") -> None:
        super().__init__(fpga)
        self._driver = fpga.driver
        self._profiles = fpga.profiles

    def trace(self) -> AbstractContextManager[list[Call]]:
        """List the ioctls that the device gets within the block."""
        return self._driver.trace()

    @contextmanager
    def profile(self) -> Iterator[list[LayerTiming]]:
        """List the modelled cost of each layer that the device runs within the block."""
        token = object()
        layers = self._profiles[token] = []
        try:
            yield layers
        finally:
            del self._profiles[token]


class Loaded(NamedTuple):
    program: FpgaProgram
    power_cycle: int


class Fpga(SimulatedDevice):
    def __init__(self, name: str, settings: Settings, host: Host) -> None:
        super().__init__(name, host, watchdog=settings.watchdog, pace=settings.pace)
        self.driver = Driver(name, settings)
        self.filter_cap = settings.filter_cap
        self.profiles: dict[object, list[LayerTiming]] = {}
        self.simulator = FpgaSimulator(self)
        self._board = BOARDS[settings.board]
        self._link = Link(name, settings, self.faults.corrupt)

    def lose_memory(self, *, keep_peak: bool = True) -> None:
        super().lose_memory(keep_peak=keep_peak)
        with suppress(ClosedError):  # a closed board has no memory left to lose
            self.driver.reset(free_memory=True)

    def copy_to_device(self, address: int, data: np.ndarray) -> None:
        with self._powered(self.power_cycle), self.driver.exclusive():
            self._transfer(data.size, to_device=True)
            self.driver.write(address, data)
            self.driver.flush(address, data.size)

    def copy_from_device(self, address: int, out: np.ndarray) -> None:
        with self._powered(self.power_cycle), self.driver.exclusive():
            self._transfer(out.size, to_device=False)
            self.driver.invalidate(address, out.size)
            out[:] = self.driver.read(address, out.dtype, out.size)

    def configure(self, graph: Graph, options: LoadOptions) -> Loaded:
        power_cycle = self.power_cycle
        self.admit_allocation()
        with ExitStack() as undo:
            with self._powered(power_cycle):
                program = FpgaProgram(self.driver, graph, options)
                undo.callback(program.release)
                self._transfer(program.weight_bytes, to_device=True)
            undo.pop_all()
        return Loaded(program, power_cycle)

    def infer(self, model: Loaded, request: Request) -> list[np.ndarray]:
        arrival = time.monotonic()
        stall = self.admit(request, since=model.power_cycle)
        layers: list[LayerTiming] = []

        def on_layer(layer: LayerTiming, start: float, end: float) -> None:
            layers.append(layer)
            transfer = layer.op_type in (UPLOAD, DOWNLOAD)
            if transfer:
                request.transfer_time += end - start
            if request.on_step is not None:
                kind = layer.op_type if transfer else "fpga"
                step = StepInfo(layer.name, kind, 2 * layer.macs, layer.nbytes)
                request.on_step(step, start, end, modelled=layer.modelled_time)

        with self._powered(model.power_cycle):
            outputs = model.program.run(
                request.inputs, request.seat, on_layer, self._link.count_replays
            )
        for profile in list(self.profiles.values()):
            profile.extend(layers)
        upload, download = (
            sum(layer.modelled_time for layer in layers if layer.op_type == kind)
            for kind in (UPLOAD, DOWNLOAD)
        )
        compute = sum(x.modelled_time for x in layers if x.op_type not in (UPLOAD, DOWNLOAD))
        self.record_request(
            request,
            arrival=arrival,
            stall=stall,
            nbytes=(sum(x.nbytes for x in request.inputs), sum(y.nbytes for y in outputs)),
            seconds=(upload, compute, download),
        )
        return outputs

    @contextmanager
    def _powered(self, since: int) -> Iterator[None]:
        """Whatever comes of work that the power left half-way, the error is that of the loss."""
        self.require_power(since=since)
        try:
            yield
        finally:
            self.require_power(since=since)

    def _transfer(self, nbytes: int, *, to_device: bool) -> None:
        """A copy outside a request costs one pass of the cache over its bytes, for each try."""
        tries = 1 + self._link.count_replays()
        cycles = tries * self._board.cycles(Cost(elements=nbytes // HALF_BYTES))
        self.record_copy(nbytes=nbytes, seconds=cycles / CLOCK_HZ, to_device=to_device)
