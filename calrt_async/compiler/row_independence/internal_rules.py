"""The rules for operators that only rewrites create, so that a compiled graph can be followed."""

from collections.abc import Sequence

import attrs
import numpy as np

from calrt_async.compiler import internal_ops as internal
from calrt_async.compiler.attention_ops import InLines
from calrt_async.compiler.row_independence.facts import BatchAxis, NodeFacts
from calrt_async.compiler.row_independence.rules import RULES, Rule, along, with_batch_axes
from calrt_async.core.tensors import TensorType
from calrt_async.ops.base import Operator
from calrt_async.ops.checks import broadcast


@attrs.frozen
class Pointwise(internal.KernelOnly):
    """Stands for any formula."""

    result: np.dtype

    def infer_types(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        return (TensorType(self.result, broadcast(*[x.shape for x in inputs])),)


def _rows_first(node: NodeFacts) -> BatchAxis:
    return with_batch_axes(node, dict.fromkeys(range(len(node.inputs)), 0))


def _recurrent(node: NodeFacts) -> BatchAxis | Sequence[BatchAxis | None]:
    return RULES["LSTM"](attrs.evolve(node, op=node.op.layer))


_POINTWISE = (
    Pointwise, internal.Affine, internal.Quotient, internal.Centre, internal.Encode, internal.Whole,
    internal.Total, internal.Snap, InLines,
)  # fmt: skip

INTERNAL_RULES: dict[type[Operator], Rule] = dict.fromkeys(_POINTWISE, RULES["Add"]) | {
    internal.PackedMatMul: along(lambda op, node: [-1]),
    internal.PackedGather: along(lambda op, node: ()),
    internal.PackedConv: RULES["Conv"],
    internal.MeanOfCodes: RULES["Conv"],
    internal.Interleave: _rows_first,
    internal.PackedRecurrent: _recurrent,
}
