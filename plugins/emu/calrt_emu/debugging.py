"""What `emu` adds to the NPU: checked reads, and every intermediate tensor on request."""

import contextlib
import math
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from calrt_async.backend import (
    ConfiguredModel,
    DeviceInfo,
    DeviceTensor,
    Executor,
    Host,
    Npu,
    NpuSettings,
    Program,
    Request,
    Simulator,
    State,
    Step,
    compile_graph,
)
from calrt_async.errors import DeviceError
from calrt_emu.written import WrittenRanges

Capture = list[dict[str, Any]]


class EmuSimulator(Simulator):
    def __init__(self, npu: "DebuggingNpu") -> None:
        super().__init__(npu)
        self._captures = npu.captures

    @contextlib.contextmanager
    def capture(self) -> Iterator[Capture]:
        """Within the block, each request adds a dict of all its tensors, by name, to the list."""
        runs: Capture = []
        self._captures[id(runs)] = runs
        try:
            yield runs
        finally:
            del self._captures[id(runs)]


class DebuggingNpu(Npu):
    def __init__(self, info: DeviceInfo, settings: NpuSettings, host: Host) -> None:
        self.captures: dict[int, Capture] = {}
        self._written: dict[int, WrittenRanges] = {}
        self._exposed: dict[ConfiguredModel, Program] = {}
        self._compile_lock = threading.Lock()
        super().__init__(info, settings, host)
        self.simulator = EmuSimulator(self)

    def lose_memory(self, *, keep_peak: bool = True) -> None:
        super().lose_memory(keep_peak=keep_peak)
        self._written.clear()

    def free(self, address: int) -> None:
        super().free(address)
        self._written.pop(address, None)

    def copy_to_device(self, address: int, offset: int, data: np.ndarray) -> None:
        super().copy_to_device(address, offset, data)
        self._mark_written(address, offset, data.nbytes)

    def copy_from_device(self, address: int, offset: int, out: np.ndarray) -> None:
        self._require_written("a copy to the host", address, offset, out.nbytes)
        super().copy_from_device(address, offset, out)

    def release(self, model: ConfiguredModel) -> None:
        super().release(model)
        if program := self._exposed.pop(model, None):
            program.close()

    def infer(
        self, model: ConfiguredModel, request: Request, into: Sequence[DeviceTensor] | None = None
    ) -> Sequence[Any]:
        if into is not None:
            for tensor in into:
                # A request that fails half-way leaves nothing worth reading.
                self._written.pop(tensor.address, None)
            for info, x in zip(model.program.inputs, request.inputs, strict=True):
                if isinstance(x, DeviceTensor):
                    self._require_written(f"input {info.name!r}", x.address, 0, _nbytes(x))
        outputs = super().infer(model, request, into)
        for tensor in into or ():
            self._mark_written(tensor.address, 0, _nbytes(tensor))
        if self.captures:
            self._capture(model, self.resolve(request.inputs), request)
        return outputs

    def step(
        self, model: ConfiguredModel, request: Request, steps: Sequence[Step]
    ) -> list[tuple[Sequence[Any], State]]:
        results = super().step(model, request, steps)
        for step in steps if self.captures else ():
            self._capture(model, [step.value(info.name) for info in model.program.inputs], request)
        return results

    def _mark_written(self, address: int, offset: int, nbytes: int) -> None:
        self._written.setdefault(address, WrittenRanges()).add(offset, offset + nbytes)

    def _require_written(self, reader: str, address: int, offset: int, nbytes: int) -> None:
        self.memory.view(address, offset, nbytes)  # freed or out of bounds is the better message
        gap = self._written.get(address, WrittenRanges()).first_gap(offset, offset + nbytes)
        if gap is not None:
            raise DeviceError(f"{self.name}: {reader} reads unwritten memory, from byte {gap:,}")

    def _capture(self, model: ConfiguredModel, inputs: Sequence[Any], request: Request) -> None:
        """Run again with every value as an output, since fused steps never store most of them."""
        program = self._exposing_all(model)
        with contextlib.closing(Executor(program)) as executor:
            values = executor.run(inputs, request.seat)
        tensors = {info.name: value for info, value in zip(program.outputs, values, strict=True)}
        for runs in list(self.captures.values()):
            runs.append(tensors)

    def _exposing_all(self, model: ConfiguredModel) -> Program:
        with self._compile_lock:
            if model not in self._exposed:
                graph = model.source.graph
                names = [info.name for info in graph.inputs]
                names += [name for node in graph.nodes for name in node.outputs if name]
                self._exposed[model] = compile_graph(
                    graph.exposing(names),
                    operators=model.options.operators,
                    disable=model.options.disable,
                    precision=model.options.precision,
                )
            return self._exposed[model]


def _nbytes(tensor: DeviceTensor) -> int:
    return math.prod(tensor.shape) * tensor.dtype.itemsize
