"""Recurrent layers: one product for the input's part of all gates, then one step for all time."""

import math
from typing import NamedTuple

import numpy as np

from calrt_async.compiler.internal_ops import PackedMatMul, PackedRecurrent
from calrt_async.core.dtypes import FLOAT32, INT64
from calrt_async.core.open_sizes import deferred, nominal
from calrt_async.core.tape import pinned
from calrt_async.core.tensors import TensorType
from calrt_async.kernels.cache import KernelName
from calrt_async.kernels.packing import PACK
from calrt_async.kernels.records import (
    ACTIVATIONS,
    CELLS,
    RECURRENT_ROWS,
    RECURRENT_UNITS,
    RecurrenceRecord,
)
from calrt_async.kernels.target import target
from calrt_async.kernels.weight_formats import FLOATS
from calrt_async.ops.recurrent import GRU, LSTM, RNN, Recurrent
from calrt_async.planning.builder import Builder
from calrt_async.planning.costs import count_tasks, nanoseconds
from calrt_async.planning.lowering import gemm, plain_products
from calrt_async.planning.lowering.copies import dense, packed_along, reshaped
from calrt_async.planning.lowering.lookup import Declared, lowers
from calrt_async.planning.lowering.pointwise import lower
from calrt_async.planning.lowering.sweep import block_size, ceil_div
from calrt_async.planning.strides import View

_ACTIVATE = ("cells.activate",)
_DOTS = plain_products.kernel(plain_products.DOTS, FLOAT32)
_WAVE_NS = 1_000_000  # so that cancellation is prompt
_SHARED_BYTES = 512 << 10  # threads divide weights of this size, though they then meet at each tick
_GATE_FLOPS = 64  # as many take as long as activating one unit of a gate does
_TICK_FLOPS = 10_000  # and as a tick of the smallest layer does
_LINE_UNITS = 16  # states are padded to whole cache lines, so that threads write to none together


def _cell(layer: Recurrent) -> str:
    return "linear GRU" if isinstance(layer, GRU) and layer.linear_before_reset else layer.op_type


def _kernels(layer: Recurrent) -> list[KernelName]:
    return [*gemm.kernels(FLOATS), _ACTIVATE, ("recurrent.recur", _cell(layer))]


def _kernels_with_packing(op: Recurrent, x: Declared, *_: Declared | None) -> list[KernelName]:
    return [PACK, _DOTS, *_kernels(op)] if x.dtype == FLOAT32 else []


@lowers(RNN, GRU, LSTM, kernels=_kernels_with_packing)
def _unpacked(
    builder: Builder, op: Recurrent, _y: TensorType, x: View, w: View, r: View, *rest: View | None
) -> list[View] | None:
    if x.dtype != FLOAT32 or not w.size:
        return None
    size = pinned(r.shape[2])
    columns = op.directions * op.gates * size
    w = reshaped(builder, packed_along(builder, w, 2), (columns, w.shape[2])).transposed((1, 0))
    r = reshaped(builder, dense(builder, r), (op.directions * op.gates, size, size))
    # Packing the weights takes longer than a few steps do.
    if 0 < nominal(x.shape[0] * x.shape[1]) <= plain_products.THIN:
        gates = builder.empty(FLOAT32, (*x.shape[:2], columns))
        plain_products.launch(builder, plain_products.DOTS, gates, packed_along(builder, x, 2), w)
        return _recur(builder, op, gates, r, *rest, dots=builder.kernels[_DOTS])
    gates = _project(builder, x, gemm.pack_at_run_time(builder, w), columns)
    return _recur(
        builder, op, gates, gemm.pack_at_run_time(builder, r.transposed((0, 2, 1))), *rest
    )


@lowers(PackedRecurrent, kernels=lambda op, *_: _kernels(op.layer))
def _packed(
    builder: Builder, op: PackedRecurrent, _y: TensorType, x: View, w: View, *rest: View
) -> list[View]:
    columns = math.prod(op.weight_shapes[0][:2])
    return _recur(builder, op.layer, _project(builder, x, w, columns), *rest)


