"""A model on the NPU, and the device memory in which one of its requests runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import attrs
import numpy as np

from calrt_async.engine.executor import Executor
from calrt_async.engine.program import Program

if TYPE_CHECKING:
    from calrt_async.backend.npu.chip import Npu
    from calrt_async.backend.types import LoadOptions
    from calrt_async.core.graph import ModelSource


@attrs.define(eq=False, kw_only=True)
class ConfiguredModel:
    npu: Npu
    source: ModelSource
    options: LoadOptions
    program: Program
    weights_address: int
    power_cycle: int
    """The weights are gone once the NPU's own count has moved past this."""
    idle: list[Workspace] = attrs.field(factory=list)
    """Kept from earlier requests. Popping one, which is atomic, makes it the taker's own."""

    def drop_idle(self) -> None:
        while True:
            try:
                workspace = self.idle.pop()
            except IndexError:
                return
            workspace.close()


class Workspace:
    """Room for one request's inputs, arena and outputs. It is its executor's `Memory`."""

    def __init__(self, model: ConfiguredModel) -> None:
        self._npu = model.npu
        self._blocks: dict[int, tuple[int, int]] = {}
        self.reserved_bytes = 0
        self._input_types: list[tuple[tuple[int, ...], np.dtype]] = []
        self._input_blocks: list[np.ndarray] = []
        self._inputs: list[np.ndarray] = []
        self.input_bytes = 0
        weights = self._npu.memory.view(model.weights_address)
        self.executor = Executor(model.program, memory=self, weights=weights)

    def allocate(self, nbytes: int) -> np.ndarray:
        memory = self._npu.memory
        address = self._npu.reserve(nbytes)
        block, reserved = memory.view(address), memory.reserved(address)
        self._blocks[id(block)] = address, reserved
        self.reserved_bytes += reserved
        return block

    def free(self, block: np.ndarray) -> None:
        address, reserved = self._blocks.pop(id(block))
        self.reserved_bytes -= reserved
        self._npu.memory.free(address)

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
        self.executor.close()
        # By the ledger, since a run that failed half-way may have left blocks of its own.
        for address, _ in self._blocks.values():
            self._npu.memory.free(address)
        self._blocks.clear()

    def _free_inputs(self) -> None:
        while self._input_blocks:
            self.free(self._input_blocks.pop())
        self._input_types, self._inputs, self.input_bytes = [], [], 0
