"""A model on the NPU, and the device memory in which one of its requests runs."""

from collections.abc import Callable, Sequence

import attrs
import numpy as np

from calrt_async.backend.memory import DeviceMemory
from calrt_async.backend.types import LoadOptions
from calrt_async.core.graph import ModelSource
from calrt_async.engine.executor import Executor
from calrt_async.engine.pool import ExecutorPool
from calrt_async.engine.program import Program
from calrt_async.engine.sessions.keeper import StateKeeper


@attrs.define(eq=False, kw_only=True)
class ConfiguredModel:
    source: ModelSource
    options: LoadOptions
    program: Program
    weights_address: int
    power_cycle: int
    """The weights are gone once the NPU's own count has moved past this."""
    workspaces: ExecutorPool["Workspace"]
    states: StateKeeper


class Workspace(Executor):
    """An executor whose inputs, arena and outputs lie in device memory, taken by `reserve`."""

    def __init__(
        self, program: Program, weights: int, ddr: DeviceMemory, reserve: Callable[[int], int]
    ) -> None:
        super().__init__(program, memory=self, weights=ddr.view(weights))
        self._ddr, self._reserve = ddr, reserve
        self._reserved: dict[int, tuple[int, int]] = {}
        self.reserved_bytes = 0
        self._input_types: list[tuple[tuple[int, ...], np.dtype]] = []
        self._input_blocks: list[np.ndarray] = []
        self._inputs: list[np.ndarray] = []
        self.input_bytes = 0

    def allocate(self, nbytes: int) -> np.ndarray:
        address = self._reserve(nbytes)
        block, reserved = self._ddr.view(address), self._ddr.reserved(address)
        self._reserved[id(block)] = address, reserved
        self.reserved_bytes += reserved
        return block

    def free(self, block: np.ndarray) -> None:
        address, reserved = self._reserved.pop(id(block))
        self.reserved_bytes -= reserved
        self._ddr.free(address)

    def room_for(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Device arrays like `inputs`. The last ones serve again while the types stay the same."""
        types = [(x.shape, x.dtype) for x in inputs]
        if types != self._input_types:
            self._free_inputs()
            for x in inputs:
                block = self.allocate(x.nbytes)
                self._input_blocks.append(block)
                self._inputs.append(np.ndarray(x.shape, x.dtype, block))
                self.input_bytes += x.nbytes
            self._input_types = types
        return self._inputs

    def close(self) -> None:
        super().close()
        # By the ledger, since a run that failed half-way may have left blocks of its own.
        for address, _ in self._reserved.values():
            self._ddr.free(address)
        self._reserved.clear()

    def _free_inputs(self) -> None:
        while self._input_blocks:
            self.free(self._input_blocks.pop())
        self._input_types, self._inputs, self.input_bytes = [], [], 0
