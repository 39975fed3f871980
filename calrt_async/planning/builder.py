"""Collects the buffers and steps of one call, as a fragment that plans can place anywhere."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from calrt_async.core import limits
from calrt_async.core.open_sizes import now, same
from calrt_async.core.tensors import Shape, TensorType
from calrt_async.errors import ModelError
from calrt_async.kernels import table
from calrt_async.kernels.cache import KernelName
from calrt_async.ops.base import Operator
from calrt_async.planning.literals import Literals
from calrt_async.planning.plan import LITERALS, NumpyCall, Step
from calrt_async.planning.strides import Order, View, dense_strides

FIRST_SLOT = LITERALS + 1
"""In a fragment, regions from here stand for the call's inputs and then its own buffers."""

Room = Callable[[np.dtype, Shape, Order], View | None]
"""Offers part of a larger buffer for such a result, with evenly spaced rows in this order."""


def slot_and_offset(x: View) -> tuple[int, int]:
    """A value outside the fragment's slots has a negative one, and its address as the offset."""
    region = table.region_of(now(x.address))
    slot = region - FIRST_SLOT
    return slot, x.address if slot < 0 else x.address - table.region_address(region)


class Builder:
    def __init__(
        self,
        kernels: Mapping[KernelName, int],
        literals: Literals,
        inputs: int,
        invariant: Collection[int] = (),
    ) -> None:
        """Within a loop, `invariant` has the slots of the inputs that are the same in each trip."""
        self.kernels = kernels
        self._literals, self._first_buffer = literals, FIRST_SLOT + inputs
        self.sizes: list[int] = []
        self.words: list[int] = []
        self.steps: list[Step] = []
        self.overwrites: list[tuple[int, int]] = []
        self._invariant = set(invariant)
        self.early_words: list[int] = []
        self.early_steps: list[Step] = []
        """Those that run once, before the loop."""

    def derived(self, x: View, make: Callable[[], View]) -> View:
        """Call `make`, whose steps read only `x` and fill a buffer that no later step changes.

        If `x` is the same in each trip of a loop, they run before the first.
        """
        if not self._invariant or slot_and_offset(x)[0] not in self._invariant:
            return make()
        own, self.words, self.steps = (self.words, self.steps), self.early_words, self.early_steps
        y = make()
        self.words, self.steps = own
        self._invariant.add(slot_and_offset(y)[0])
        return y

    def empty(
        self, dtype: np.dtype, shape: Shape, order: Order | None = None, slack: int = 0
    ) -> View:
        """A new buffer, which lives from the first step that mentions it to the last."""
        limits.check_size(shape, dtype.itemsize)
        address = table.region_address(self._first_buffer + len(self.sizes))
        self.sizes.append(math.prod(shape) * dtype.itemsize + slack)
        return View(dtype, shape, None, dense_strides(shape, dtype.itemsize, order), address)

    def result(self, dtype: np.dtype, shape: Shape, order: Order, room: Room | None) -> View:
        """Where the last step of a call is to write: in the room, if it fits there."""
        return (room and room(dtype, shape, order)) or self.empty(dtype, shape, order)

    def shrink(self, x: View, nbytes: int) -> None:
        """Give the new buffer `x` another size. It then takes no other's place."""
        slot = slot_and_offset(x)[0]
        self.sizes[slot + FIRST_SLOT - self._first_buffer] = nbytes
        self.overwrites = [pair for pair in self.overwrites if pair[0] != slot]

    def take_back(self, count: int) -> tuple[list[Step], list[int]]:
        """Remove the last steps, and give them with their words."""
        steps = self.steps[-count:]
        words = self.words[-sum([step.words for step in steps]) :]
        del self.steps[-count:], self.words[-len(words) :]
        return steps, words

    def constant(self, array: np.ndarray) -> View:
        return self.placed(View(array.dtype, array.shape, array))

    def placed(self, x: View) -> View:
        """`x`, with an address even if it is known only by value."""
        if x.value is not None and same(x.address, 0):
            x.address = self._literals.address(x.value)
            x.strides = dense_strides(x.shape, x.dtype.itemsize)
        return x

    def may_overwrite(self, out: View, operands: Sequence[View]) -> None:
        """Say that the step which fills `out` reads each operand only where it then writes.

        The linker gives `out` the place of one that dies there, which spares fetching new lines.
        """
        for x in operands:
            slot, offset = slot_and_offset(x)
            if slot >= 0 and x.dtype == out.dtype and same(offset, 0):
                axes = zip(out.shape, x.strides, out.strides, strict=True)
                if all(same(a, b) or same(n, 1) for n, a, b in axes):
                    self.overwrites.append((slot_and_offset(out)[0], slot))

    def add(
        self,
        kind: str,
        function: int,
        tasks: int,
        record: Sequence[int],
        flops: int,
        nbytes: int,
        numpy: NumpyCall | None = None,
        *,
        waves: int = 1,
    ) -> None:
        """`tasks` are those of one wave."""
        if numpy is None and len(record) > table.MAX_RECORD_WORDS:
            raise ModelError("a step has too many axes and operands")
        if (parts := tasks * waves) > table.MAX_TASKS:
            raise ModelError(f"a step has {parts:,} parts; the limit is {table.MAX_TASKS:,}")
        self.steps.append(Step(kind, flops, nbytes, table.HEADER_WORDS + len(record), tasks, numpy))
        counts = tasks + (waves - 1) * (1 << table.WAVES_SHIFT)
        self.words += (function, counts, len(record), *record)

    def add_numpy(
        self, op: Operator, inputs: Sequence[View | None], results: Sequence[TensorType]
    ) -> list[View]:
        """Its record only lists the addresses, so that they stay alive and get placed."""
        outputs = [self.empty(y.dtype, y.shape) for y in results]
        stored = [x for x in (*inputs, *outputs) if x is not None and x.value is None]
        record, nbytes = [x.address for x in stored], sum(x.nbytes for x in stored)
        self.add("numpy", 0, 1, record, 0, nbytes, NumpyCall(op, inputs, outputs))
        return outputs
