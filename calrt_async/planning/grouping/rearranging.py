"""Has a formula read an upsampled or reordered operand from where that would be copied."""

import attrs

from calrt_async.compiler.draft import Call
from calrt_async.compiler.internal_ops import Fused, Interleave
from calrt_async.ops.layout import DepthToSpace, Tile
from calrt_async.ops.resize import Resize, Upsample
from calrt_async.planning.grouping.neighbours import Neighbours

_REARRANGING = (Resize, Upsample, Interleave, DepthToSpace, Tile)


def read_in_place(graph: Neighbours) -> list[Call]:
    replaced: dict[Call, Call | None] = {}
    for call in graph.calls:
        if type(call.op) is not Fused or call.op.producer is not None:
            continue
        for index, name in enumerate(call.inputs):
            source = graph.sole_source(name)
            if source and type(source.op) in _REARRANGING and source not in replaced:
                op = attrs.evolve(call.op, producer=source.op, arity=len(source.inputs), at=index)
                inputs = source.inputs + call.inputs[:index] + call.inputs[index + 1 :]
                replaced |= {call: Call(op, inputs, call.outputs, source.node), source: None}
                break
    return [new for call in graph.calls if (new := replaced.get(call, call))]
