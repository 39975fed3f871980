"""Runs a program: one request at a time, in an arena of its own."""

import time
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np

from calrt_async.compiler.failures import raise_for
from calrt_async.compiler.inference import require_as_inferred
from calrt_async.compiler.stages import HostCall, Segment, Staged
from calrt_async.core.tensors import ALIGNMENT, TensorType, address_of, aligned_bytes
from calrt_async.engine.binding import Binding
from calrt_async.engine.host import run_on_host
from calrt_async.engine.program import Footprint, Program
from calrt_async.engine.repeat import Repeat, index_error
from calrt_async.errors import DeviceMemoryError, InputError
from calrt_async.kernels.table import FINISHED
from calrt_async.kernels.team import Seat
from calrt_async.ops.base import evaluate
from calrt_async.ops.control import NoPlan
from calrt_async.planning.plan import NumpyStep, Place, Plan, StepInfo, Stretch, Work

_Delivery = tuple[Sequence[np.ndarray] | None, dict[int, np.ndarray]]
"""The caller's arrays for the model's outputs, and those outputs that plans have written."""


class Memory(Protocol):
    """Where an executor keeps its arena and its outputs."""

    def allocate(self, nbytes: int) -> np.ndarray:
        """A flat uint8 array aligned to 64 bytes."""

    def free(self, block: np.ndarray) -> None:
        """Take back exactly an array that `allocate` gave."""


class HostMemory:
    def allocate(self, nbytes: int) -> np.ndarray:
        return aligned_bytes(nbytes)

    def free(self, block: np.ndarray) -> None:
        pass


