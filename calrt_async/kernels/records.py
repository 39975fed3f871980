"""What each kernel is told about its step. Every field is one word, and strides are in bytes.

Kernels trust their records, so a swapped field corrupts memory: always fill them by keyword.

A *block function* works on a rectangle of 2-D operands, each given as `address, row stride,
column stride`, the output first. `sweep` runs one over whole tensors. Kernels that accumulate run
one, `finish`, on their sums while those are still in cache; its operands follow their record.
"""

import struct
from typing import NamedTuple

OPERAND_WORDS = 3


class SweepRecord(NamedTuple):
    """Followed by the operands, then for each outer axis its size and every operand's stride."""

    block: int
    operand_count: int
    outer_rank: int
    rows: int
    columns: int
    row_block: int
    column_block: int
    blocks: int
    tasks: int


class JumpRecord(NamedTuple):
    """Adds `advance` to the counter, and jumps if `flag and counter < limit` comes out as `on`."""

    steps: int
    words: int
    """How far to jump, in either unit. The linker fills them in."""
    on: int
    flag: int
    """The address of a byte."""
    counter: int
    """Zero, or the address of a word, as is the limit."""
    advance: int
    limit: int


class GemmRecord(NamedTuple):
    """Sums over taps of `a[row start + tap offset :][: tap length] @ b`, for each batch.

    A matrix product has one tap. A convolution has one for each stretch of its window that is
    contiguous in a channels-last image, and a row for each output pixel.
    """

    tile: int
    narrow_tile: int
    direct_rows: int
    """For narrow weights: their own tile, and the most rows for which it does all the work."""
    finish: int
    a: int
    b: int
    """Packed panels."""
    taps: int
    """Pairs of offset and length."""
    tap_count: int
    pass_taps: int
    """Taps whose weights fit in the cache together."""
    blocks: int
    """In a panel of `b`."""
    first_row: int
    rows: int
    columns: int
    row_block: int
    column_block: int
    columns_outermost: int
    batch_rows: int
    batch_columns: int
    """How far each batch moves in the output: down for stacked matrices, across for groups."""
    a_batch: int
    b_batch: int
    size1: int
    size2: int
    size3: int
    stride0: int
    stride1: int
    stride2: int
    stride3: int
    """Rows of `a`, counted over all batches, lie on a grid of four axes."""
    a_zero: int
    column_sums: int
    b_zeros: int
    """For integers: a uint8, then int32 vectors. `b_zeros` is null when all are zero."""


class WinogradRecord(NamedTuple):
    """A 3x3 convolution of stride 1 on a channels-last image, in square patches."""

    tile: int
    finish: int
    x: int
    weights: int
    height: int
    width: int
    channels: int
    image_stride: int
    row_stride: int
    pixel_stride: int
    pad_top: int
    pad_left: int
    out_height: int
    out_width: int
    columns: int
    patches: int
    patch_block: int
    column_block: int


class SlideRecord(NamedTuple):
    """A window that slides over each channel of a channels-last image."""

    finish: int
    x: int
    weights: int
    """`[kernel depth, height, width, padded channels]`, for a depthwise convolution."""
    padding: int
    """The address of the value that stands for all those outside the image."""
    height: int
    width: int
    channels: int
    image_stride: int
    row_stride: int
    pixel_stride: int
    kernel_height: int
    kernel_width: int
    step_down: int
    dilation_down: int
    pad_top: int
    pad_left: int
    out_height: int
    out_width: int
    first_row: int
    out_rows: int
    tasks: int
    wrap_row: int
    wrap_bytes: int
    """Rows of the image from this one on lie that much earlier, as in a ring."""
    depth: int
    """This and the rest are of a volume's first axis. An image has one plane."""
    plane_stride: int
    kernel_depth: int
    step_deep: int
    dilation_deep: int
    pad_front: int
    out_depth: int


class QuantizeRecord(NamedTuple):
    """Without `codes`, each task leaves its part's range in `ranges`. With them, it reads all."""

    x: int
    size: int
    part: int
    parts: int
    ranges: int
    codes: int
    scale: int
    zero: int


class AttentionRecord(NamedTuple):
    """`softmax(cap(scale * q @ k.T) + mask) @ v` for each batch and head.

    A *column* is one query of one head. Those of the heads that share a key head go together.
    """

    phase: int
    """`ATTEND` or `MERGE`."""
    product: int
    stream: int
    copy: int
    tasks: int
    scale: int
    softcap: int
    causal: int
    window: int
    zero_masked_rows: int
    zero_nan_rows: int
    batches: int
    groups: int
    group_heads: int
    queries: int
    keys: int
    fresh: int
    depth: int
    value_depth: int
    halves: int
    """Whether keys and values are float16. If so, their depth is contiguous."""
    shares: int
    """Among how many tasks a single query's keys are divided. More than 1 needs a `MERGE` step."""
    partials: int
    """What those tasks leave for it: `ATTENTION_SPANS` states for each column."""
    lengths: int
    sinks: int
    rows: int
    masks: int
    """The records of `pages.py`. With `rows`, `k` and `v` are offsets in a page."""
    q: int
    q_batch: int
    q_head: int
    q_row: int
    k: int
    k_batch: int
    k_head: int
    k_row: int
    k_column: int
    v: int
    v_batch: int
    v_head: int
    v_row: int
    v_column: int
    out: int
    out_batch: int
    out_head: int
    out_row: int
    mask: int
    mask_batch: int
    mask_head: int
    mask_row: int


