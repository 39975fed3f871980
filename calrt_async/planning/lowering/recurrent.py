"""The time loop of LSTM and GRU layers."""

import numpy as np

from calrt_async.compiler.internal_ops import Recur
from calrt_async.core.dtypes import FLOAT32
from calrt_async.core.open_sizes import deferred
from calrt_async.core.tape import pinned
from calrt_async.core.tensors import TensorType
from calrt_async.kernels.records import RecurrenceRecord
from calrt_async.kernels.target import target
from calrt_async.planning.builder import Builder
from calrt_async.planning.costs import count_tasks, nanoseconds
from calrt_async.planning.lowering.copies import copy, dense
from calrt_async.planning.lowering.gemm import FLOAT_TILE
from calrt_async.planning.lowering.lookup import lowers
from calrt_async.planning.lowering.sweep import block_size, ceil_div
from calrt_async.planning.strides import View

_STEP_NS = 1_000_000  # long sequences take several steps, so that cancellation is prompt
_MAX_BATCH_BLOCK = 24


@lowers(Recur, kernels=lambda op, *_: [FLOAT_TILE, ("recurrent.recur", op.cell)])
def _recur(
    builder: Builder,
    op: Recur,
    result: TensorType,
    gates: View,
    weights: View,
    first: View | None,
    extra: View | None,
) -> list[View]:
    steps, batch, columns = gates.shape
    gates, y = dense(builder, gates), builder.empty(FLOAT32, result.shape)
    zero = builder.constant(np.zeros((), FLOAT32))

    def state(initial: View | None) -> View:
        out = builder.empty(FLOAT32, (1, batch, op.size))
        copy(builder, out, initial if initial and steps else zero)
        return out

    hidden = state(first)
    extra = extra if extra and op.cell == "GRU" else state(extra)
    flops = 2 * batch * op.size * columns
    chunk, block = _chunk(flops, weights.nbytes), _batch_block(flops * steps, batch)
    chunks = pinned(ceil_div(steps, chunk))
    direction, function = -1 if op.reverse else 1, builder.kernels["recurrent.recur", op.cell]
    gates_step, y_step = 4 * batch * columns, 4 * batch * op.size
    for index in range(chunks):
        done = index * chunk
        at = steps - 1 - done if op.reverse else done
        count = chunk if index + 1 < chunks else steps - done
        record = RecurrenceRecord(
            tile=builder.kernels[FLOAT_TILE], weights=weights.address,
            gates=gates.address + at * gates_step, gates_step=direction * gates_step,
            y=y.address + at * y_step, y_step=direction * y_step,
            hidden=hidden.address, extra=extra.address,
            steps=count, batch=batch, batch_block=block, size=op.size,
        )  # fmt: skip
        tasks = ceil_div(batch, block)
        builder.add("recurrent", function, tasks, record, flops * count, weights.nbytes * count)
    return [y, hidden, extra]


@deferred
def _chunk(flops: int, nbytes: int) -> int:
    """How many time steps of this cost go into one step of the plan."""
    return max(int(_STEP_NS / nanoseconds(flops, nbytes)), 1)


@deferred
def _batch_block(flops: int, batch: int) -> int:
    parts = count_tasks(flops, 0, each_core=1)
    return min(block_size(batch, parts, target().tile_rows), _MAX_BATCH_BLOCK)
