"""What the compiler and the planner need to know of a Loop or a Scan."""

from typing import NamedTuple

import attrs

from calrt_async.compiler.draft import Call, Draft, Scope
from calrt_async.core.dtypes import BOOL, INT64
from calrt_async.ops.control import Loop, Scan


@attrs.frozen(kw_only=True)
class Trips(Loop):
    """As many trips of a Loop as the caller has room for, since their number is not known ahead.

    After a Loop's inputs come the results of its prologue, the first trip's number and the rows
    that each scan output has. After its outputs come the last condition and the next trip's number.
    """


class LoopParts(NamedTuple):
    body: Draft
    initial: list[str]
    state: list[str]
    """What the body calls the values that are carried from trip to trip."""
    updates: list[str]
    finals: list[str]
    rows: list[str]
    """What each trip adds to the scan outputs, which are the `stacks`."""
    stacks: list[str]


def parts_of(call: Call) -> LoopParts | None:
    """None for any other call, and for a malformed loop, of which `compute` tells the fault."""
    op = call.op
    if type(op) is Loop or type(op) is Trips:
        skipped, carried = 2, len(op.body.inputs) - 2
        fits = type(op) is Trips or carried == len(call.inputs[2:])
    elif type(op) is Scan:
        skipped, carried = 0, len(call.inputs) - op.num_scan_inputs
        fits = op.num_scan_inputs > 0 and len(op.body.inputs) == len(call.inputs)
    else:
        return None
    body = call.bodies["body"]
    initial, results = call.inputs[skipped:][:carried], body.outputs[skipped // 2 :]
    if not (fits and body.outputs and all(call.inputs[skipped:]) and 0 <= carried <= len(results)):
        return None
    if type(op) is not Trips and len(call.outputs) > len(results):
        return None
    outputs = (call.outputs + [""] * len(results))[: len(results)]
    return LoopParts(
        body, initial, body.inputs[skipped:][:carried],
        results[:carried], outputs[:carried], results[carried:], outputs[carried:],
    )  # fmt: skip


def sizing_inputs(call: Call, parts: LoopParts, scope: Scope) -> list[str] | None:
    """Those whose values give the length of the scan outputs. None if only a run can tell it."""
    if type(call.op) is Scan or not parts.rows:
        return []
    if type(call.op) is Trips:
        return call.inputs[-1:]
    count, start = (*call.inputs, "", "")[:2]
    conditions = {start, parts.body.outputs[0]} - {"", parts.body.inputs[1]}
    return [count] if count and all(scope.scalar(c) is True for c in conditions) else None


def as_trips(call: Call, parts: LoopParts, scope: Scope) -> tuple[Call, list[str]]:
    """A Loop as a call of `Trips`, and the inputs that each run of that is given."""
    loop, body = call.op, parts.body
    assert isinstance(loop, Loop)
    state = [scope.declare(scope.dtype(name), scope.shape(name)) for name in parts.state]
    limit, first, room, reached = (scope.declare(INT64, ()) for _ in range(4))
    inputs = [limit, "", *state, *body.inputs[len(loop.body.inputs) :], first, room]
    outputs = [*(scope.fresh_name() for _ in body.outputs[1:]), scope.declare(BOOL, ()), reached]
    op = Trips(body=loop.body, output_count=len(outputs))
    return Call(op, inputs, outputs, call.node, {"body": body}), [*filter(None, inputs)]
