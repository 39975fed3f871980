"""Block functions that read between the pixels of a channels-last image."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from calrt_async.kernels.native import emit
from calrt_async.kernels.native.emit import (
    F32,
    I32,
    I64,
    Value,
    Variable,
    at_least,
    at_most,
    load,
    loop,
    select,
    store,
    vectors,
)
from calrt_async.kernels.native.sweep import Block, block_function

_MOST_SAMPLES = 2.0**40  # along a bin; it only keeps their count an integer


class Tap(NamedTuple):
    offset: Value
    weight: Value


def bilinear() -> Any:
    """Each row is the image at one point. Pixels outside count as zero.

    Operands: output, y, x, the image, its height and width, their strides.
    """

    def generate(block: Block) -> None:
        out, *points, image = block.operands(4)
        for row in loop(block.rows):
            axes = [
                _axis_taps(load(x.row(row), kind=F32), block.setting(4 + i), block.setting(6 + i))
                for i, x in enumerate(points)
            ]
            corners = _corners(*axes)
            for column, mask in vectors(block.columns):
                store(out.row(row) + 4 * column, mix(image.row(row), corners, column, mask), mask)

    return block_function(generate)


def roi_align() -> Any:
    """Each row is the mean of the samples in one bin of a region. A bad region is a fault.

    Operands: output, the bin's row and column (as bare addresses), the region's image index and its
    four corners, the images. Then come, for y and for x: the image's size, its stride and the bins.
    Last are the count and stride of the images, the bytes in an index, the samples along a bin (0
    for one a pixel), whether pixels are centred on halves, and the scale.
    """

    def generate(block: Block) -> Value:
        out, *places, index, corners, images = block.operands(6)
        batch, image_stride, index_bytes, ratio, halves = map(block.setting, range(12, 17))
        scale, is_centred = emit.first_lane(emit.splat_bits(block.setting(17))), halves > 0
        image = Variable(emit.constant(0))
        for wide in emit.either(index_bytes.equals(8)):
            image.value = load(index.address, kind=I64 if wide else I32).convert("sext", I64)
        left, top, right, bottom = (load(corners.address + 4 * i, kind=F32) for i in range(4))
        is_valid = (image.value >= 0) & (image.value < batch)
        for corner in (left, top, right, bottom):
            is_valid &= (corner - corner).equals(0)

        def side(axis: int, row: Value, low: Value, high: Value) -> _Side:
            size, stride, bins = map(block.setting, range(6 + 3 * axis, 9 + 3 * axis))
            low, high = (emit.rounded("fmul", end, scale) for end in (low, high))
            span = select(is_centred, high - low, at_least(high - low, 1.0)) / _real(bins)
            start = select(is_centred, low - 0.5, low)
            return _Side(start, span, _real(places[axis].row(row)), ratio, size, stride)

        with emit.when(is_valid):
            pixels = images.address + image.value * image_stride
            for row in loop(block.rows):
                down, across = side(0, row, top, bottom), side(1, row, left, right)
                _average(out.row(row), pixels, block.columns, down, across)
        return select(is_valid, 0, 1)

    return block_function(generate)


class _Side:
    """The samples along one side of a bin, but for those that are far outside the image."""

    def __init__(
        self, start: Value, span: Value, place: Value, ratio: Value, size: Value, stride: Value
    ) -> None:
        self._start, self._span, self._place = start, span, place
        self._size, self._stride = size, stride
        self.samples = select(ratio > 0, _real(ratio), _within(-_floor(-span), _MOST_SAMPLES))
        # Where the span decides, many samples lie at least half a pixel apart.
        count, most = self.samples.convert("fptosi", I64), 2 * size + 8 + ratio
        before = _floor(((-1.0 - start) / span - place) * self.samples) - 1.0
        self.first = select(count > most, _within(before, self.samples).convert("fptosi", I64), 0)
        self.end = at_most(self.first + most, count)

    def taps(self, sample: Value) -> list[Tap]:
        along = self._place + (_real(sample) + 0.5) / self.samples
        point, size = self._start + self._span * along, _real(self._size)
        point = select((point >= -1.0) & (point <= size), _within(point, size - 1.0), -2.0)
        return _axis_taps(point, self._size, self._stride)


def _average(out: Value, image: Value, channels: Value, down: _Side, across: _Side) -> None:
    for column, mask in vectors(channels):
        store(out + 4 * column, emit.floats(0), mask)
    share = 1.0 / (down.samples * across.samples)
    for y in loop(down.end, down.first):
        rows = [Tap(offset, weight * share) for offset, weight in down.taps(y)]
        for x in loop(across.end, across.first):
            corners = _corners(rows, across.taps(x))
            for column, mask in vectors(channels):
                total = load(out + 4 * column, mask) + mix(image, corners, column, mask)
                store(out + 4 * column, total, mask)


def _axis_taps(point: Value, size: Value, stride: Value) -> list[Tap]:
    """A pixel that is outside gets no weight, and the first pixel's place."""
    below = _floor(point)
    taps = []
    for pixel, weight in ((below, 1.0 - (point - below)), (below + 1.0, point - below)):
        inside = (pixel >= 0.0) & (pixel < _real(size))
        index = select(inside, pixel, 0.0).convert("fptosi", I64)
        taps.append(Tap(index * stride, select(inside, weight, 0.0)))
    return taps


def _corners(rows: Sequence[Tap], columns: Sequence[Tap]) -> list[Tap]:
    return [
        Tap(y.offset + x.offset, emit.splat(y.weight * x.weight)) for y in rows for x in columns
    ]


def mix(image: Value, corners: Sequence[Tap], column: Value, mask: Value | None) -> Value:
    """A weight of zero hides even a NaN."""
    terms = [
        select(weight.equals(0), 0.0, load(image + offset + 4 * column, mask)) * weight
        for offset, weight in corners
    ]
    return sum(terms[1:], terms[0])


def _within(x: Value, highest: Any) -> Value:
    """From 0 up. NaN becomes 0."""
    return select(x > 0.0, at_most(x, highest), 0.0)


def _floor(x: Value) -> Value:
    return emit.llvm("floor.f32", F32, x)


def _real(n: Value) -> Value:
    return n.convert("sitofp", F32)
