"""Runs requests so short that the Python around them would be most of their cost."""

from collections.abc import Callable, Sequence
from typing import Any

from calrt_async.compiler.stages import HostCall, Segment
from calrt_async.core.tensors import aligned_bytes
from calrt_async.engine.binding import Binding
from calrt_async.engine.host import run_on_host
from calrt_async.engine.program import Program, plan_key
from calrt_async.engine.repeat import Repeat
from calrt_async.kernels.team import Seat
from calrt_async.planning.plan_walk import picker

_BRIEF_NS = 200_000
_HANDOVER_NS = 30_000  # what it would cost to queue one more request

_spare_seats: list[Seat] = []
"""Shared, since a seat for each model would cost each its scratch memory."""

_Stage = Callable[[list[Any], Seat, float], float]
"""Appends its results to the values so far, and gives the nanoseconds that are left. If it would
need more than there are, it does nothing and gives less than none."""


class BriefExecutor:
    """The private state to run brief requests, one at a time, on the calling thread."""

    def __init__(self, program: Program) -> None:
        staged = program.staged
        # Values lie in one list: the constants that the host reads, the inputs, and the results.
        read = [n for s in staged.stages if isinstance(s, HostCall) for n in s.call.inputs]
        fixed = [name for name in (*read, *staged.outputs) if name in program.constants]
        self._constants = [program.constants[name].value for name in fixed]
        names, fresh = [*fixed, *staged.inputs], set[str]()
        self._stages: list[_Stage] | None = []
        places = {name: place for place, name in enumerate(names)}
        for item in staged.stages:
            stage: _Stage | None
            if isinstance(item, Segment):
                stage = _planned(program, item, [places[name] for name in item.inputs])
                results, is_fresh = item.outputs, True
            else:
                stage, is_fresh = _on_host(item, places, len(fixed))
                results = item.call.outputs
            if stage is None:
                self._stages = None
                return
            self._stages.append(stage)
            places.update((name, place) for place, name in enumerate(results, len(names)))
            names += results
            fresh.update(results if is_fresh else ())
        self._outputs = [places[name] for name in staged.outputs]
        self._shared = [
            index
            for index, name in enumerate(staged.outputs)
            if name not in fresh or name in staged.outputs[:index]
        ]
        self._pick_outputs = picker(*self._outputs)
        if any(info.sequence or info.optional for info in program.inputs):
            self._stages = None

    def run(self, inputs: Sequence[Any], *, requests: int = 1) -> list[Any] | None:
        """Give fresh outputs, or None if the request is one for an `Executor`.

        So it is unless its plans are already made and it surely ends in about 0.2 ms, and also if
        it fails: the `Executor` then says why. A batch of `requests` may take a little longer.
        """
        if self._stages is None:
            return None
        try:
            seat = _spare_seats.pop()
        except IndexError:
            seat = Seat()
        values, left = [*self._constants, *inputs], _BRIEF_NS + (requests - 1.0) * _HANDOVER_NS
        try:
            for stage in self._stages:
                if (left := stage(values, seat, left)) < 0:
                    return None
        except Exception:
            return None
        finally:
            _spare_seats.append(seat)
        outputs = [*self._pick_outputs(values)]
        for index in self._shared:
            outputs[index] = outputs[index].copy()
        return outputs


def _planned(program: Program, segment: Segment, places: Sequence[int]) -> _Stage:
    pick_inputs, nanoseconds = picker(*places), 0.0
    repeat: Repeat | None = None

    def stage(values: list[Any], seat: Seat, left: float) -> float:
        nonlocal repeat, nanoseconds
        inputs = pick_inputs(values)
        outputs = repeat.run(inputs, seat) if repeat and nanoseconds < left else None
        if outputs is None:
            plan = program.ready_plan(key := plan_key(segment, inputs))
            if plan is None or plan.nanoseconds >= left:  # which rules out numpy steps too
                return -1
            binding = Binding(plan, aligned_bytes(plan.arena_bytes), program.weights, len(inputs))
            repeat, nanoseconds = Repeat(segment, key, binding), plan.nanoseconds
            if (outputs := repeat.run(inputs, seat)) is None:
                return -1
        values += outputs
        return left - nanoseconds

    return stage


def _on_host(item: HostCall, places: dict[str, int], constants: int) -> tuple[_Stage | None, bool]:
    """The stage, if the call's time can be foreseen, and whether its result is its own."""
    # Only now, so that other models do not wait for these operators to be imported.
    from calrt_async.planning import host_costs

    call, compute = item.call, item.call.op.compute
    if len(call.outputs) != 1 or not all(call.inputs):
        return None, False
    given = [places[name] for name in call.inputs]
    if cost_of := host_costs.of_conversion(call.op):
        (source,) = given

        def convert(values: list[Any], _seat: Seat, left: float) -> float:
            x = values[source]
            if (left := left - cost_of(x)) >= 0:
                values.append(compute(x))
            return left

        return convert, True
    if not host_costs.is_move(call.op, [place < constants for place in given]):
        return None, False
    pick_inputs, checked, nanoseconds = picker(*given), None, 0.0

    def move(values: list[Any], _seat: Seat, left: float) -> float:
        nonlocal checked, nanoseconds
        inputs = pick_inputs(values)
        types = [(x.shape, x.dtype) for x in inputs]
        if types == checked and nanoseconds <= left:
            values.append(compute(*inputs))
            return left - nanoseconds
        if (cost := host_costs.of_move(call.op, inputs)) <= left:
            values += run_on_host(call, {}, [*inputs])
            checked, nanoseconds = types, cost
        return left - cost

    return move, False
