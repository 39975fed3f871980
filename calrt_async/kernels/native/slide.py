"""Windows that slide over each channel by itself: depthwise convolution and pooling.

A task takes its rows in patches that stay in L1. For a few outputs at a time it lists where their
windows' pixels lie, in a *table*, so that the loop over channels knows nothing of borders.
"""

from typing import Any, NamedTuple

from llvmlite import ir

from calrt_async.kernels.native import emit
from calrt_async.kernels.native.elements import ELEMENTS, ITEM_BYTES, read, to_float
from calrt_async.kernels.native.emit import (
    I64,
    Value,
    Variable,
    call,
    inner,
    lesser,
    load_word,
    loop,
    reader,
)
from calrt_async.kernels.native.rows import REDUCTIONS
from calrt_async.kernels.native.tile import padded
from calrt_async.kernels.records import SLIDE_PIXELS, SlideRecord

read_slide = reader(SlideRecord)
SLIDE_BYTES = 8 * len(SlideRecord._fields)
_SUMS_BYTES = 4096  # of one row of a patch
_PATCH_ROWS, _PATCH_CHANNELS = 8, 64
_TABLE_BYTES = 8192  # a larger window is summed in several passes
_WORDS = 4  # of the table that are worked out at once
_ADDRESSES = ir.VectorType(I64, _WORDS)


class Group(NamedTuple):
    """`SLIDE_PIXELS` outputs of one row, and some of their channels."""

    image: Any
    front: Any
    top: Any
    left: Any
    """Where the first one's window starts."""
    first_channel: Any
    channels: Any
    sums: Any
    sums_stride: Any
    table: Any
    padding: Any
    """A pixel that stands for those outside the image."""


def _spread(word: Value) -> Value:
    first = Value(emit.builder().insert_element(_ADDRESSES(None), word.ir, emit.I32(0)))
    return emit.shuffle(first, first, [0] * _WORDS)


def _is_below(x: Value, limit: Value) -> Value:
    """And not negative."""
    return Value(emit.builder().icmp_unsigned("<", x.ir, limit.ir))


