"""Collects the buffers and steps of one call, as a fragment that plans can place anywhere."""

import math
import os
from collections.abc import Mapping, Sequence

import numpy as np

from calrt_async.core import limits
from calrt_async.core.tensors import ALIGNMENT, Shape, TensorType
from calrt_async.errors import ModelError
from calrt_async.kernels import table
from calrt_async.kernels.loader import KernelName
from calrt_async.kernels.target import target
from calrt_async.ops.base import Operator
from calrt_async.planning.plan import LITERALS, NumpyCall, Step
from calrt_async.planning.strides import Order, View, dense_strides

FIRST_SLOT = LITERALS + 1
"""In a fragment, regions from here stand for the call's inputs and then its own buffers."""

# Tasks depend on the machine but not on the thread budget, so that one plan serves any team.
_CORES = os.cpu_count() or 1
_SHORTEST_TASK_NS = 2_500  # below this, handing a task over costs more than it saves
_LONGEST_TASK_NS = 1_000_000  # so that cancellation is prompt
_BYTES_PER_NS = 40


def slot_and_offset(x: View) -> tuple[int, int]:
    """A value outside the fragment's slots has a negative one, and its address as the offset."""
    slot = table.region_of(x.address) - FIRST_SLOT
    return slot, x.address if slot < 0 else x.address & table.OFFSET_MASK


class Literals:
    """A plan's own small constants, each stored once."""

    def __init__(self) -> None:
        self.content = bytearray()
        self._addresses: dict[bytes, int] = {}

    def address(self, content: bytes) -> int:
        if content not in self._addresses:
            self._addresses[content] = table.region_address(LITERALS) + len(self.content)
            self.content += content + bytes(-len(content) % ALIGNMENT)
        return self._addresses[content]


class Builder:
    def __init__(self, kernels: Mapping[KernelName, int], literals: Literals, inputs: int) -> None:
        self.kernels = kernels
        self._literals, self._first_buffer = literals, FIRST_SLOT + inputs
        self.sizes: list[int] = []
        self.words: list[int] = []
        self.steps: list[Step] = []
        self.overwrites: list[tuple[int, int]] = []

    def empty(
        self, dtype: np.dtype, shape: Shape, order: Order | None = None, slack: int = 0
    ) -> View:
        """A new buffer, which lives from the first step that mentions it to the last."""
        limits.check_size(shape, dtype.itemsize)
        address = table.region_address(self._first_buffer + len(self.sizes))
        self.sizes.append(math.prod(shape) * dtype.itemsize + slack)
        return View(dtype, shape, None, dense_strides(shape, dtype.itemsize, order), address)

    def constant(self, array: np.ndarray) -> View:
        return self.placed(View(array.dtype, array.shape, array))

    def placed(self, x: View) -> View:
        """`x`, with an address even if it is known only by value."""
        if not x.address and x.value is not None:
            x.address = self._literals.address(x.value.tobytes())
            x.strides = dense_strides(x.shape, x.dtype.itemsize)
        return x

    def may_overwrite(self, out: View, operands: Sequence[View]) -> None:
        """Say that the step which fills `out` reads each operand only where it then writes.

        The linker gives `out` the place of one that dies there, which spares fetching new lines.
        """
        for x in operands:
            axes = zip(out.shape, x.strides, out.strides, strict=True)
            alike = x.dtype == out.dtype and all(n == 1 or a == b for n, a, b in axes)
            slot, offset = slot_and_offset(x)
            if alike and slot >= 0 and not offset:
                self.overwrites.append((slot_and_offset(out)[0], slot))

    def nanoseconds(self, flops: float, nbytes: float) -> float:
        """A rough guess for one thread."""
        return flops / (6 * target().lanes) + nbytes / _BYTES_PER_NS

    def tasks(self, flops: float, nbytes: float, each_core: int = 8) -> int:
        """Into how many tasks a step of this cost is best divided."""
        time = self.nanoseconds(flops, nbytes)
        count = int(max(min(time / _SHORTEST_TASK_NS, each_core * _CORES), time / _LONGEST_TASK_NS))
        return max(1, count - count % (_CORES if count > _CORES else 2))

    def add(
        self,
        kind: str,
        function: int,
        tasks: int,
        record: Sequence[int],
        flops: int,
        nbytes: int,
        numpy: NumpyCall | None = None,
    ) -> None:
        if numpy is None and len(record) > table.MAX_RECORD_WORDS:
            raise ModelError("a step has too many axes and operands")
        if tasks > table.MAX_TASKS:
            raise ModelError(f"a step has {tasks:,} parts; the limit is {table.MAX_TASKS:,}")
        time = math.inf if numpy else self.nanoseconds(flops, nbytes)
        self.steps.append(
            Step(kind, flops, nbytes, table.HEADER_WORDS + len(record), time, tasks, numpy)
        )
        self.words += (function, tasks, len(record), *record)

    def add_numpy(
        self, op: Operator, inputs: Sequence[View | None], results: Sequence[TensorType]
    ) -> list[View]:
        """Its record only lists the addresses, so that they stay alive and get placed."""
        outputs = [self.empty(y.dtype, y.shape) for y in results]
        stored = [x for x in (*inputs, *outputs) if x is not None and x.value is None]
        record, nbytes = [x.address for x in stored], sum(x.nbytes for x in stored)
        self.add("numpy", 0, 1, record, 0, nbytes, NumpyCall(op, inputs, outputs))
        return outputs
