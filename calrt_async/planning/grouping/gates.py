"""A cheap formula within the pointwise convolution that alone reads it.

Such are the gate of a squeeze-and-excite block, and a batch norm and activation before a layer.
"""

from collections.abc import Callable, Sequence
from typing import Any

import attrs

from calrt_async.compiler.draft import Call
from calrt_async.compiler.internal_ops import Fused, PackedConv
from calrt_async.core.open_sizes import same
from calrt_async.core.tensors import ALIGNMENT
from calrt_async.kernels.chain_records import PreparedRecord
from calrt_async.ops.base import Operator
from calrt_async.planning.builder import Builder, Room
from calrt_async.planning.grouping.neighbours import Neighbours, leading
from calrt_async.planning.lowering.convolution import PREPARED, may_prepare
from calrt_async.planning.lowering.lookup import Grouped
from calrt_async.planning.lowering.pointwise import cost_of, kernel_of
from calrt_async.planning.strides import View, channels_last, coalesce

_COSTLIEST = 10  # instructions for each vector, since a formula may run twice


@attrs.frozen
class Prepared(Grouped):
    formula: Fused
    product: Operator

    def lower(
        self, builder: Builder, inputs: list[Any], room: Room | None, lower_call: Callable[..., Any]
    ) -> Sequence[View]:
        count, start = len(self.formula.dtypes), len(builder.steps)
        (x,) = lower_call(builder, self.formula, inputs[:count])
        middle = len(builder.steps)
        (y,) = lower_call(builder, self.product, [x, *inputs[count:]], room=room)
        is_plain = (middle, len(builder.steps)) == (start + 1, start + 2)
        if is_plain and builder.steps[-1].kind == "conv":
            self._merge(builder, [x, *map(builder.placed, inputs[:count])])
        return [y]

    def _merge(self, builder: Builder, values: list[View]) -> None:
        """Unless an operand's pixels are unevenly spaced, as a gate's are in a batch."""
        x, operands = values[0], list[int]()
        for value in values:
            spread = value.broadcast(x.shape)
            _, (steps,) = coalesce(x.shape, [spread.strides], channels_last(x.rank)[:-1])
            if len(steps) != 1 or not (spread.has_packed(1) or same(spread.strides[1], 0)):
                return
            operands += (spread.address, steps[0], 0 if same(x.shape[1], 1) else spread.strides[1])
        (first, second), words = builder.take_back(2)
        builder.shrink(x, ALIGNMENT)
        formula = builder.kernels[kernel_of(self.formula)]
        record = PreparedRecord(formula=formula, operand_words=len(operands), depth=x.shape[1])
        builder.add(
            "conv", builder.kernels[PREPARED], second.tasks,
            (*record, *operands, *words[first.words :]),
            first.flops + second.flops, first.nbytes + second.nbytes - 2 * x.nbytes,
        )  # fmt: skip


def prepare_rows(graph: Neighbours) -> list[Call]:
    replaced: dict[Call, Call | None] = {}
    for call in graph.calls:
        if type(op := leading(call.op)) is not PackedConv or not may_prepare(op):
            continue
        source = graph.sole_source(call.inputs[0])
        if source is None or type(formula := source.op) is not Fused or formula.producer:
            continue
        if cost_of(formula) <= _COSTLIEST:
            inputs = source.inputs + call.inputs[1:]
            replaced[call] = Call(Prepared(formula, call.op), inputs, call.outputs, call.node)
            replaced[source] = None
    return [new for call in graph.calls if (new := replaced.get(call, call))]
