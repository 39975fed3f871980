"""Chooses a method for each product with constant weights, and has the weights packed for it."""

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import attrs
import numpy as np

from calrt_async.compiler.draft import Call, Editor, Packed, Scope
from calrt_async.compiler.internal_ops import (
    INT8,
    INT32,
    UINT8,
    Affine,
    Centre,
    Interleave,
    PackedConv,
    PackedMatMul,
    PackedRecurrent,
    Whole,
    tap_length,
)
from calrt_async.compiler.passes import matrices
from calrt_async.core.dtypes import FLOAT32, ONNX_NUMBERS
from calrt_async.core.tensors import TensorInfo
from calrt_async.kernels import packing
from calrt_async.kernels.target import target
from calrt_async.ops.cast import Cast
from calrt_async.ops.conv import Conv, Convolution, ConvTranspose
from calrt_async.ops.elementwise import Add
from calrt_async.ops.matmul import MatMul
from calrt_async.ops.quantization import ConvInteger, MatMulInteger
from calrt_async.ops.recurrent import GRU, LSTM, RNN, Recurrent

_MOST_FILTERS_A_CHANNEL = 8


@attrs.frozen
class Packer:
    winograd: bool

    def __call__(self, edit: Editor, call: Call) -> str | Sequence[str] | None:
        op, scope = call.op, edit.scope
        kinds = (MatMul, MatMulInteger, Conv, ConvInteger, ConvTranspose, RNN, GRU, LSTM)
        if type(op) not in kinds or call.inputs[1] not in scope.constants:
            return None
        w = scope.constants[call.inputs[1]]
        if isinstance(op, Convolution):
            if w.size == 0 or not 3 <= w.ndim <= 5 or op.group < 1 or len(w) % op.group:
                return None
        elif w.size == 0 or w.ndim != (3 if isinstance(op, Recurrent) else 2):
            return None
        if type(op) in (MatMulInteger, ConvInteger):
            return _integer_product(edit, op, *call.inputs)
        if w.dtype != FLOAT32:
            return None
        if type(op) is MatMul:
            return matrices.multiply(edit, *call.inputs)
        if type(op) is ConvTranspose:
            return _transposed_conv(edit, op, *call.inputs)
        if isinstance(op, Recurrent):
            return _recurrent(edit, op, *call.inputs)
        if not isinstance(op, Conv) or any(call.inputs[2:]):
            return None
        may_reorder = self.winograd and not edit.watch
        patch = _winograd_patch(op, w, scope.shape(call.outputs[0])) if may_reorder else 0
        return _conv(edit, op, call.inputs[0], call.inputs[1], w, patch)


def _is_depthwise(op: Convolution, w: np.ndarray) -> bool:
    """With more filters to a channel, a product's tiles are full enough."""
    return op.group > 1 and w.shape[1] == 1 and len(w) <= _MOST_FILTERS_A_CHANNEL * op.group


def _winograd_patch(op: Conv, w: np.ndarray, result: Sequence[Any] | None) -> int:
    """Outputs along a patch's side, or 0 where the plain method is as fast."""
    plain = op.group == 1 and {*op.strides, *op.dilations} <= {1}
    if not plain or w.shape[2:] != (3, 3) or min(w.shape[:2]) < 16 or w.shape[1] > 2048:
        return 0
    sides = [side for side in (result or ())[2:] if isinstance(side, int)]
    if (sides and min(sides) < 4) or not np.isfinite(w).all():
        return 0
    # Large patches save more arithmetic but quadruple the weights, which wide layers, with their
    # small images, would then wait on.
    if len(sides) == 2 and math.prod(sides) >= 24 * 24:
        return 4
    widest = 128 if len(sides) == 2 and target().lanes == 16 else 256  # fast tiles wait sooner
    return 4 if w.shape[0] * w.shape[1] <= widest * widest else 2


def _conv(edit: Editor, op: Convolution, x: str, key: Any, w: np.ndarray, patch: int = 0) -> str:
    scope, packed_conv = edit.scope, partial(PackedConv, conv=op, weight_shape=w.shape)
    columns = target().padded(len(w))
    if patch:
        fill = partial(packing.pack_winograd, weights=w, size=patch)
        kernels = [packing.PACK, packing.filters_kernel(patch)]
        packed = Packed(FLOAT32, columns * w.shape[1] * (patch + 2) ** 2, [w], fill, kernels)
        weights = scope.derive((key, "winograd", patch), lambda: packed)
        return edit.emit(packed_conv(method="winograd", patch=patch), x, weights, dtype=FLOAT32)
    if _is_depthwise(op, w):
        return edit.emit(packed_conv(method="depthwise"), x, _taps(scope, key, w), dtype=FLOAT32)
    format = matrices.float_format(w, op.group)
    weights = matrices.panels(scope, key, np.moveaxis(w, 1, -1), op.group, format)
    return edit.emit(packed_conv(format=format), x, weights, dtype=FLOAT32)