class Executor:
    """The private state to run one request at a time: an arena that grows on demand.

    `weights` is a copy of `program.weights` to read instead (in device memory, say). `arena` is a
    fixed, caller-owned arena: too small or misaligned is an InputError.
    """

    def __init__(
        self,
        program: Program,
        *,
        memory: Memory | None = None,
        weights: np.ndarray | None = None,
        arena: np.ndarray | None = None,
    ) -> None:
        if weights is not None and not _is_block(weights, program.weights.size):
            raise InputError(f"the weights must be {program.weights.size} contiguous bytes")
        if arena is not None and not (_is_block(arena, 0) and arena.flags.writeable):
            raise InputError("the arena must be a writable, contiguous array of bytes")
        if arena is not None and arena.size and address_of(arena) % ALIGNMENT:
            raise InputError(f"the arena must be aligned to {ALIGNMENT} bytes")
        self._program, self._memory = program, memory or HostMemory()
        self._weights = program.weights if weights is None else weights
        self._fixed_arena, self._keeps_outputs = arena, memory is not None
        self._blocks: dict[Hashable, np.ndarray] = {}  # by output index or name; None for the arena
        self._binding: Binding | None = None
        self._repeat: Repeat | None = None
        self.held_bytes = self.used_bytes = 0
        """The memory that it keeps between runs, and how much of that the last run needed."""

        self._seat: Seat
        self._arena_used = 0
        self._on_work: Callable[[Work], None] | None = None
        self._on_step: Callable[[StepInfo, float, float], None] | None = None

    def run(
        self,
        inputs: Sequence[Any],
        seat: Seat,
        *,
        out: Sequence[np.ndarray] | None = None,
        on_work: Callable[[Work], None] | None = None,
        on_step: Callable[[StepInfo, float, float], None] | None = None,
    ) -> list[Any]:
        """Run on C-contiguous inputs of the declared dtypes, which are read in place.

        Without `memory`, outputs are fresh arrays that the caller owns. With it they lie in that
        memory and stay valid until the next `run` or `close`. With `out` they are written to those
        contiguous arrays, whose types must match (InputError) and which must not overlap an input.
        Sequences and strings always stay on the host. `on_step` gets `perf_counter` start and end.
        """
        try:
            repeat, is_plain = self._repeat, out is None and on_work is None and on_step is None
            if is_plain and repeat is not None and repeat.segment is self._program.direct_segment:
                try:
                    outputs = repeat.run(self._program.sole_inputs(inputs), seat)
                except NoPlan:
                    outputs = None
                if outputs is not None:
                    return outputs
            self._seat, self._on_work, self._on_step = seat, on_work, on_step
            return self._run_afresh(inputs, out)
        except MemoryError as error:
            raise DeviceMemoryError(f"the host is out of memory: {error}") from error

    def run_derived(
        self, program: Program, inputs: Sequence[Any], seat: Seat, **watchers: Any
    ) -> list[Any]:
        """`run` for a program that was derived from this one's, in the same memory."""
        own, self._program = self._program, program
        try:
            return self.run(inputs, seat, **watchers)
        finally:
            self._program = own

    def close(self) -> None:
        """Give all memory back."""
        self._binding, self._repeat, self.held_bytes = None, None, 0
        while self._blocks:
            self._memory.free(self._blocks.popitem()[1])

    def _run_planned(
        self,
        plan: Plan,
        inputs: Sequence[Any],
        outputs: list[np.ndarray],
        seat: Seat,
        on_work: Callable[[Work], None] | None = None,
        on_step: Callable[[StepInfo, float, float], None] | None = None,
    ) -> None:
        """For `ragged.py`, which finds plans itself and places their outputs in `_block`s."""
        self._seat, self._on_work, self._on_step, self._repeat = seat, on_work, on_step, None
        try:
            self._run_plan(plan, inputs, outputs)
        finally:
            self._on_work = self._on_step = None

    def _arena_and_weights(self, arena_bytes: int) -> tuple[np.ndarray, np.ndarray]:
        """For `ragged.py` too, to run plans on."""
        self._binding = self._repeat = None  # They hold the arena, which may have to grow.
        return self._block(None, arena_bytes), self._weights

    def _run_afresh(self, inputs: Sequence[Any], out: Sequence[np.ndarray] | None) -> list[Any]:
        program, self._repeat = self._program, None
        self._arena_used = self.used_bytes = 0
        try:
            staged, segment = program.staged, program.direct_segment
            if segment is not None:
                inputs = program.sole_inputs(inputs)
                try:
                    return self._run_direct(segment, inputs, out)
                except NoPlan:
                    if segment.fallback is None:
                        raise
                    staged = segment.fallback
            delivered: dict[int, np.ndarray] = {}
            results = self._run_stages(staged, {}, inputs, (out, delivered))
            return [
                delivered[index] if index in delivered else self._copy_out(index, y, out)
                for index, y in enumerate(results)
            ]
        finally:
            self._on_work = self._on_step = None
            self.used_bytes += self._arena_used

    def _run_direct(
        self, segment: Segment, inputs: Sequence[Any], out: Sequence[np.ndarray] | None
    ) -> list[np.ndarray]:
        plan = self._program.plan(segment, inputs, self._seat.raise_if_cancelled)
        outputs = []
        for index, y in enumerate(plan.outputs):
            outputs.append(self._output(index, y, out))
        self._run_plan(plan, inputs, outputs)
        is_native = len(plan.schedule) == 1 and isinstance(plan.schedule[0], Stretch)
        if is_native and self._binding and out is None and not self._keeps_outputs:
            self._repeat = Repeat(segment, inputs, self._binding)
        return outputs

    def _block(self, key: Hashable, nbytes: int) -> np.ndarray:
        block = self._blocks.get(key)
        if block is None or block.size < nbytes:
            if block is not None:
                self._memory.free(self._blocks.pop(key))
            block = self._blocks[key] = self._memory.allocate(max(nbytes, 1))
            self.held_bytes = sum(each.size for each in self._blocks.values())
        return block

    def _output(self, index: int, y: TensorType, out: Sequence[np.ndarray] | None) -> np.ndarray:
        if out is None and self._keeps_outputs:
            self.used_bytes += y.nbytes
            return np.ndarray(y.shape, y.dtype, self._block(index, y.nbytes))
        if out is None:
            return np.empty(y.shape, y.dtype)
        given = out[index]
        if (given.shape, given.dtype) != (y.shape, y.dtype) or not given.flags.carray:
            raise InputError(
                f"output {self._program.outputs[index].name!r} is {y.dtype} {list(y.shape)}, and "
                f"needs a contiguous, writable array of that, not {given.dtype} {list(given.shape)}"
            )
        return given

    def _copy_out(self, index: int, y: Any, out: Sequence[np.ndarray] | None) -> Any:
        if isinstance(y, np.ndarray) and not y.dtype.hasobject:
            target = self._output(index, TensorType.of(y), out)
            target[...] = y
            return target
        if out is not None:
            raise InputError(
                f"output {self._program.outputs[index].name!r} is not a numeric tensor"
            )
        if isinstance(y, list) and y and type(y[0]) is dict:  # A sequence has items of one kind.
            return y.copy()
        if isinstance(y, list):
            return [item.copy() if isinstance(item, np.ndarray) else item for item in y]
        return None if y is None else y.copy()

    def _run_stages(
        self,
        staged: Staged,
        outer: dict[str, Any],
        inputs: Sequence[Any],
        delivery: _Delivery | None = None,
    ) -> list[Any]:
        """With `delivery`, plans write the model's outputs in place, and note which they were."""
        self._seat.raise_if_cancelled()
        if len(inputs) != len(staged.inputs):
            raise InputError(f"a graph of {len(staged.inputs)} inputs was given {len(inputs)}")
        values = outer | dict(zip(staged.inputs, inputs, strict=True))
        constants = self._program.constants

        def fetch(name: str) -> Any:
            if name in values:
                return values[name]
            return constants[name].value if name in constants else None

        for stage, expiring in zip(staged.stages, staged.expiring, strict=True):
            if isinstance(stage, Segment):
                arrays = [np.asarray(values[name], order="C") for name in stage.inputs]
                values.update(
                    zip(stage.outputs, self._run_segment(stage, arrays, delivery), strict=True)
                )
            else:
                captured = {name: values[name] for name in stage.captures if name in values}
                results = self._run_host_call(stage, captured, [*map(fetch, stage.call.inputs)])
                values.update(
                    (n, y) for n, y in zip(stage.call.outputs, results, strict=False) if n
                )
            for name in expiring:
                values.pop(name, None)
        return [fetch(name) for name in staged.outputs]

    def _run_segment(
        self, segment: Segment, inputs: list[np.ndarray], delivery: _Delivery | None
    ) -> Sequence[Any]:
        try:
            plan = self._program.plan(segment, inputs, self._seat.raise_if_cancelled)
            outputs, placed = [], {}
            for name, y in zip(segment.outputs, plan.outputs, strict=True):
                if delivery and (index := self._program.positions.get(name)) is not None:
                    placed[index] = array = self._output(index, y, delivery[0])
                else:
                    array = np.empty(y.shape, y.dtype)
                outputs.append(array)
            self._run_plan(plan, inputs, outputs)
        except NoPlan:
            if segment.fallback is None:
                raise
        else:
            if delivery:
                delivery[1].update(placed)
            return outputs
        return self._run_stages(segment.fallback, {}, inputs, delivery)

    def _run_host_call(
        self, stage: HostCall, captured: dict[str, Any], inputs: list[Any]
    ) -> Sequence[Any]:
        self._seat.raise_if_cancelled()
        start, node = time.perf_counter(), stage.call.node
        bodies = {
            key: partial(self._run_body, body, captured) for key, body in stage.bodies.items()
        }
        results = run_on_host(stage.call, bodies, inputs)
        if not bodies and (self._on_step or self._on_work):
            nbytes = sum(x.nbytes for x in (*inputs, *results) if isinstance(x, np.ndarray))
            step = StepInfo(node.name or node.outputs[0], "numpy", 0, nbytes)
            if self._on_step:
                self._on_step(step, start, time.perf_counter())
            if self._on_work:
                self._on_work(Footprint(0, (), (step,)))
        return results

    def _run_body(self, body: Staged, captured: dict[str, Any], *inputs: Any) -> list[Any]:
        return self._run_stages(body, captured, inputs)

    def _bind(self, plan: Plan, inputs: int) -> Binding:
        self._binding = None  # It holds the arena, which may have to make way for a larger one.
        if (arena := self._fixed_arena) is None:
            try:
                arena = self._block(None, plan.arena_bytes)
            except (DeviceMemoryError, MemoryError) as error:
                if plan.has_jumps:  # The fallback needs room only for the way that the run takes.
                    raise NoPlan from error
                raise
        if arena.size < plan.arena_bytes:
            raise InputError(f"the arena has {arena.size} bytes, but {plan.arena_bytes} are needed")
        self._binding = Binding(plan, arena, self._weights, inputs)
        return self._binding

    def _run_plan(self, plan: Plan, inputs: Sequence[Any], outputs: list[np.ndarray]) -> None:
        if self._binding is not None and self._binding.plan is plan:
            binding = self._binding
        else:
            binding = self._bind(plan, len(inputs))
        if plan.arena_bytes > self._arena_used:
            self._arena_used = plan.arena_bytes
        tensors = [*inputs, *outputs]
        if not binding.point_at(tensors):
            raise InputError("an executor's inputs must be C-contiguous")
        tally = np.zeros(len(plan.nodes), np.int64) if self._on_work and plan.has_jumps else None
        at = 0
        while at < len(plan.nodes):
            if self._on_step is None:
                at = self._run_part(binding, plan.part_at(at), tensors, tally)
                continue
            part, start = plan.part_at(at), time.perf_counter()
            part = Stretch(at, 1) if isinstance(part, Stretch) else part
            at = self._run_part(binding, part, tensors, tally)
            self._on_step(plan.steps[part.first], start, time.perf_counter())
        if self._on_work is not None:
            self._on_work(plan if tally is None else _work_done(plan, tally))

    def _run_part(
        self,
        binding: Binding,
        part: Stretch | NumpyStep,
        tensors: list[np.ndarray],
        tally: np.ndarray | None,
    ) -> int:
        """Gives the step that comes next. `tally` counts how often each runs."""
        plan, first = binding.plan, part.first
        if isinstance(part, Stretch):
            if plan.shareable:  # for each stretch, as helpers go to sleep during a numpy step
                self._seat.invite()
            counts = 0 if tally is None else address_of(tally) + first * tally.itemsize
            status, moved = self._seat.run_part(
                plan.addresses[first], part.length, binding.regions, plan.nanoseconds, counts
            )
            if status != FINISHED:
                raise index_error(plan, first + status)
            return first + moved
        if tally is not None:
            tally[first] += 1
        self._seat.raise_if_cancelled()
        regions = binding.shared + tensors
        try:
            inputs = [_array(x, regions) if isinstance(x, Place) else x for x in part.inputs]
            results = evaluate(part.op, inputs)
            require_as_inferred(results, part.outputs)
        except Exception as error:
            raise_for(plan.nodes[part.first], error, InputError)
        for place, y in zip(part.outputs, results, strict=False):
            _array(place, regions)[...] = y
        return first + 1


def _work_done(plan: Plan, tally: np.ndarray) -> Footprint:
    """The steps that ran, each with the work of all its runs."""
    steps = [
        step._replace(flops=step.flops * runs, nbytes=step.nbytes * runs)
        for step, runs in zip(plan.steps, tally.tolist(), strict=True)
        if runs
    ]
    return Footprint(plan.arena_bytes, plan.outputs, steps)


def _array(place: Place, regions: list[np.ndarray]) -> np.ndarray:
    if 0 in place.shape:
        return np.empty(place.shape, place.dtype)
    return np.ndarray(place.shape, place.dtype, regions[place.region], place.offset, place.strides)


def _is_block(array: np.ndarray, nbytes: int) -> bool:
    return array.dtype == np.uint8 and array.flags.c_contiguous and array.size >= nbytes
