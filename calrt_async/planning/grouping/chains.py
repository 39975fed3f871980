"""A depthwise convolution or a pooling as one step with the convolutions on either side of it.

Such layers do little work on large tensors, and by themselves would wait for memory.
"""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import attrs

from calrt_async.compiler.draft import Call
from calrt_async.compiler.internal_ops import PackedConv
from calrt_async.core.open_sizes import deferred
from calrt_async.core.tensors import ALIGNMENT
from calrt_async.kernels.chain_records import CHAIN_BYTES, ChainRecord
from calrt_async.kernels.table import MAX_RECORD_WORDS
from calrt_async.ops.base import Operator
from calrt_async.ops.pooling import MaxPool
from calrt_async.ops.window import Windowed
from calrt_async.planning.builder import Builder, Room
from calrt_async.planning.costs import CORES, count_tasks
from calrt_async.planning.grouping.neighbours import Neighbours, leading
from calrt_async.planning.lowering.lookup import Grouped
from calrt_async.planning.lowering.sweep import ceil_div
from calrt_async.planning.lowering.windows import CHAIN
from calrt_async.planning.strides import View

_MOST_WEIGHT_BYTES = 128 << 10  # of a convolution, which reads them all at each turn
_TURN_BYTES = 192 << 10  # that pass between the steps at once, and should stay in L2
_LONGEST_TURN = 8  # rows
_MOST_REPEATED = 2 / 3  # of a thread's rows: those at its upper edge, which another computes too


class _Rows(NamedTuple):
    """How a window goes down an image."""

    step: int
    reach: int


class _Turns(NamedTuple):
    tasks: int
    waves: int
    rows: int
    ring_rows: int
    keeps: int
    """1 if the tensors between the steps exist whole, and otherwise 0."""


@attrs.frozen
class Chain(Grouped):
    parts: tuple[Operator, ...]
    arities: tuple[int, ...]
    """The inputs of each, but for the result of the one before, which comes ahead of them."""
    window: int
    """Its place among the parts."""
    rows: _Rows

    def lower(
        self, builder: Builder, inputs: list[Any], room: Room | None, lower_call: Callable[..., Any]
    ) -> Sequence[View]:
        starts, results, counts = accumulate(self.arities, initial=0), list[View](), [0]
        for index, (part, start) in enumerate(zip(self.parts, starts, strict=False)):
            own = [*results[-1:], *inputs[start : start + self.arities[index]]]
            is_last = index == len(self.parts) - 1
            results += lower_call(builder, part, own, room=room if is_last else None)
            counts.append(len(builder.steps))
        steps = builder.steps[-len(self.parts) :]
        # Each must have become one step, but for what prepares the first.
        is_plain = counts[1] > 0 and counts[1:] == [*range(counts[1], counts[1] + len(self.parts))]
        is_plain = is_plain and all(step.kind in ("conv", "depthwise", "pool") for step in steps)
        words = sum([step.words for step in steps]) + len(ChainRecord._fields)
        if is_plain and words <= MAX_RECORD_WORDS:
            self._merge(builder, results)
        return results[-1:]

    def _merge(self, builder: Builder, results: list[View]) -> None:
        steps, words = builder.take_back(len(self.parts))
        has_after, between = self.window < len(steps) - 1, results[:-1]
        slid, passed = results[self.window], sum([x.nbytes for x in between])
        flops, nbytes = sum([s.flops for s in steps]), sum([s.nbytes for s in steps])
        turns = _turns(
            *self.rows, results[0].strides[2] if self.window else 0,
            slid.strides[2] if has_after else 0, slid.shape[0] * slid.shape[2],
            flops, nbytes, *[step.tasks for step in steps],
        )  # fmt: skip
        for x in between:
            builder.shrink(x, x.nbytes * turns.keeps + ALIGNMENT)
        record = ChainRecord(
            words=len(words), tasks=turns.tasks, turn_rows=turns.rows, ring_rows=turns.ring_rows,
            has_after=has_after,
        )  # fmt: skip
        nbytes -= 2 * passed * (1 - turns.keeps)
        function = builder.kernels[CHAIN]
        builder.add(
            "chain", function, turns.tasks, (*record, *words), flops, nbytes, waves=turns.waves
        )