def _taps(scope: Scope, key: Any, w: np.ndarray) -> str:
    columns = target().padded(len(w))

    def fill(out: np.ndarray) -> None:
        out[:] = np.pad(w.reshape(len(w), -1).T, ((0, 0), (0, columns - len(w)))).ravel()

    return scope.derive((key, "taps"), lambda: Packed(FLOAT32, columns * w[0].size, [w], fill))


def _depthwise_on_codes(
    edit: Editor, op: Convolution, x: str, zero: str, key: Any, w: np.ndarray
) -> str:
    """The kernel reads the codes as they are, so their zero point's share comes off afterwards."""
    scope = edit.scope
    packed = PackedConv(conv=op, weight_shape=w.shape, method="depthwise", codes=scope.dtype(x))
    sums = edit.emit(packed, x, _taps(scope, key, w), zero, dtype=FLOAT32)
    shares = -w.sum(tuple(range(1, w.ndim))).reshape(-1, *[1] * (w.ndim - 2))
    if zero in scope.constants:
        y = edit.emit(Add(), sums, scope.constant(shares * scope.scalar(zero)), dtype=FLOAT32)
    else:
        zero = edit.emit(Cast(to=ONNX_NUMBERS[FLOAT32]), zero, dtype=FLOAT32, like=zero)
        y = edit.emit(Affine(), zero, scope.constant(shares), sums, dtype=FLOAT32)
    return edit.emit(Whole(INT32), y)


