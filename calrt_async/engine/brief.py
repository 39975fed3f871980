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
        self._program, self._direct = program, program.direct_segment
        self._run = _Planned(program, self._direct).run if self._direct else _chain(program)

    def run(self, inputs: Sequence[Any], *, requests: int = 1) -> list[Any] | None:
        """Give fresh outputs, or None if the request is one for an `Executor`.

        So it is unless its plans are already made and it surely ends in about 0.2 ms, and also if
        it fails: the `Executor` then says why. A batch of `requests` may take a little longer.
        """
        if self._run is None:
            return None
        try:
            seat = _spare_seats.pop()
        except IndexError:
            seat = Seat()
        try:
            inputs = self._program.sole_inputs(inputs) if self._direct else inputs
            return self._run(inputs, seat, _BRIEF_NS + (requests - 1) * _HANDOVER_NS)
        except Exception:
            return None
        finally:
            _spare_seats.append(seat)


class _Planned:
    """A segment, and the plan that it last ran."""

    def __init__(self, program: Program, segment: Segment) -> None:
        self._program, self._segment = program, segment
        self._repeat: Repeat | None = None
        self._nanoseconds = self._spent = 0.0
        self._each_trip = 0.0
        """Not zero if the plan is brief only as long as its loops end soon."""

    def run(self, inputs: Sequence[Any], seat: Seat, left: float) -> list[Any] | None:
        repeat, program = self._repeat, self._program
        if repeat and self._nanoseconds < left:
            if self._each_trip:
                outputs = self._try(repeat, inputs, seat, left)
            else:
                outputs = repeat.run(inputs, seat)
            if outputs:
                return outputs
        plan = program.ready_plan(plan_key(self._segment, inputs))
        if plan is None or plan.costs.once >= left:  # which rules out numpy steps too
            return None
        binding = Binding(plan, aligned_bytes(plan.arena_bytes), program.weights, len(inputs))
        repeat = self._repeat = Repeat(self._segment, inputs, binding)
        if plan.nanoseconds < left:
            self._nanoseconds = self._spent = plan.nanoseconds
            self._each_trip = 0.0
            return repeat.run(inputs, seat)
        self._nanoseconds, self._each_trip = plan.costs.once, plan.costs.each_trip
        return self._try(repeat, inputs, seat, left)

    def _try(
        self, repeat: Repeat, inputs: Sequence[Any], seat: Seat, left: float
    ) -> list[Any] | None:
        """Run for as many trips as there is time for. One more raises `Interrupted`."""
        trips = 1 + int((left - self._nanoseconds) / self._each_trip)
        try:
            seat.limit_trips(trips)
            return repeat.run(inputs, seat)
        finally:
            self._spent = self._nanoseconds + (trips - seat.limit_trips(0)) * self._each_trip

    def as_stage(self, places: dict[str, int]) -> _Stage:
        pick_inputs = picker(*[places[name] for name in self._segment.inputs])

        def stage(values: list[Any], seat: Seat, left: float) -> float:
            if (outputs := self.run(pick_inputs(values), seat, left)) is None:
                return -1
            values += outputs
            return left - self._spent

        return stage


def _chain(program: Program) -> Callable[[Sequence[Any], Seat, float], list[Any] | None] | None:
    """What runs all the stages in turn, unless the time of one cannot be foreseen."""
    if any(info.sequence or info.optional for info in program.inputs):
        return None
    staged, stages, fresh = program.staged, list[_Stage](), set[str]()
    # Values lie in one list: the constants that the host reads, the inputs, and the results.
    read = [name for s in staged.stages if isinstance(s, HostCall) for name in s.call.inputs]
    fixed = [name for name in dict.fromkeys((*read, *staged.outputs)) if name in program.constants]
    constants = [program.constants[name].value for name in fixed]
    places = {name: place for place, name in enumerate((*fixed, *staged.inputs))}
    for item in staged.stages:
        stage: _Stage | None
        if isinstance(item, Segment):
            stage, is_fresh, results = _Planned(program, item).as_stage(places), True, item.outputs
        else:
            (stage, is_fresh), results = _on_host(item, places, len(fixed)), item.call.outputs
        if stage is None:
            return None
        stages.append(stage)
        places.update((name, place) for place, name in enumerate(results, len(places)))
        fresh.update(results if is_fresh else ())
    names = staged.outputs
    shared = [i for i, name in enumerate(names) if name not in fresh or name in names[:i]]
    pick_outputs = picker(*[places[name] for name in names])

    def run(inputs: Sequence[Any], seat: Seat, left: float) -> list[Any] | None:
        values = [*constants, *inputs]
        for stage in stages:
            if (left := stage(values, seat, left)) < 0:
                return None
        outputs = [*pick_outputs(values)]
        for index in shared:
            outputs[index] = outputs[index].copy()
        return outputs

    return run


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