def slide(kind: str, dtype: str, span: int, step: int, dilation: int) -> Any:
    """`kind` is "weighted", "sum" or "max". The last three describe the window across a row.

    `span` taps are unrolled, so that each loaded pixel serves all the outputs that cover it. It is
    the kernel's width, or 1.
    """
    combine, identity = REDUCTIONS["sum" if kind == "weighted" else kind]
    readers: dict[int, list[tuple[int, int]]] = {}
    for pixel in range(SLIDE_PIXELS):
        for tap in range(span):
            readers.setdefault(pixel * step + tap * dilation, []).append((pixel, tap))
    distances = sorted(readers) + [0] * (-len(readers) % _WORDS)
    # An entry of the table has the pixels of `span` taps in one row, then their weights.
    entry_bytes = 8 * (len(distances) + _WORDS)
    item = ITEM_BYTES[dtype]
    sums_padding = dtype != "float32" and kind != "max"  # which is then a zero point

    def write_entry(s: Any, g: Any, at: Value, line: Value, left: Value, width: Value) -> None:
        for first in range(0, len(distances), _WORDS):
            offsets = Value(_ADDRESSES(distances[first : first + _WORDS]))
            pixels = _spread(line + left * s.pixel_stride) + offsets * _spread(s.pixel_stride)
            inside = _is_below(_spread(left) + offsets, _spread(width))
            emit.store(at + 8 * first, emit.select(inside, pixels, _spread(g.padding)))

    def add_entries(s: Any, g: Any, end: Value, resumes: Value) -> None:
        weights_stride = 4 * padded(s.channels)
        for index, mask in emit.vectors(g.channels):
            channel = g.first_channel + index
            places = [g.sums + g.sums_stride * pixel + 4 * index for pixel in range(SLIDE_PIXELS)]
            totals = [Variable(emit.floats(identity)) for _ in places]
            with emit.when(resumes):
                for place, total in zip(places, totals, strict=True):
                    total.value = emit.load(place)
            for entry in loop(end, start=g.table, step=entry_bytes):
                if kind == "weighted":
                    first = load_word(entry, len(distances)) + 4 * channel
                    weights = [emit.load(first + weights_stride * tap) for tap in range(span)]
                for column, distance in enumerate(sorted(readers)):
                    source = load_word(entry, column) + channel * item
                    value = to_float(read(source, dtype, mask))
                    for pixel, tap in readers[distance]:
                        term = value * weights[tap] if kind == "weighted" else value
                        totals[pixel].value = combine(totals[pixel].value, term)
            for place, total in zip(places, totals, strict=True):
                emit.store(place, total.value)

    @inner
    def sum_group(s: Any, g: Any) -> None:
        kz, ky, kx = (Variable(emit.constant(0)) for _ in range(3))
        weights, resumes = Variable(s.weights), Variable(emit.constant(0, emit.I1))
        for _ in emit.loop_while(lambda: kz.value < s.kernel_depth):
            end, limit = Variable(g.table), g.table + _TABLE_BYTES
            for _ in emit.loop_while(lambda: (kz.value < s.kernel_depth) & (end.value < limit)):  # noqa: B023
                z, y = g.front + kz.value * s.dilation_deep, g.top + ky.value * s.dilation_down
                inside = _is_below(z, s.depth) & _is_below(y, s.height)
                with emit.when(inside | sums_padding):
                    line = g.image + z * s.plane_stride + y * s.row_stride
                    line -= emit.select(y >= s.wrap_row, s.wrap_bytes, 0)
                    left, width = g.left + kx.value * dilation, emit.select(inside, s.width, 0)
                    write_entry(s, g, end.value, line, left, width)
                    emit.store(end.value + 8 * len(distances), weights.value)
                    end.value += entry_bytes
                weights.value += span * 4 * padded(s.channels)
                carry = emit.constant(1)
                for index, size in [(kx, s.kernel_width)] * (span == 1) + [(ky, s.kernel_height)]:
                    wraps = (index.value + carry).equals(size)
                    index.value = emit.select(wraps, 0, index.value + carry)
                    carry = wraps.convert("zext", I64)
                kz.value += carry
            add_entries(s, g, end.value, resumes.value)
            resumes.value = emit.constant(1, emit.I1)

    @inner
    def fill(pixel: Value, source: Value) -> None:
        values = emit.splat(emit.load(source, kind=ELEMENTS[dtype]))
        for channel in range(0, _PATCH_CHANNELS, emit.LANES):
            emit.store(pixel + channel * item, values)

    def kernel(record: int, task: int, scratch: int) -> int:
        s = read_slide(record)
        padding = scratch + _SUMS_BYTES
        fill(padding, s.padding)
        line = 4 * lesser(padded(s.channels), _PATCH_CHANNELS)
        patch_width = SLIDE_PIXELS * (_SUMS_BYTES // (SLIDE_PIXELS * line))
        row = s.first_row + s.out_rows * task // s.tasks
        end = s.first_row + s.out_rows * (task + 1) // s.tasks
        while row < end:
            plane, y = divmod(row, s.out_height)
            index, z = divmod(plane, s.out_depth)
            rows, first = lesser(lesser(_PATCH_ROWS, end - row), s.out_height - y), 0
            while first < s.out_width:
                count = lesser(patch_width, s.out_width - first)
                for channel in range(0, s.channels, _PATCH_CHANNELS):
                    channels = lesser(_PATCH_CHANNELS, s.channels - channel)
                    for down in range(rows):
                        for x in range(0, count, SLIDE_PIXELS):
                            group = Group(
                                image=s.x + index * s.image_stride,
                                front=z * s.step_deep - s.pad_front,
                                top=(y + down) * s.step_down - s.pad_top,
                                left=(first + x) * step - s.pad_left,
                                first_channel=channel, channels=channels,
                                sums=scratch + x * line, sums_stride=line,
                                table=padding + 4 * _PATCH_CHANNELS,
                                padding=padding - channel * item,
                            )  # fmt: skip
                            sum_group(s, group)
                        pixel, operands = (row + down) * s.out_width + first, record + SLIDE_BYTES
                        call(s.finish, operands, pixel, channel, count, channels, scratch, line)
                first += count
            row += rows
        return 0

    return kernel