def _transposed_conv(
    edit: Editor, op: ConvTranspose, x: str, name: str, bias: str = ""
) -> str | None:
    """Ordinary convolutions give, as channels, the phases of the output's stride.

    Phases with fewer taps get their own, as filling up with zero weights would spread a NaN.
    """
    scope, w = edit.scope, edit.scope.constants[name]
    rank, channels = w.ndim - 2, w.shape[1] * op.group
    strides, dilations = op.strides or (1,) * rank, op.dilations or (1,) * rank
    if len(strides) != rank or tuple(dilations) != (1,) * rank or math.prod(strides) > 1024:
        return None
    if bias and (bias not in scope.constants or scope.shape(bias) != (channels,)):
        return None
    if not np.isfinite(w).all():  # they would meet the zeros around the image
        return None
    sides = list(zip(w.shape[2:], strides, strict=True))
    blocks = tuple(itertools.product(*[_alike_phases(size, stride) for size, stride in sides]))
    parts = []
    for block in blocks:
        phased = _phase_filters(w, op.group, block, strides)
        pads = (*(taps - 1 for taps in phased.shape[2:]), *((n - 1) // s for n, s in sides))
        parts.append(_conv(edit, Conv(group=op.group, pads=pads), x, (name, op, block), phased))
    y = edit.emit(Interleave(op, w.shape, blocks), x, *parts)
    if not bias:
        return y
    return edit.emit(Add(), y, scope.constant(scope.constants[bias].reshape(-1, *[1] * rank)))


def _alike_phases(size: int, stride: int) -> list[range]:
    """The runs of phases that have equally many taps, and at least one."""
    return [run for run in (range(size % stride), range(size % stride, min(stride, size))) if run]


def _phase_filters(
    w: np.ndarray, groups: int, block: Sequence[range], strides: Sequence[int]
) -> np.ndarray:
    """Weights for a plain convolution whose channels are `[group, *phase, channel]`."""
    phased = w.reshape(groups, -1, *w.shape[1:])
    for axis, (run, stride) in reversed(list(enumerate(zip(block, strides, strict=True), 3))):
        starts = np.arange(0, phased.shape[axis] - run.start, stride)
        phased = phased.take(np.add.outer(starts[::-1], run), axis)
    taps, phases = range(3, phased.ndim, 2), range(4, phased.ndim, 2)
    phased = phased.transpose(0, *phases, 2, 1, *taps)
    return phased.reshape(-1, *phased.shape[-len(block) - 1 :])


def _integer_product(
    edit: Editor, op: Any, x: str, name: str, x_zero: str = "", w_zero: str = ""
) -> str | None:
    scope, w, dtype = edit.scope, edit.scope.constants[name], edit.scope.dtype(x)
    if dtype is None or not {dtype, w.dtype} <= {UINT8, INT8}:
        return None
    if x_zero and (scope.shape(x_zero) not in ((), (1,)) or not scope.has_dtype(x_zero, dtype)):
        return None
    is_conv = isinstance(op, Convolution)
    filters = np.moveaxis(w, 1, -1) if is_conv else w.T
    zeros = scope.constants.get(w_zero) if w_zero else np.zeros((), w.dtype)
    if zeros is None or zeros.dtype != w.dtype or zeros.shape not in ((), (1,), (len(filters),)):
        return None
    x_zero = x_zero or scope.constant(0, dtype)
    zeros = np.broadcast_to(zeros, len(filters)).astype(np.int16)

    if is_conv and _is_depthwise(op, w) and math.prod(w.shape[2:]) <= 256:  # exact in float32
        centred = (w - zeros.reshape(-1, *[1] * (w.ndim - 1))).astype(FLOAT32)
        return _depthwise_on_codes(edit, op, x, x_zero, (name, w_zero), centred)

    if dtype == INT8:  # the tile takes unsigned codes and signed weights
        x, x_zero = (_unsigned(edit, value) for value in (x, x_zero))
    if w.dtype == UINT8:
        filters, zeros = (filters ^ 0x80).view(INT8), zeros - 128
    groups = op.group if is_conv else 1
    length = tap_length(op, w.shape) if is_conv else len(w)
    columns = target().padded(len(filters) // groups)

    def by_column(values: np.ndarray) -> str:
        grouped = values.astype(INT32).reshape(groups, -1)
        return scope.constant(np.pad(grouped, ((0, 0), (0, columns - grouped.shape[1]))))

    sums = filters.sum(tuple(range(1, w.ndim)), INT32) - filters[0].size * zeros.astype(INT32)
    common = {"weight_shape": w.shape, "format": packing.byte_format(filters)}
    product = PackedConv(conv=op, **common) if is_conv else PackedMatMul(**common)  # type: ignore[arg-type]
    weights = in_words(scope, name, filters, groups, length, INT8)
    b_zeros = by_column(zeros) if zeros.any() else ""
    return edit.emit(product, x, weights, x_zero, by_column(sums), b_zeros, dtype=INT32)


def in_words(
    scope: Scope, name: str, filters: np.ndarray, groups: int, length: int, dtype: np.dtype
) -> str:
    """Packs the constant's `filters[column, *depth]`, whose taps have this length."""
    taps, columns = filters[0].size // length, target().padded(len(filters) // groups)

    def fill(out: np.ndarray) -> None:
        for part, group in zip(out.reshape(groups, -1), np.split(filters, groups), strict=True):
            packing.pack_words(part, group.reshape(len(group), taps, length))

    size = groups * columns * taps * (length + -length % (4 // dtype.itemsize))
    packed = Packed(dtype, size, [scope.constants[name]], fill)
    return scope.derive((name, "words", groups, length), lambda: packed)


def _unsigned(edit: Editor, name: str) -> str:
    scope = edit.scope
    if name in scope.constants:
        return scope.constant(scope.constants[name].astype(np.int16) + 128, UINT8)
    if name not in edit.notes:
        shifted = edit.emit(Centre(), name, scope.constant(-128, INT8), dtype=FLOAT32, like=name)
        edit.notes[name] = edit.emit(Whole(UINT8), shifted, dtype=UINT8, like=name)
    return edit.notes[name]


def _recurrent(
    edit: Editor, op: Recurrent, x: str, w_name: str, r_name: str, *rest: str
) -> Sequence[str] | None:
    scope, groups = edit.scope, op.directions * op.gates
    w, r = scope.constants[w_name], scope.constants.get(r_name)
    if r is None or r.dtype != FLOAT32 or r.ndim != 3 or not r.size or len(r) * r.shape[1] % groups:
        return None
    inputs = [
        x,
        matrices.panels(scope, w_name, w.reshape(-1, w.shape[2])),
        matrices.panels(scope, r_name, r.reshape(-1, r.shape[2]), groups),
    ]
    packed, outputs = PackedRecurrent(op, (w.shape, r.shape)), edit.origin.outputs
    results = edit.emit_many(packed, [*inputs, *rest], len(outputs), FLOAT32)
    for new, old in zip(results, outputs, strict=True):
        scope.types[new] = TensorInfo(new, FLOAT32, scope.shape(old))
    return results