class AppendRecord(NamedTuple):
    """Puts new keys or values after each batch's earlier ones, in a dense tensor or in pages."""

    phase: int
    """`APPEND`."""
    copy: int
    tasks: int
    batches: int
    groups: int
    depth: int
    item: int
    lengths: int
    rows: int
    """The records of `pages.py`. With them there is no past, and `out` is an offset in a page."""
    out: int
    keys: int
    past: int
    past_keys: int
    past_batch: int
    past_head: int
    past_row: int
    past_column: int
    new: int
    fresh: int
    new_batch: int
    new_head: int
    new_row: int
    new_column: int


class RecurrenceRecord(NamedTuple):
    """All steps of a recurrent layer, given the input's part of every gate.

    A *tick* is one phase of one step. Tasks that divide the hidden units take one tick a wave.
    """

    tile: int
    tap: int
    """The tile's only one: all of a hidden state."""
    dots: int
    """The block function to use instead if the weights are not packed, or else null."""
    activate: int
    activations: int
    """For each of a direction's, four float32: its place in `ACTIVATIONS`, alpha, beta and clip."""
    activations_direction: int
    couples_gates: int
    """Whether an LSTM forgets as much as it admits."""
    steps: int
    batch: int
    size: int
    directions: int
    reverse: int
    row_block: int
    unit_block: int
    wave_ticks: int
    weights: int
    weights_direction: int
    weights_gate: int
    """Each gate is packed by itself."""
    bias: int
    bias_direction: int
    peepholes: int
    lengths: int
    """These two may be null."""
    gates: int
    gates_step: int
    gates_row: int
    y: int
    y_step: int
    y_row: int
    """In a row of `gates` or `y`, the directions lie side by side."""
    first_h: int
    first_h_direction: int
    first_h_row: int
    first_c: int
    first_c_direction: int
    first_c_row: int
    h: int
    c: int
    recalled: int
    """Between its phases, a GRU keeps its update gate in `c`, and its reset state here."""
    state_direction: int
    state_row: int


class SuppressionRecord(NamedTuple):
    """Greedy suppression for each *row*: one class in one image. A last wave lists the results."""

    boxes: int
    is_centred: int
    overlap: int
    """The address of a float32."""
    ranked: int
    candidates: int
    """For each row, int64 indices of boxes from the best down, and how many. Both are spoilt."""
    kept: int
    """An int64 for each row."""
    corners: int
    """For each row, five float32 lists of `room` each: the sides and areas of the boxes kept."""
    room: int
    rows: int
    classes: int
    box_count: int
    most: int
    row_block: int
    tasks: int
    wave_boxes: int
    waves: int
    out: int
    total: int


PLAIN_PRODUCT_DTYPES = ("float64", "int32", "uint32", "int64", "uint64")

CELLS = {"RNN": (1, 1), "GRU": (3, 2), "linear GRU": (3, 1), "LSTM": (4, 1)}
"""The gates of each, and the phases of a step. A phase needs all units of the one before."""

ACTIVATIONS = (
    "sigmoid", "tanh", "relu", "softsign", "softplus", "leakyrelu", "thresholdedrelu", "elu",
    "affine", "scaledtanh", "hardsigmoid",
)  # fmt: skip

RECURRENT_ROWS, RECURRENT_UNITS = 96, 2048  # at most in a task, whose sums must fit in scratch

FAINT_WEIGHT = 2.0**-100
"""Smaller ones are subnormal, or make products so, and each use then takes some 100 cycles."""

SLIDE_PIXELS = 8
"""Output pixels that a sliding window sums at once."""

ATTEND, MERGE, APPEND = range(3)
"""What a step asks of the attention kernel."""

ATTENTION_COLUMNS = 64
"""Columns that go through the keys together."""

ATTENTION_SPANS = 16
"""The most parts into which a single query's keys are cut."""

ATTENTION_DEPTH = 2048  # at most, since blocks of keys and values must fit in scratch memory

ATTENTION_KEYS = 1 << 30  # at most, since positions are compared as int32

ATTENTION_STATE_VECTORS = 3
"""In a column's state, before its sums: its highest score, its total, and a factor."""


def float_bits(value: float) -> int:
    return struct.unpack("i", struct.pack("f", value))[0]
