"""Weights in the order in which kernels read them.

A matrix is cut into *panels* of `Target.panel` columns, the last only as wide as the whole vectors
that it needs. Each panel is stored row by row, so that a tile streams through it. With bytes, a
row holds four consecutive depths for each column.
"""

import ctypes
import math

import numpy as np

from calrt_async.kernels.cache import KernelName
from calrt_async.kernels.loader import kernel
from calrt_async.kernels.target import target

PACK = ("movement.pack",)

_BlockFunction = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 8)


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


def pack_bytes(out: np.ndarray, weights: np.ndarray) -> None:
    """Pack int8 `weights[column, tap, depth]`, padding each tap's depth to a multiple of 4."""
    columns, taps, depth = weights.shape
    panel, start = target().panel, 0
    for first in range(0, columns, panel):
        part = weights[first : first + panel]
        padded = np.zeros((target().padded(len(part)), taps, -(-depth // 4) * 4), np.int8)
        padded[: len(part), :, :depth] = part
        quads = padded.reshape(len(padded), -1).view(np.int32).T
        out[start : start + padded.size].view(np.int32).reshape(quads.shape)[...] = quads
        start += padded.size


def byte_arithmetic(weights: np.ndarray) -> str:
    """The fastest integer tile that is exact for these weights."""
    has_pairs = target().lanes >= 8 and not target().has_byte_dot
    return "small_bytes" if has_pairs and weights.min() >= -64 and weights.max() <= 64 else "bytes"


def _run_block(function: int, operands: tuple[int, ...], rows: int, columns: int) -> None:
    words = np.array(operands, np.int64)
    _BlockFunction(function)(words.ctypes.data, 0, 0, rows, columns, 0, 0)