def _recur(
    builder: Builder,
    layer: Recurrent,
    gates: View,
    r: View,
    bias: View | None = None,
    lengths: View | None = None,
    first_h: View | None = None,
    first_c: View | None = None,
    peepholes: View | None = None,
    *,
    dots: int = 0,
) -> list[View]:
    """`gates` are the input's part of them. `r` is packed, unless there is a kernel for `dots`."""
    directions, (gate_count, phases) = layer.directions, CELLS[_cell(layer)]
    swap = (1, 0, 2) if layer.layout else (0, 1, 2)  # between the layer's layout and the first
    gates = gates.transposed(swap)
    (steps, batch, _), size = gates.shape, gates.shape[2] // (directions * gate_count)
    # Most models go on to join each row's directions, which is then no copy.
    y = builder.empty(FLOAT32, (steps, batch, directions, size), (*swap, 3))
    state = (directions, batch, size + -size % _LINE_UNITS)
    h, c = (builder.empty(FLOAT32, state) for _ in range(2))

    def or_zeros(given: View | None, *shape: int) -> View:
        if given is None:
            return builder.constant(np.zeros(shape[-1], FLOAT32)).broadcast(shape)
        return packed_along(builder, given, -1)

    bias = or_zeros(bias, directions, 2 * gate_count * size)
    first_h, first_c = (
        or_zeros(first and first.transposed(swap), directions, batch, size)
        for first in (first_h, first_c)
    )
    activations = builder.constant(_activations(layer))
    gate_bytes = 4 * size * (size if dots else target().padded(size))
    cut = _cut(steps, batch, size, directions, gate_count, phases)
    record = RecurrenceRecord(
        tile=builder.kernels[gemm.FLOAT_TILE], dots=dots,
        tap=builder.constant(np.array([0, 4 * size], INT64)).address,
        activate=builder.kernels[_ACTIVATE], activations=activations.address,
        activations_direction=activations.strides[0],
        couples_gates=isinstance(layer, LSTM) and bool(layer.input_forget),
        steps=steps, batch=batch, size=size, directions=directions,
        reverse=layer.direction == "reverse",
        row_block=cut.rows, unit_block=cut.units, wave_ticks=cut.ticks,
        weights=r.address, weights_direction=gate_count * gate_bytes, weights_gate=gate_bytes,
        bias=bias.address, bias_direction=bias.strides[0],
        peepholes=dense(builder, peepholes).address if peepholes else 0,
        lengths=dense(builder, lengths).address if lengths else 0,
        gates=gates.address, gates_step=gates.strides[0], gates_row=gates.strides[1],
        y=y.address, y_step=y.strides[0], y_row=y.strides[1],
        first_h=first_h.address, first_h_direction=first_h.strides[0],
        first_h_row=first_h.strides[1],
        first_c=first_c.address, first_c_direction=first_c.strides[0],
        first_c_row=first_c.strides[1],
        h=h.address, c=c.address,
        recalled=builder.empty(FLOAT32, state).address if phases > 1 else 0,
        state_direction=h.strides[0], state_row=h.strides[1],
    )  # fmt: skip
    flops = gates.size * (2 * size + _GATE_FLOPS) + steps * directions * _TICK_FLOPS
    builder.add(
        "recurrent", builder.kernels["recurrent.recur", _cell(layer)], cut.tasks, record,
        flops, steps * r.nbytes, waves=cut.waves,
    )  # fmt: skip
    finals = [final.narrowed(2, 0, size).transposed(swap) for final in (h, c)]
    return [y.transposed((1, 0, 2, 3) if layer.layout else (0, 2, 1, 3)), *finals[: layer.states]]


def _project(builder: Builder, x: View, w: View, columns: int) -> View:
    product = PackedMatMul(weight_shape=(x.shape[2], columns))
    return lower(builder, product, [x, w], [TensorType(FLOAT32, (*x.shape[:2], columns))])[0]


def _activations(layer: Recurrent) -> np.ndarray:
    clip = math.inf if layer.clip is None else layer.clip
    rows = [
        (ACTIVATIONS.index(name), *(*parameters, 0, 0)[:2], clip)
        for name, parameters in layer.chosen_activations()
    ]
    table = np.array(rows, FLOAT32).reshape(layer.directions, -1, 4)
    table[:, 2:, 3] = math.inf  # an LSTM's cell state is not clipped
    return table


class _Cut(NamedTuple):
    rows: int
    units: int
    ticks: int
    """A task's."""
    tasks: int
    waves: int


@deferred
def _cut(steps: int, batch: int, size: int, directions: int, gates: int, phases: int) -> _Cut:
    """Directions and rows never wait for one another, so threads divide those if they can."""
    row_flops, nbytes = gates * size * (2 * size + _GATE_FLOPS), 4 * gates * size * size
    step_flops = directions * batch * row_flops
    down, across = ceil_div(batch, RECURRENT_ROWS), ceil_div(size, RECURRENT_UNITS)
    if nbytes >= _SHARED_BYTES:
        tasks = count_tasks(step_flops, directions * nbytes, each_core=1)
        across = max(across, ceil_div(tasks, directions * down))
    else:
        some_steps = min(steps, ceil_div(_WAVE_NS, 2 * math.ceil(nanoseconds(step_flops, 0))))
        parts = ceil_div(count_tasks(step_flops * some_steps, 0, each_core=1), directions)
        down = ceil_div(down, parts) * parts
    rows, units = block_size(batch, down), block_size(size, across, target().panel)
    ticks = 1
    if units >= size:
        ticks = phases * max(int(_WAVE_NS / nanoseconds(rows * row_flops + _TICK_FLOPS, nbytes)), 1)
    tasks = directions * ceil_div(batch, rows) * ceil_div(size, units)
    return _Cut(rows, units, ticks, tasks, max(ceil_div(steps * phases, ticks), 1))
