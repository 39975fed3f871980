"""Rotary position embeddings, in all their spellings."""

from collections.abc import Sequence
from typing import NamedTuple

from calrt_async.compiler.head_ops import Rotate, RotateHalves
from calrt_async.core.dtypes import FLOAT32
from calrt_async.core.open_sizes import same
from calrt_async.core.tape import pinned
from calrt_async.core.tensors import TensorType
from calrt_async.kernels.cache import KernelName
from calrt_async.ops.checks import sole_integer
from calrt_async.ops.rotary import ContribRotaryEmbedding, RotaryEmbedding
from calrt_async.planning.builder import Builder
from calrt_async.planning.lowering.copies import dense, packed_along, reshaped
from calrt_async.planning.lowering.heads import in_heads, side_by_side
from calrt_async.planning.lowering.lookup import Declared, lowers
from calrt_async.planning.lowering.sweep import sweep
from calrt_async.planning.strides import View


class _Places(NamedTuple):
    """Where tokens find their rows of the tables, in the kernel's terms."""

    source: str
    values: View
    """It broadcasts to `[rows, tokens]`."""
    counts_on: bool = False
    bound: int = 0


def _kernel(source: str, interleaved: int) -> KernelName:
    return "rotary.rotate", source, bool(interleaved)


def _standard_kernels(op: RotaryEmbedding, x: Declared, *rest: Declared | None) -> list[KernelName]:
    source = "positions" if any(rest[2:]) else "angles"
    return [_kernel(source, op.interleaved)] if x.dtype == FLOAT32 else []


@lowers(RotaryEmbedding, kernels=_standard_kernels)
def _standard(
    builder: Builder,
    op: RotaryEmbedding,
    _result: TensorType,
    x: View,
    cos: View,
    sin: View,
    positions: View | None = None,
) -> View | None:
    if positions is not None:
        return _embedding(
            builder, op, x, cos, sin, _Places("positions", positions, bound=-cos.shape[0])
        )
    cos, sin = (reshaped(builder, y, (y.shape[0], 1, *y.shape[1:])) for y in (cos, sin))
    return _embedding(builder, op, x, cos, sin, None)


def _contrib_kernels(op: ContribRotaryEmbedding, x: Declared, *_: Declared) -> list[KernelName]:
    return [_kernel("positions", op.interleaved)] if x.dtype == FLOAT32 else []


@lowers(ContribRotaryEmbedding, kernels=_contrib_kernels)
def _contrib(
    builder: Builder,
    op: ContribRotaryEmbedding,
    _result: TensorType,
    x: View,
    positions: View,
    cos: View,
    sin: View,
) -> View | None:
    return _embedding(builder, op, x, cos, sin, _Places("positions", positions, positions.rank < 2))


def _embedding(
    builder: Builder,
    op: RotaryEmbedding | ContribRotaryEmbedding,
    x: View,
    cos: View,
    sin: View,
    places: _Places | None,
) -> View | None:
    if x.dtype != FLOAT32:
        return None
    heads = in_heads(x, op.heads(x, cos))
    y = _rotated(builder, heads, cos, sin, cos.shape[-1], op.interleaved, places)
    return y if x.rank == 4 else side_by_side(builder, y)


def _rotate_kernels(op: Rotate, *inputs: Declared) -> list[KernelName]:
    return [_kernel("positions" if len(inputs) > 4 else "lengths", op.interleaved)]


@lowers(Rotate, kernels=_rotate_kernels)
def _rotate(
    builder: Builder,
    op: Rotate,
    _result: TensorType,
    x: View,
    cos: View,
    sin: View,
    given: View,
    total: View | None = None,
) -> View:
    tokens = x.shape[2]
    if total is None:
        places = _Places(
            "lengths", given.view((*given.shape, 1), (*given.strides, 0)), True, tokens
        )
    elif sole_integer(total, "the total length") == tokens:
        places = _Places("positions", given.view((), ()), True)
    else:
        places = _Places("positions", given)
    return _rotated(builder, x, cos, sin, cos.shape[1], op.interleaved, places)


@lowers(RotateHalves, kernels=lambda *_: [_kernel("angles", False)])
def _rotate_halves(
    builder: Builder, op: RotateHalves, result: TensorType, x: View, cos: View, sin: View
) -> View | None:
    half = op.half_of(pinned(x.shape[-1]))
    if result.rank > 4 or x.shape[-1] != 2 * half:
        return None
    shape = (1,) * (4 - result.rank) + result.shape
    cos, sin = (y.broadcast((*y.shape[:-1], shape[3])) for y in (cos, sin))
    y = _rotated(builder, x.broadcast(shape), cos, sin, half, False, None, 4 * half)
    return reshaped(builder, y, result.shape)


def _rotated(
    builder: Builder,
    x: View,
    cos: View,
    sin: View,
    pairs: int,
    interleaved: int,
    places: _Places | None,
    apart: int = 0,
) -> View:
    """`x` is in heads. Without `places`, the angles broadcast over all but its last axis."""
    x, cos, sin = (packed_along(builder, y, -1) for y in (x, cos, sin))
    rows, heads, tokens, depth = x.shape
    out = builder.empty(FLOAT32, x.shape, (0, 2, 1, 3))
    still = (0, 0, 0)
    strides: list[Sequence[int]] = [_by_token(out), _by_token(x)]
    if places is None:
        strides += [_by_token(y.broadcast((*x.shape[:3], y.shape[-1]))) for y in (cos, sin)]
        strides += [still, still]
        source, given, tables = "angles", 0, still
    else:
        if not same(cos.strides[0], sin.strides[0]):
            cos, sin = dense(builder, cos), dense(builder, sin)
        steps = places.values.broadcast((rows, tokens)).strides
        strides += [still, still, (*steps, 0), (0, int(places.counts_on), 0)]
        source, given = places.source, places.values.address
        tables = (cos.shape[0], cos.strides[0], places.bound)
    sweep(
        builder, "rotary", builder.kernels[_kernel(source, interleaved)], (rows, tokens, heads),
        (out.address, x.address, cos.address, sin.address, given, 0), strides,
        flops=3 * x.size, nbytes=2 * x.nbytes, settings=(pairs, depth, apart, *tables),
    )  # fmt: skip
    return out


def _by_token(x: View) -> tuple[int, int, int]:
    return x.strides[0], x.strides[2], x.strides[1]
