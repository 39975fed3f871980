"""How numbers, feature maps and weights lie in the accelerator's memory."""

import math
import struct
from collections.abc import Sequence

import numpy as np

IMAGE_ALIGNMENT = 16
FILTER_NUM_ALIGNMENT = 32
FILTER_ELEMENT_ALIGNMENT = 16
BS_NUM_ALIGNMENT = 8
BIAS_NUM_ALIGNMENT = 16

HALF_MAX = 65504.0
HALF_BYTES = 2
INT8_MAX = 127
_FLOAT32_MAX = float(np.finfo(np.float32).max)


def align_to_x(num: int, x: int) -> int:
    return (num + x - 1) // x * x


def fp32_2_fp16(value: float) -> int:
    """The bit pattern of the nearest fp16 value. Ties go to even, and overflow saturates."""
    return int(to_halves(np.asarray(value)).view(np.uint16))


def fp16_2_fp32(bits: int) -> float:
    """The value of an fp16 bit pattern, which may be given as a signed 16-bit number."""
    return struct.unpack("<e", struct.pack("<H", bits & 0xFFFF))[0]


def fp32_bits(value: float) -> int:
    """The bit pattern of an fp32 value, as the ratios of `ResizeArgs` take it."""
    return int(np.float32(value).view(np.uint32))


def to_halves(values: np.ndarray) -> np.ndarray:
    return np.clip(values, -HALF_MAX, HALF_MAX).astype(np.float16)


def scale_pair(largest: float) -> np.ndarray:
    """`[m/127, 127/m]` for a tensor whose largest magnitude is m; `[0, 0]` if all is zero."""
    inverse = min(INT8_MAX / largest, _FLOAT32_MAX) if largest else 0.0
    return np.array([largest / INT8_MAX, inverse], np.float32)


def widest(pairs: Sequence[np.ndarray]) -> np.ndarray:
    """The scale pair that covers all of these."""
    return pairs[int(np.argmax([pair[0] for pair in pairs]))]


def largest_magnitude(values: np.ndarray) -> float:
    """Works on the bit patterns, which numpy compares far faster than it does halves."""
    signed, unsigned = (np.int16, np.uint16) if values.itemsize == 2 else (np.int32, np.uint32)
    sign = 1 << (8 * values.itemsize - 1)
    # As unsigned numbers the negative values rank first, and as signed the positive ones.
    bits = int(np.maximum.reduce(values.view(unsigned), axis=None))
    if bits >= sign:
        bits = max(bits - sign, int(np.maximum.reduce(values.view(signed), axis=None)))
    return float(unsigned(bits).view(values.dtype))


def row_pitch(width: int, channels: int) -> int:
    """Elements from one row of a feature map to the next."""
    return align_to_x(width * channels, IMAGE_ALIGNMENT)


def image_bytes(height: int, width: int, channels: int) -> int:
    return height * row_pitch(width, channels) * HALF_BYTES


def image_view(raw: np.ndarray, height: int, width: int, channels: int) -> np.ndarray:
    """The [height, width, channels] halves within a feature map's bytes."""
    strides = (row_pitch(width, channels) * HALF_BYTES, channels * HALF_BYTES, HALF_BYTES)
    return np.ndarray((height, width, channels), np.float16, raw, 0, strides)


