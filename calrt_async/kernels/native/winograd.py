"""3x3 convolutions by Winograd's method: transform patches, multiply, and transform back."""

from typing import Any

import numpy as np

from calrt_async.kernels.native import emit
from calrt_async.kernels.native.emit import (
    LANES,
    Value,
    call,
    inner,
    lesser,
    load,
    reader,
    set_word,
    store,
)
from calrt_async.kernels.native.sweep import Block, block_function, ceil_div
from calrt_async.kernels.native.tile import PANEL, multiply, padded
from calrt_async.kernels.records import WinogradRecord
from calrt_async.kernels.winograd import matrices

read_winograd = reader(WinogradRecord)
WINOGRAD_BYTES = 8 * len(WinogradRecord._fields)


def _combine(factors: np.ndarray, values: list[Value]) -> Value:
    terms = [(float(f), x) for f, x in zip(factors, values, strict=True) if f]
    # Starting from a factor of one makes every other term a single multiply-add.
    terms.sort(key=lambda term: term[0] != 1)
    products = [x if factor == 1 else x * factor for factor, x in terms]
    return sum(products[1:], products[0])


def _apply(matrix: np.ndarray, values: list[Value]) -> list[Value]:
    """`matrix @ values`. Sample points come in pairs of opposite sign, which share their sums."""
    count = matrix.shape[1]
    if len(matrix) < count:  # the output transform: the pairs are columns
        matrix, values = matrix.copy(), list(values)
        for i in range(1, count - 1, 2):
            values[i : i + 2] = values[i] + values[i + 1], values[i] - values[i + 1]
            matrix[1::2, i] = matrix[::2, i + 1] = 0
            matrix[1::2, i + 1] *= -1
        return [_combine(row, values) for row in matrix]
    results = [_combine(matrix[0], values)]
    for plus, minus in zip(matrix[1:-1:2], matrix[2:-1:2], strict=True):
        shared, opposed = _combine((plus + minus) / 2, values), (plus - minus) / 2
        scale = opposed[np.flatnonzero(opposed)[-1]]
        rest = _combine(opposed / scale, values)
        results += [shared + rest * float(scale), shared + rest * -float(scale)]
    return [*results, _combine(matrix[-1], values)]


def _transform(matrix: np.ndarray, fetch: Any, put: Any) -> None:
    """`matrix @ square @ matrix.T`, where `fetch(i, j)` and `put(i, j, value)` move vectors."""
    count = matrix.shape[1]
    columns = [_apply(matrix, [fetch(i, j) for i in range(count)]) for j in range(count)]
    for i, row in enumerate(zip(*columns, strict=True)):
        for j, value in enumerate(_apply(matrix, list(row))):
            put(i, j, value)


def filters(size: int) -> Any:
    """Turns a panel whose rows are `[channel, y, x]` into a panel for each point of a patch."""
    side = size + 2

    def generate(block: Block) -> None:
        out, x = block.operands(2)
        line, panel = 4 * block.columns, out.row_stride * block.rows

        def at(source: Value, target: Value) -> None:
            _transform(
                matrices(size)[1],
                lambda i, j: load(source + line * (3 * i + j)),
                lambda i, j, value: store(target + panel * (side * i + j), value),
            )

        for channel in emit.loop(block.rows):
            for column in emit.loop(block.columns, step=LANES):
                at(x.row(channel) + 4 * column, out.row(channel) + 4 * column)

    return block_function(generate)


def convolve(size: int) -> Any:
    side = size + 2
    points = side * side
    outputs, _, inputs = matrices(size)

    @inner
    def transform_patch(pixels: Value, channels: Value, out: Value, stride: Value) -> None:
        def at(offset: Value, mask: Value | None) -> None:
            _transform(
                inputs,
                lambda i, j: load(emit.load_word(pixels, side * i + j) + offset, mask),
                lambda i, j, value: store(out + stride * (side * i + j) + offset, value),
            )

        for channel, mask in emit.vectors(channels):
            at(4 * channel, mask)

    @inner
    def restore_patch(products: Value, stride: Value, width: Value, out: Value) -> None:
        def at(offset: Value) -> None:
            _transform(
                outputs,
                lambda i, j: load(products + stride * (side * i + j) + offset),
                lambda i, j, value: store(out + 4 * PANEL * (size * i + j) + offset, value),
            )

        for column in emit.loop(width, step=LANES):
            at(4 * column)

    @inner
    def clear(address: Value, count: Value) -> None:
        for index in emit.loop(count, step=LANES):
            store(address + 4 * index, emit.floats(0))

    def kernel(record: int, task: int, scratch: int) -> int:
        w = read_winograd(record)
        block_column, block = divmod(task, ceil_div(w.patches, w.patch_block))
        first, first_column = block * w.patch_block, block_column * w.column_block
        count = lesser(w.patch_block, w.patches - first)
        down, across = ceil_div(w.out_height, size), ceil_div(w.out_width, size)

        # The odd cache line keeps a patch's points from falling into one cache set.
        line = 4 * padded(w.channels)
        patch_stride, product_stride = count * line | 64, count * 4 * PANEL | 64
        restored, zeros = scratch, scratch + 4 * PANEL * size * size
        patches = zeros + line
        products = patches + points * patch_stride
        spare = products + points * product_stride
        clear(zeros, w.channels)

        for patch in range(count):
            rest, px = divmod(first + patch, across)
            image, py = divmod(rest, down)
            for i in range(side):
                y = py * size + i - w.pad_top
                for j in range(side):
                    x = px * size + j - w.pad_left
                    pixel = w.x + image * w.image_stride + y * w.row_stride + x * w.pixel_stride
                    inside = 0 <= y < w.height and 0 <= x < w.width
                    set_word(spare, side * i + j, pixel if inside else zeros)
            transform_patch(spare, w.channels, patches + patch * line, patch_stride)

        for column in range(first_column, lesser(first_column + w.column_block, w.columns), PANEL):
            columns = lesser(PANEL, w.columns - column)
            width = padded(columns)
            for point in range(points):
                panel = w.weights + 4 * w.channels * (column * points + point * width)
                a, c = patches + point * patch_stride, products + point * product_stride
                multiply(w.tile, a, line, count, w.channels, panel, columns, c, spare)
            for patch in range(count):
                rest, px = divmod(first + patch, across)
                image, py = divmod(rest, down)
                restore_patch(products + 4 * patch * width, product_stride, width, restored)
                for i in range(lesser(size, w.out_height - py * size)):
                    pixel = (image * w.out_height + py * size + i) * w.out_width + px * size
                    call(
                        w.finish, record + WINOGRAD_BYTES, pixel, column,
                        lesser(size, w.out_width - px * size), columns,
                        restored + 4 * PANEL * size * i, 4 * PANEL,
                    )  # fmt: skip
        return 0

    return kernel
