"""Tree ensembles, support vector machines, look-ups in tables, and counts of n-grams."""

import math
from typing import NamedTuple

from calrt_async.compiler.classic_ops import (
    CountGrams,
    Couple,
    Distances,
    Features,
    LookUp,
    WalkForest,
)
from calrt_async.core.open_sizes import deferred
from calrt_async.core.tensors import TensorType
from calrt_async.kernels.cache import KernelName
from calrt_async.kernels.classic import NUMBER_TYPES, ForestRecord, GramsRecord, scan_rows
from calrt_async.planning.builder import Builder
from calrt_async.planning.costs import count_tasks
from calrt_async.planning.lowering.copies import dense
from calrt_async.planning.lowering.lookup import lowers
from calrt_async.planning.lowering.sweep import block_size, ceil_div, sweep
from calrt_async.planning.strides import View, coalesce

_LOOK_UP, _COUNT_GRAMS = ("keys.look_up",), ("keys.count_grams",)
_DISTANCES, _COUPLE = ("machines.distances",), ("machines.couple",)

# As many as take as long as one visit to a tree's node, one halving of a search, and one token.
_VISIT_FLOPS, _HALVING_FLOPS, _TOKEN_FLOPS = 64, 128, 512
_COUPLING_FLOPS = 1500  # for each pair of classes, over the usual few rounds
_BLOCK_BYTES = 128 << 10  # of keys and scores, which every group of trees goes through


class _Rows(NamedTuple):
    each: int
    tasks: int


@deferred
def _share_rows(rows: int, flops: int, nbytes: int, grain: int = 1) -> _Rows:
    each = block_size(rows, count_tasks(flops, nbytes), grain)
    return _Rows(each, ceil_div(rows, each))


@lowers(Features)
def _features(_builder: Builder, _op: Features, _result: TensorType, x: View) -> View:
    return x.view(x.shape, x.strides)


def _walk_kernel(op: WalkForest) -> KernelName:
    return "forest.walk", op.combine


@lowers(WalkForest, kernels=lambda op, *_: [_walk_kernel(op)])
def _walk_forest(
    builder: Builder, op: WalkForest, result: TensorType, x: View, *tables: View
) -> View:
    base, sources, nodes, groups, votes, tests = tables
    out, rows, key_count = builder.empty(op.result, result.shape), x.shape[0], 1 + sources.shape[0]
    flops, nbytes = _VISIT_FLOPS * rows * (op.visits + 2 * key_count), x.nbytes + out.nbytes
    share = _share_rows(rows, flops, nbytes, scan_rows() if op.scans else 1)
    block_rows = scan_rows() if op.scans else max(_BLOCK_BYTES // (8 * (key_count + base.size)), 1)
    record = ForestRecord(
        out=out.address, wide_out=op.result.itemsize // 8,
        x=x.address, source=NUMBER_TYPES.index(op.source),
        row_stride=x.strides[0], column_stride=x.strides[1],
        rows=rows, task_rows=share.each, block_rows=block_rows,
        base=base.address, targets=base.size, divisor=op.divisor,
        sources=sources.address, key_count=key_count, nodes=nodes.address,
        groups=groups.address, group_count=groups.shape[0], votes=votes.address,
        tests=tests.address, scans=op.scans,
    )  # fmt: skip
    builder.add("trees", builder.kernels[_walk_kernel(op)], share.tasks, record, flops, nbytes)
    return out


@lowers(LookUp, kernels=lambda *_: [_LOOK_UP])
def _look_up(
    builder: Builder, op: LookUp, result: TensorType, x: View, keys: View, values: View
) -> View:
    out = builder.empty(result.dtype, x.shape)
    extents, (to, source) = coalesce(x.shape, [out.strides, x.strides])
    if not extents:  # the kernel tells the size of a value by its stride
        extents, to, source = [1], [result.dtype.itemsize], [0]
    kind = NUMBER_TYPES.index(op.source)
    sweep(
        builder, "gather", builder.kernels[_LOOK_UP], extents,
        (out.address, x.address), (to, source),
        flops=_HALVING_FLOPS * keys.size.bit_length() * x.size, nbytes=x.nbytes + out.nbytes,
        settings=(kind, keys.address, keys.size, values.address, op.is_strict),
    )  # fmt: skip
    return out


@deferred
def _count_gaps(length: int, most_skipped: int) -> int:
    return max(min(most_skipped + 1, length - 1), 1)


@lowers(CountGrams, kernels=lambda *_: [_COUNT_GRAMS])
def _count_grams(
    builder: Builder, op: CountGrams, result: TensorType, tokens: View, trie: View
) -> View:
    tokens, out = dense(builder, tokens), builder.empty(result.dtype, result.shape)
    rows, length = math.prod(tokens.shape[:-1]), tokens.shape[-1]
    flops, nbytes = _TOKEN_FLOPS * op.longest * tokens.size, tokens.nbytes + out.nbytes
    share, gaps = _share_rows(rows, flops, nbytes), _count_gaps(length, op.most_skipped)
    record = GramsRecord(
        out=out.address, columns=op.columns, tokens=tokens.address, length=length,
        rows=rows, task_rows=share.each, tasks=share.tasks, trie=trie.address,
    )  # fmt: skip
    function = builder.kernels[_COUNT_GRAMS]
    builder.add("n-grams", function, share.tasks, record, gaps * flops, nbytes, waves=gaps)
    return out


@lowers(Distances, kernels=lambda *_: [_DISTANCES])
def _distances(builder: Builder, op: Distances, result: TensorType, x: View, points: View) -> View:
    out = builder.empty(result.dtype, (x.shape[0], points.shape[1]))
    sweep(
        builder, "distances", builder.kernels[_DISTANCES], out.shape,
        (out.address, x.address, points.address), (out.strides, (x.strides[0], 0), (0, 4)),
        flops=6 * out.size * points.shape[0], nbytes=x.nbytes + points.nbytes + out.nbytes,
        settings=(points.shape[0], x.strides[1], points.strides[0]),
    )  # fmt: skip
    return out.narrowed(1, 0, op.count)


@lowers(Couple, kernels=lambda *_: [_COUPLE])
def _couple(builder: Builder, op: Couple, result: TensorType, odds: View) -> View:
    odds, out = dense(builder, odds), builder.empty(result.dtype, result.shape)
    sweep(
        builder, "couple", builder.kernels[_COUPLE], out.shape,
        (out.address, odds.address), (out.strides, odds.strides),
        flops=_COUPLING_FLOPS * op.classes * out.size, nbytes=odds.nbytes, whole="columns",
    )  # fmt: skip
    return out