def filters_per_pass(elements: int, filter_cap: int) -> int:
    """How many filters of this length fit the weight banks at once; 0 if not even one does."""
    words = align_to_x(elements, FILTER_ELEMENT_ALIGNMENT) // FILTER_ELEMENT_ALIGNMENT
    return min(filter_cap, filter_cap // words * FILTER_NUM_ALIGNMENT)


def filter_bytes(count: int, elements: int, groups: int) -> int:
    padded_count = align_to_x(count // groups, FILTER_NUM_ALIGNMENT) * groups
    return padded_count * align_to_x(elements, FILTER_ELEMENT_ALIGNMENT)


def quantize_filters(filters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each OIHW filter as a row of int8 in HWI order, and the magnitude that 127 stands for."""
    ordered, count = filters.transpose(0, 2, 3, 1), len(filters)
    if filters.dtype == np.int8:
        return ordered.reshape(count, -1), np.full(count, float(INT8_MAX))
    rows = ordered.astype(np.float64, order="C").reshape(count, -1)
    peaks = np.maximum(rows.max(axis=1), -rows.min(axis=1))
    rows *= INT8_MAX
    rows /= np.where(peaks > 0, peaks, 1)[:, None]
    rows += np.copysign(0.5, rows)  # the cast truncates, so halves round away from zero
    return rows.astype(np.int8), peaks


def format_filters(
    filters: np.ndarray, *, groups: int = 1
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Quantise OIHW filters, each by its own largest magnitude, and lay them out for the fabric.

    Returns the int8 bytes, the scale pair of all filters together, and for each filter the ratio
    of its largest magnitude to the overall one. Multiply that ratio into the channel's scale.
    Filters that are int8 already are stored as they are.
    """
    count = len(filters)
    rows, peaks = quantize_filters(filters)
    elements = rows.shape[1]
    stored = np.zeros(filter_bytes(count, elements, groups), np.int8)
    padded = stored.reshape(groups, -1, align_to_x(elements, FILTER_ELEMENT_ALIGNMENT))
    padded[:, : count // groups, :elements] = rows.reshape(groups, -1, elements)
    # A filter's place in its block of 32 is (eight, four, pair, member). The fours at even places
    # come first, and the two members of a pair alternate word by word.
    blocks = stored.reshape(-1, 4, 2, 2, 2, padded.shape[2] // 16, 16)
    interleaved = blocks.transpose(0, 2, 1, 3, 5, 4, 6).reshape(-1)
    largest = float(peaks.max())
    return interleaved, scale_pair(largest), peaks / (largest or 1.0)


def parse_filters(raw: np.ndarray, shape: tuple[int, int, int, int], groups: int) -> np.ndarray:
    """The int8 OIHW filters that `format_filters` laid out."""
    count, channels, height, width = shape
    elements = channels * height * width
    length = align_to_x(elements, FILTER_ELEMENT_ALIGNMENT)
    blocks = raw.view(np.int8).reshape(-1, 2, 4, 2, length // 16, 2, 16)
    padded = blocks.transpose(0, 2, 1, 3, 5, 4, 6).reshape(groups, -1, length)
    rows = padded[:, : count // groups, :elements]
    return rows.reshape(count, height, width, channels).transpose(0, 3, 1, 2)


def scale_bias_bytes(count: int, groups: int) -> int:
    return align_to_x(count // groups, BS_NUM_ALIGNMENT) * groups * 2 * 4


def format_scale_bias(scale: np.ndarray, bias: np.ndarray, *, groups: int = 1) -> np.ndarray:
    """Interlace a convolution's fp32 channel scales and biases: four biases, four scales."""
    per_group = len(scale) // groups
    table = np.zeros((2, groups, align_to_x(per_group, BS_NUM_ALIGNMENT)), np.float32)
    table[0, :, :per_group] = np.reshape(bias, (groups, per_group))
    table[1, :, :per_group] = np.reshape(scale, (groups, per_group))
    return table.reshape(2, -1, 4).transpose(1, 0, 2).reshape(-1)


def parse_scale_bias(raw: np.ndarray, count: int, groups: int) -> tuple[np.ndarray, np.ndarray]:
    table = raw.view(np.float32).reshape(-1, 2, 4).transpose(1, 0, 2).reshape(2, groups, -1)
    bias, scale = table[:, :, : count // groups].reshape(2, count)
    return scale, bias


def format_depthwise(values: np.ndarray) -> np.ndarray:
    """Depthwise filters [C, height, width], or biases [C], as fp16 with aligned channels last."""
    channels = len(values)
    padded = np.zeros((*values.shape[1:], align_to_x(channels, BIAS_NUM_ALIGNMENT)), np.float16)
    padded[..., :channels] = to_halves(np.moveaxis(values, 0, -1))
    return padded


def channel_alignment(channels: int) -> int:
    return math.lcm(channels, IMAGE_ALIGNMENT)


def format_channel_vector(values: np.ndarray) -> np.ndarray:
    """Multipliers or biases for the scale command: fp16, repeated to a whole number of words."""
    return np.tile(to_halves(values), channel_alignment(len(values)) // len(values))
