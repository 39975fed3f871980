"""Non-maximum suppression of ranked boxes. It rounds as the operator's own `compute` does."""

from typing import Any

from calrt_async.kernels.native import emit
from calrt_async.kernels.native.calls import outer
from calrt_async.kernels.native.emit import (
    F32,
    I64,
    LANES,
    Value,
    Variable,
    at_least,
    at_most,
    inner,
    lesser,
    load,
    reader,
    rounded,
    select,
    set_word,
    word,
)
from calrt_async.kernels.native.functions import maximum, minimum
from calrt_async.kernels.records import SuppressionRecord

read_suppression = reader(SuppressionRecord)


def _outline(r: Any, box: Value) -> list[Value]:
    """Its two low sides, its two high sides and its area. A NaN reaches the area."""
    numbers = [load(box + 4 * i, kind=F32) for i in range(4)]
    lows, highs = [], []
    for one, other in zip(numbers[:2], numbers[2:], strict=True):
        half = rounded("fmul", other, emit.constant(0.5, F32))
        first = select(r.is_centred.equals(0), one, rounded("fsub", one, half))
        second = select(r.is_centred.equals(0), other, rounded("fadd", one, half))
        lows.append(minimum(first, second))
        highs.append(maximum(first, second))
    return [*lows, *highs, rounded("fmul", highs[0] - lows[0], highs[1] - lows[1])]


@inner
def keep_if_clear(r: Any, box: Value, corners: Value, kept: Value) -> Value:
    """Add the box to the `kept` ones and give 1, unless it overlaps one of them too far."""
    outline, limit = _outline(r, box), emit.splat(load(r.overlap, kind=F32))
    own = [emit.splat(x) for x in outline]
    first, is_clear = Variable(emit.constant(0)), Variable(emit.constant(1, emit.I1))
    for _ in emit.loop_while(lambda: is_clear.value & (first.value < kept)):
        other = [load(corners + 4 * (i * r.room + first.value)) for i in range(5)]
        sides = [at_most(own[i + 2], other[i + 2]) - at_least(own[i], other[i]) for i in (0, 1)]
        shared = rounded("fmul", *[at_least(side, 0.0) for side in sides])
        overlaps = shared / rounded("fsub", rounded("fadd", own[4], other[4]), shared) > limit
        is_clear.value = emit.lane_bits(overlaps).equals(0)
        first.value += LANES
    with emit.when(is_clear.value):
        for i, x in enumerate(outline):
            place = corners + 4 * (i * r.room + kept)
            with emit.when((kept & LANES - 1).equals(0)):  # unused lanes then overlap nothing
                emit.store(place, emit.floats(0))
            emit.store(place, x)
    return is_clear.value.convert("zext", I64)


@inner
def has_valid_overlap(r: Any) -> Value:
    overlap = load(r.overlap, kind=F32)
    return ((overlap >= 0) & (overlap <= 1)).convert("zext", I64)


@outer
def thin_out(r: SuppressionRecord, row: int, first: int) -> None:
    """Try a wave's candidates. The indices of those kept move to the front of the row."""
    ranked, corners = r.ranked + 8 * row * r.box_count, r.corners + 20 * row * r.room
    boxes, kept = r.boxes + 16 * (row // r.classes) * r.box_count, word(r.kept, row) if first else 0
    for place in range(first, lesser(first + r.wave_boxes, word(r.candidates, row))):
        if kept == r.most:
            break
        index = word(ranked, place)
        set_word(ranked, kept, index)
        kept += keep_if_clear(r, boxes + 16 * index, corners, kept)
    set_word(r.kept, row, kept)


@outer
def list_kept(r: SuppressionRecord) -> None:
    total = 0
    for row in range(r.rows):
        image, category = divmod(row, r.classes)
        for place in range(word(r.kept, row)):
            set_word(r.out, 3 * total, image)
            set_word(r.out, 3 * total + 1, category)
            set_word(r.out, 3 * total + 2, word(r.ranked, row * r.box_count + place))
            total += 1
    set_word(r.total, 0, total)


def suppress() -> Any:
    def kernel(record: int, task: int, scratch: int) -> int:
        r = read_suppression(record)
        wave, block = divmod(task, r.tasks)
        if wave + 1 < r.waves:
            for row in range(block * r.row_block, lesser((block + 1) * r.row_block, r.rows)):
                thin_out(r, row, wave * r.wave_boxes)
        elif block == 0:
            list_kept(r)
        return 1 - has_valid_overlap(r)

    return kernel
