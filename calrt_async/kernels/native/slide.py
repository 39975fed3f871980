"""Windows that slide over each channel by itself: depthwise convolution and pooling."""

from collections.abc import Iterator
from typing import Any

from calrt_async.kernels.native import emit
from calrt_async.kernels.native.elementwise import ITEM_BYTES, read, to_float
from calrt_async.kernels.native.emit import (
    LANES,
    Value,
    Variable,
    call,
    greater,
    inner,
    lesser,
    loop,
    reader,
)
from calrt_async.kernels.native.rows import REDUCTIONS
from calrt_async.kernels.native.tile import padded
from calrt_async.kernels.records import SLIDE_PIXELS, SlideRecord

read_slide = reader(SlideRecord)
SLIDE_BYTES = 8 * len(SlideRecord._fields)
_FINISH_BYTES = 4096


def slide(kind: str, dtype: str, span: int, step: int, dilation: int, is_volume: bool) -> Any:
    """`kind` is "weighted", "sum" or "max". The next three describe the window across a row.

    `span` taps are unrolled, so that each loaded pixel serves all the outputs that cover it. It
    must divide the kernel's width.
    """
    combine, identity = REDUCTIONS["sum" if kind == "weighted" else kind]
    readers: dict[int, list[tuple[int, int]]] = {}
    for pixel in range(SLIDE_PIXELS):
        for tap in range(span):
            readers.setdefault(pixel * step + tap * dilation, []).append((pixel, tap))

    def planes(s: Any, image: Value, front: Value) -> Iterator[tuple[Value, Any]]:
        """Each plane in the window, and the count of the window's rows before it."""
        if not is_volume:
            yield image, 0
            return
        for kz in loop(s.kernel_depth):
            z = front + kz * s.dilation_deep
            with emit.when((z >= 0) & (z < s.depth)):
                yield image + z * s.plane_stride, kz * s.kernel_height

    def lines(s: Any, image: Value, front: Value, top: Value) -> Iterator[tuple[Value, Value]]:
        """Each row of pixels in the window, and its number there."""
        for plane, before in planes(s, image, front):
            for ky in loop(s.kernel_height):
                y = top + ky * s.dilation_down
                with emit.when((y >= 0) & (y < s.height)):
                    yield plane + y * s.row_stride, ky + before

    def sum_vector(
        s: Any, at: tuple[Value, ...], channel: Value, mask: Value | None, inside: bool
    ) -> None:
        image, front, top, left, out = at
        line = (s.channels + LANES - 1 & -LANES) * 4
        offset = channel * ITEM_BYTES[dtype]
        totals = [Variable(emit.floats(identity)) for _ in range(SLIDE_PIXELS)]
        for pixels, ky in lines(s, image, front, top):
            for kx in loop(s.kernel_width, step=span):
                if kind == "weighted":
                    first = s.weights + (ky * s.kernel_width + kx) * line + 4 * channel
                    weights = [emit.load(first + line * tap) for tap in range(span)]
                start = pixels + (left + kx * dilation) * s.pixel_stride
                for distance, uses in sorted(readers.items()):
                    x = left + kx * dilation + distance
                    source = start + distance * s.pixel_stride
                    if not inside:
                        source = emit.select((x >= 0) & (x < s.width), source, s.padding)
                    value = to_float(read(source + offset, dtype, mask))
                    for pixel, tap in uses:
                        term = value * weights[tap] if kind == "weighted" else value
                        totals[pixel].value = combine(totals[pixel].value, term)
        for pixel, total in enumerate(totals):
            emit.store(out + line * pixel + 4 * channel, total.value)

    @inner
    def sum_pixels(s: Any, image: Value, front: Value, top: Value, left: Value, out: Value) -> None:
        right = left + (SLIDE_PIXELS - 1) * step + (s.kernel_width - 1) * dilation
        for inside in emit.either((left >= 0) & (right < s.width)):
            for channel, mask in emit.vectors(s.channels):
                sum_vector(s, (image, front, top, left, out), channel, mask, inside)

    def kernel(record: int, task: int, scratch: int) -> int:
        s = read_slide(record)
        line = 4 * padded(s.channels)
        group = SLIDE_PIXELS * greater(1, _FINISH_BYTES // (SLIDE_PIXELS * line))
        for row in range(s.out_rows * task // s.tasks, s.out_rows * (task + 1) // s.tasks):
            index, y = divmod(row, s.out_height)
            index, z = divmod(index, s.out_depth)
            front = z * s.step_deep - s.pad_front
            image, top = s.x + index * s.image_stride, y * s.step_down - s.pad_top
            first = 0
            while first < s.out_width:
                count = lesser(group, s.out_width - first)
                for x in range(0, count, SLIDE_PIXELS):
                    left = (first + x) * step - s.pad_left
                    sum_pixels(s, image, front, top, left, scratch + x * line)
                pixel = row * s.out_width + first
                call(s.finish, record + SLIDE_BYTES, pixel, 0, count, s.channels, scratch, line)
                first += count
        return 0

    return kernel
