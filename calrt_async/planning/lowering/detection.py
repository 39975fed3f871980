"""Non-maximum suppression: one step ranks each class's boxes, and another thins them out."""

from typing import NamedTuple

import numpy as np

from calrt_async.compiler.internal_ops import Suppress
from calrt_async.core.dtypes import FLOAT32, INT64
from calrt_async.core.open_sizes import deferred
from calrt_async.core.tensors import TensorType
from calrt_async.errors import UnsupportedError
from calrt_async.kernels.records import SuppressionRecord
from calrt_async.kernels.target import target
from calrt_async.planning.builder import Builder
from calrt_async.planning.costs import count_tasks, nanoseconds
from calrt_async.planning.lowering.copies import dense, packed_along, reshaped
from calrt_async.planning.lowering.lookup import lowers
from calrt_async.planning.lowering.selection import LONGEST_AXIS, rank, top_kernel
from calrt_async.planning.lowering.sweep import block_size, ceil_div
from calrt_async.planning.strides import View

_SUPPRESS = ("detection.suppress",)
_BOX_FLOPS, _PAIR_FLOPS = 1000, 8  # as many take as long as reading a box and comparing two do
_WAVE_NS = 4_000_000  # if every box is a candidate and is kept; most waves find nothing left to do


@lowers(Suppress, kernels=lambda op, boxes, *_: [top_kernel(boxes), _SUPPRESS])
def _suppress(
    builder: Builder,
    op: Suppress,
    result: TensorType,
    boxes: View,
    scores: View,
    limit: View,
    overlap: View | None = None,
    floor: View | None = None,
) -> list[View]:
    (images, classes, count), most = scores.shape, op.each_class(scores, limit)
    if count > LONGEST_AXIS:
        raise UnsupportedError(f"there are {count:,} boxes; the limit is {LONGEST_AXIS:,}")
    rows = images * classes if count else 0
    ranked = builder.empty(INT64, (rows, count))
    candidates, kept = (builder.empty(INT64, (rows,)) for _ in range(2))
    if rows:
        scores = reshaped(builder, packed_along(builder, scores, 2), (rows, count))
        rank(builder, scores, ranked, floor=floor, counts=candidates)
    out, total = builder.empty(INT64, result.shape), builder.empty(INT64, (1,))
    cut = _cut(rows, count, most)
    record = SuppressionRecord(
        boxes=dense(builder, boxes).address, is_centred=op.is_centred,
        overlap=(overlap or builder.constant(np.zeros((), FLOAT32))).address,
        ranked=ranked.address, candidates=candidates.address, kept=kept.address,
        corners=builder.empty(FLOAT32, (rows, 5, cut.room)).address, room=cut.room,
        rows=rows, classes=classes, box_count=count, most=most,
        row_block=cut.rows, tasks=cut.tasks, wave_boxes=cut.boxes, waves=cut.waves,
        out=out.address, total=total.address,
    )  # fmt: skip
    function = builder.kernels[_SUPPRESS]
    builder.add("suppress", function, cut.tasks, record, cut.flops, boxes.nbytes, waves=cut.waves)
    return [out, total]


class _Cut(NamedTuple):
    rows: int
    boxes: int
    """A task's."""
    tasks: int
    waves: int
    room: int
    flops: int


@deferred
def _cut(rows: int, count: int, most: int) -> _Cut:
    box_flops = _BOX_FLOPS + _PAIR_FLOPS * most
    flops = rows * count * box_flops  # at worst, so that no long request is taken for a brief one
    block = max(block_size(rows, count_tasks(flops, 0)), 1)
    boxes = max(int(_WAVE_NS / nanoseconds(block * box_flops, 0)), 1)
    tasks, waves = max(ceil_div(rows, block), 1), ceil_div(count, boxes) + 1
    return _Cut(block, boxes, tasks, waves, target().padded(most), flops)
