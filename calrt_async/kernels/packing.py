"""Weights in the order in which kernels read them.

A matrix is cut into *panels* of `Target.panel` columns, the last only as wide as the whole vectors
that it needs. Each panel is stored row by row, so that a tile streams through it. For the
arithmetic of bytes or of bfloat16, a row holds a word of consecutive depths for each column.

The panels of narrow formats are all whole. With bfloat16, each word of a row holds a column from
the panel's first half below one from its second. With codes, a block has a row of scales, then
perhaps one of zeros, then rows with a word of consecutive codes for each column.
"""

import ctypes
import math
from collections.abc import Iterator

import numpy as np

from calrt_async.kernels.cache import KernelName
from calrt_async.kernels.loader import kernel
from calrt_async.kernels.target import target
from calrt_async.kernels.weight_formats import BYTES, SMALL_BYTES, WeightFormat

PACK, DROP_FAINT = ("movement.pack",), ("movement.drop_faint",)
_RUN_BYTES = 1 << 20  # of weights that are packed at once, and so of any temporary

_BlockFunction = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 8)


def pack_reals(out: np.ndarray, weights: np.ndarray, format: WeightFormat) -> None:
    """Pack `weights[column, *depth]` into the bytes `out`. The format must hold them exactly."""
    if not format.is_narrow:
        pack_floats(out.view(np.float32), weights.astype(np.float32, copy=False))
        return
    half = target().panel // 2
    rows = out.view(format.element).reshape(-1, weights[0].size, 2 * half)
    for panels, part in _by_panels(weights):
        values = part.swapaxes(1, 2)
        if format.element == "float16":
            rows[panels] = values
        else:
            rows[panels, :, ::2], rows[panels, :, 1::2] = values[..., :half], values[..., half:]


def pack_floats(out: np.ndarray, weights: np.ndarray) -> None:
    """Pack `weights[column, *depth]` into the flat array `out`."""
    depth, panel = math.prod(weights.shape[1:]), target().panel
    pack = kernel(*PACK)
    # Several panels at once, so that weights stored row by row are read a page at a time.
    for first in range(0, len(weights), 16 * panel):
        part = weights[first : first + 16 * panel].reshape(-1, depth)
        part = part if 4 in part.strides else np.ascontiguousarray(part)
        operands = (out[first * depth :].ctypes.data, 0, 0, part.ctypes.data, *part.strides[::-1])
        _run_block(pack, operands, depth, len(part))


def drop_faint(out: np.ndarray) -> None:
    """Clear packed float32 weights of those that are all but zero."""
    _run_block(kernel(*DROP_FAINT), (out.ctypes.data, 0, 0), 1, out.nbytes // 4)


def filters_kernel(size: int) -> KernelName:
    return "winograd.filters", size


def pack_winograd(out: np.ndarray, weights: np.ndarray, size: int) -> None:
    """Pack 3x3 `weights[column, channel, y, x]` with a panel for each point of a patch."""
    channels, points, panel = weights.shape[1], (size + 2) ** 2, target().panel
    transform = kernel(*filters_kernel(size))
    plain = np.empty(9 * channels * panel, np.float32)
    for first in range(0, len(weights), panel):
        part = weights[first : first + panel]
        pack_floats(plain, part)
        line = 4 * target().padded(len(part))
        origin = out[first * points * channels :].ctypes.data
        operands = (origin, line, 4, plain.ctypes.data, 9 * line, 4)
        _run_block(transform, operands, channels, line // 4)


def pack_words(out: np.ndarray, weights: np.ndarray) -> None:
    """Pack `weights[column, tap, depth]` as the dtype of `out`, with whole words for each tap."""
    columns, taps, depth = weights.shape
    panel, start, filled = target().panel, 0, depth + -depth % (4 // out.itemsize)
    for first in range(0, columns, panel):
        part = weights[first : first + panel]
        padded = np.zeros((target().padded(len(part)), taps, filled), out.dtype)
        padded[: len(part), :, :depth] = part
        words = padded.reshape(len(padded), -1).view(np.int32).T
        out[start : start + padded.size].view(np.int32).reshape(words.shape)[...] = words
        start += padded.size


def byte_format(weights: np.ndarray) -> WeightFormat:
    """That of the fastest integer tile that is exact for these weights."""
    has_pairs = target().lanes >= 8 and not target().has_byte_dot
    return SMALL_BYTES if has_pairs and weights.min() >= -64 and weights.max() <= 64 else BYTES


def pack_codes(
    out: np.ndarray, format: WeightFormat, block: int, codes: np.ndarray, headers: list[np.ndarray]
) -> None:
    """Pack `codes[column, byte]`, which have scales and perhaps zeros for each `block`."""
    panel, words = target().panel, format.block * format.bits // 32
    blocks = out.reshape(format.padded(len(codes)) // panel, -1, format.column_bytes * panel)
    count, start = blocks.shape[1], 0
    for values, dtype in zip(headers, (format.scales, format.zeros), strict=False):
        end = start + panel * np.dtype(dtype).itemsize
        for panels, part in _by_panels(values):
            part = part if block == format.block else part.repeat(block // format.block, 2)
            blocks[panels, :, start:end].view(dtype)[...] = part[..., :count].swapaxes(1, 2)
        start = end
    for panels, part in _by_panels(codes):
        if (missing := 4 * words * count - part.shape[2]) > 0:
            part = np.pad(part, ((0, 0), (0, 0), (0, missing)))
        source = np.ascontiguousarray(part[..., : 4 * words * count]).view(np.uint32)
        places = blocks[panels, :, start:].view(np.uint32).reshape(-1, count, words, panel)
        places[...] = source.reshape(-1, panel, count, words).transpose(0, 2, 3, 1)


def _by_panels(x: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    """Runs of panels, and `x[column, *depth]` for each as `[panel, column, depth]`."""
    panel = target().panel
    run = panel * max(_RUN_BYTES // (panel * x[0].nbytes), 1)
    for first in range(0, len(x), run):
        part = x[first : first + run].reshape(-1, x[0].size)
        if missing := -len(part) % panel:
            part = np.pad(part, ((0, missing), (0, 0)))
        yield slice(first // panel, (first + run) // panel), part.reshape(-1, panel, x[0].size)


def _run_block(function: int, operands: tuple[int, ...], rows: int, columns: int) -> None:
    words = np.array(operands, np.int64)
    _BlockFunction(function)(words.ctypes.data, 0, 0, rows, columns, 0, 0)