@deferred
def _turns(
    step: int, reach: int, in_bytes: int, out_bytes: int, rows: int,
    flops: int, nbytes: int, *own_tasks: int,
) -> _Turns:  # fmt: skip
    """The bytes are those of a row that is passed to the window or from it, and otherwise 0."""
    turn = min(max(_TURN_BYTES // (step * in_bytes + out_bytes), 1), _LONGEST_TURN)
    turn = min(turn, ceil_div(rows, CORES))
    ring_rows = (turn - 1) * step + reach if in_bytes else 0
    tasks = min(count_tasks(flops, nbytes, each_core=4), ceil_div(rows, turn))
    tasks -= tasks % CORES if tasks > CORES else 0
    repeated = min(tasks, CORES) * max(ring_rows - turn * step, 0)
    divides = 2 * tasks > min(max(own_tasks), CORES) and repeated <= _MOST_REPEATED * rows * step
    if divides and ring_rows * in_bytes + ALIGNMENT + turn * out_bytes <= CHAIN_BYTES:
        return _Turns(tasks, 1, turn, ring_rows, keeps=0)
    return _Turns(max(own_tasks), len(own_tasks), 0, 0, keeps=1)


def link(graph: Neighbours) -> list[Call]:
    replaced: dict[Call, Call | None] = {}
    for call in graph.calls:
        if (rows := _window_of(call)) is None:
            continue
        before = graph.sole_source(call.inputs[0])
        before = before if before not in replaced and _filters_of(before) else None
        after = _next(graph, call)
        after = after if after and _suits_as_last(graph, after) else None
        members = [member for member in (before, call, after) if member]
        if len(members) > 1:
            inputs = [member.inputs[index > 0 :] for index, member in enumerate(members)]
            parts, arities = tuple([member.op for member in members]), tuple(map(len, inputs))
            op = Chain(parts, arities, members.index(call), rows)
            replaced |= dict.fromkeys(members)
            names = [name for own in inputs for name in own]
            replaced[members[-1]] = Call(op, names, members[-1].outputs, members[0].node)
    return [new for call in graph.calls if (new := replaced.get(call, call))]


def _next(graph: Neighbours, call: Call) -> Call | None:
    """The call that alone reads this one's result, as its image."""
    reader = graph.sole_reader(call)
    return reader if reader and reader.inputs[:1] == call.outputs else None


def _window_of(call: Call | None) -> _Rows | None:
    op = call and leading(call.op)
    settings: Windowed
    if type(op) is MaxPool and op.output_count == 1:
        settings, sizes = op, op.kernel_shape
    elif (
        type(op) is PackedConv and op.method == "depthwise" and op.weight_shape[0] == op.conv.group
    ):
        settings, sizes = op.conv, op.weight_shape[2:]
    else:
        return None
    if len(sizes) != 2:
        return None
    return _Rows(
        (settings.strides or (1,))[0], (sizes[0] - 1) * (settings.dilations or (1,))[0] + 1
    )


def _filters_of(call: Call | None) -> PackedConv | None:
    """If it is a plain convolution with few weights."""
    op = call and leading(call.op)
    if type(op) is not PackedConv or op.method != "gemm" or op.conv.group != 1:
        return None
    nbytes = op.format.nbytes(math.prod(op.weight_shape[1:]), op.weight_shape[0])
    return op if len(op.weight_shape) == 4 and nbytes <= _MOST_WEIGHT_BYTES else None


def _suits_as_last(graph: Neighbours, call: Call) -> bool:
    op = _filters_of(call)
    if op is None or not op.is_pointwise:
        return False
    # One that widens the image had better lead the next chain, which then never stores its result.
    return op.weight_shape[0] <= op.weight_shape[1] or not _window_of(_next(graph, call))
