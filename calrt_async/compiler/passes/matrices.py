"""Packs the constant matrices of products as narrow as is exact, and each only once."""

from collections.abc import Hashable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from calrt_async.compiler.draft import Call, Draft, Editor, Packed, Scope
from calrt_async.compiler.internal_ops import INT8, UINT8, PackedGather, PackedMatMul
from calrt_async.compiler.weights import release_if_mapped
from calrt_async.core.dtypes import FLOAT32, HALVES, INT64, ONNX_NUMBERS
from calrt_async.core.tensors import TensorType
from calrt_async.errors import ModelError
from calrt_async.kernels import packing, weight_formats
from calrt_async.kernels.target import target
from calrt_async.kernels.weight_formats import BFLOAT16S, FLOAT16S, FLOATS, WeightFormat
from calrt_async.ops.base import Operator
from calrt_async.ops.block_quantization import (
    NIBBLES,
    GatherBlockQuantized,
    MatMulBnb4,
    MatMulNBits,
    is_block_size,
    unpack_fields,
)
from calrt_async.ops.cast import Cast
from calrt_async.ops.elementwise import Add
from calrt_async.ops.matmul import MatMul
from calrt_async.ops.quantization import DequantizeLinear
from calrt_async.ops.slicing import Gather

_WORTH_NARROWING = 1 << 16  # weights; fewer stay in the cache, and are not worth two more kernels
_FIRST_LOOK, _LONGEST_LOOK = 1 << 10, 1 << 20  # elements that a test reads at once
_ROUNDS_TO_INT8 = 4  # as an `accuracy_level`


class _Blocks(NamedTuple):
    """A quantized matrix. Each array has a row for each column of the product."""

    depth: int
    bits: int
    block: int
    codes: np.ndarray
    """Bytes, each with its lowest field first."""
    scales: np.ndarray
    zeros: np.ndarray | None

    @property
    def shape(self) -> tuple[int, int]:
        return self.depth, len(self.codes)

    @property
    def arrays(self) -> list[np.ndarray]:
        return [x for x in (self.codes, self.scales, self.zeros) if x is not None]


def float_format(w: np.ndarray, groups: int = 1) -> WeightFormat:
    """The smallest that holds `w[column, *depth]` exactly."""
    columns = len(w) // groups
    if w.dtype == FLOAT32 and w.size < _WORTH_NARROWING:
        return FLOATS
    # A last panel that is mostly padding would take more time than its bytes save.
    return FLOATS if 8 * BFLOAT16S.padded(columns) > 9 * FLOATS.padded(columns) else _narrowest(w)


def panels(
    scope: Scope, key: Hashable, w: np.ndarray, groups: int = 1, format: WeightFormat = FLOATS
) -> str:
    """Packs `w[column, *depth]`, group by group."""

    def fill(out: np.ndarray) -> None:
        for part, weights in zip(out.reshape(groups, -1), np.split(w, groups), strict=True):
            packing.pack_reals(part, weights, format)

    size = groups * format.nbytes(w[0].size, len(w) // groups)
    packed = Packed(UINT8, size, [w], fill, [] if format.is_narrow else [packing.PACK])
    return scope.derive((key, "panels", w.shape, groups, format), lambda: packed)


def multiply(edit: Editor, x: str, name: str) -> str:
    """Float32 rows times a constant matrix of float32 or halves."""
    w = edit.scope.constants[name]
    format = float_format(w.T)
    weights = panels(edit.scope, name, w.T, format=format)
    return edit.emit(PackedMatMul(weight_shape=w.shape, format=format), x, weights, dtype=FLOAT32)


def multiply_blocks(edit: Editor, call: Call) -> str | None:
    """MatMulNBits, MatMulBnb4, or MatMul behind a DequantizeLinear that works in blocks."""
    op, scope = call.op, edit.scope
    if type(op) is MatMulBnb4:
        return _multiply_decoded(edit, op, *call.inputs)
    if type(op) is MatMulNBits:
        key, blocks = (op, *call.inputs[1:4]), _of_product(scope, op, *call.inputs[1:])
    elif type(op) is MatMul and (w := edit.made_by(call.inputs[1], DequantizeLinear)):
        key, blocks = (w.op, *w.inputs), _of_dequantization(scope, w)
    else:
        return None
    if blocks is None or not scope.has_dtype(call.inputs[0], FLOAT32):
        return None
    format, weights = _pack_blocks(scope, key, blocks)
    if getattr(op, "accuracy_level", 0) == _ROUNDS_TO_INT8:
        format = format._replace(arithmetic="rounded")
    y = edit.emit(PackedMatMul(weight_shape=blocks.shape, format=format), call.inputs[0], weights)
    return edit.emit(Add(), y, call.inputs[5]) if any(call.inputs[5:]) else y


def _multiply_decoded(edit: Editor, op: MatMulBnb4, x: str, *names: str) -> str | None:
    """No tile reads codes whose values are unevenly spaced."""
    scope, given = edit.scope, _constants(edit.scope, *names)
    if (
        not given
        or not scope.has_dtype(x, FLOAT32)
        or not _accepts(op, np.empty(0, FLOAT32), *given)
    ):
        return None

    def fill(out: np.ndarray) -> None:
        packing.pack_reals(out, op.weights(*given).T, FLOATS)

    packed = Packed(UINT8, FLOATS.nbytes(*op.weight_shape), given, fill, [packing.PACK])
    weights = scope.derive((op, *names), lambda: packed)
    return edit.emit(PackedMatMul(weight_shape=op.weight_shape), x, weights)


class Tables:
    """Has a look-up read the packed weights of a product that holds the same table.

    A quantized table is packed in any case, since only that form has a kernel.
    """

    def __init__(self, draft: Draft) -> None:
        self._products = [
            (call.op, call.inputs[1])
            for call in draft.walk()
            if type(call.op) is PackedMatMul and call.op.operand == FLOAT32
        ]

    def __call__(self, edit: Editor, call: Call) -> str | None:
        op, scope = call.op, edit.scope
        if type(op) not in (Gather, GatherBlockQuantized) or call.inputs[0] not in scope.constants:
            return None
        table, dtype = scope.constants[call.inputs[0]], scope.dtype(call.outputs[0])
        if table.ndim != 2 or dtype is None:
            return None
        if type(op) is Gather and op.axis in (0, -2) and dtype in HALVES | {FLOAT32}:
            shape = table.shape[::-1]
            found = self._find(scope, shape, [table])
        elif type(op) is GatherBlockQuantized and (blocks := _of_table(scope, op, call.inputs)):
            shape, key = blocks.shape, (op, call.inputs[0], *call.inputs[2:])
            found = self._find(scope, shape, blocks.arrays, blocks)
            found = found or _pack_blocks(scope, key, blocks)
        else:
            return None
        if found is None:
            return None
        look_up = PackedGather(weight_shape=shape, format=found[0], is_strict=type(op) is Gather)
        y = edit.emit(look_up, call.inputs[1], found[1], dtype=FLOAT32)
        return y if dtype == FLOAT32 else edit.emit(Cast(to=ONNX_NUMBERS[dtype]), y)

    def _find(
        self,
        scope: Scope,
        shape: tuple[int, ...],
        arrays: list[np.ndarray],
        blocks: _Blocks | None = None,
    ) -> tuple[WeightFormat, str] | None:
        for op, name in self._products:
            sources = scope.packed[name].sources
            is_alike = op.weight_shape == shape and len(sources) == len(arrays)
            if blocks and is_alike:
                block = min(blocks.block, weight_formats.LONGEST_BLOCK)
                is_alike = (op.format.bits, op.format.block) == (blocks.bits, block)
            if is_alike and all(map(_are_equal, sources, arrays)):
                return op.format._replace(arithmetic="float"), name
        return None


def _pack_blocks(scope: Scope, key: Hashable, x: _Blocks) -> tuple[WeightFormat, str]:
    zeros = "" if x.zeros is None else x.zeros.dtype.name
    format = weight_formats.codes(x.bits, x.block, _narrowest(x.scales).element, zeros)
    fill = partial(
        packing.pack_codes, format=format, block=x.block, codes=x.codes, headers=x.arrays[1:]
    )
    return format, scope.derive(key, lambda: Packed(UINT8, format.nbytes(*x.shape), x.arrays, fill))


def _of_product(scope: Scope, op: MatMulNBits, *names: str) -> _Blocks | None:
    b, scales, zeros, groups, bias = (*names, "", "", "")[:5]
    given = _constants(scope, b, scales, zeros)
    is_bias = scope.shape(bias) == (op.N,) and scope.has_dtype(bias, FLOAT32)
    if not given or groups or (bias and not is_bias):
        return None
    if not _accepts(op, np.empty(0, FLOAT32), *given):
        return None
    return _of_bytes(op.K, op.bits, op.block_size, *[x.reshape(op.N, -1) for x in given])


def _of_table(scope: Scope, op: GatherBlockQuantized, names: list[str]) -> _Blocks | None:
    given = _constants(scope, names[0], *names[2:])
    if not given or op.gather_axis not in (0, -2) or op.quantize_axis not in (1, -1):
        return None
    data, *headers = given
    if not _accepts(op, data, np.empty(0, INT64), *headers) or headers[0].dtype != FLOAT32:
        return None
    if data.dtype == UINT8:
        return _of_bytes(data.shape[1] * 8 // op.bits, op.bits, op.block_size, *given)
    return _of_integers(op.block_size, *given) if data.dtype in NIBBLES else None


def _of_dequantization(scope: Scope, call: Call) -> _Blocks | None:
    op, given = call.op, _constants(scope, *call.inputs)
    if not given or not isinstance(op, DequantizeLinear) or not is_block_size(op.block_size):
        return None
    codes, scales, *zeros = given
    if codes.ndim != 2 or op.axis not in (0, -2) or codes.dtype not in {UINT8, INT8, *NIBBLES}:
        return None
    is_float32 = scales.dtype == FLOAT32 and scope.has_dtype(call.outputs[0], FLOAT32)
    shape = (-(-len(codes) // op.block_size), codes.shape[1])
    fits = all(x.shape == shape for x in given[1:]) and all(x.dtype == codes.dtype for x in zeros)
    return _of_integers(op.block_size, *[x.T for x in given]) if is_float32 and fits else None


def _constants(scope: Scope, *names: str) -> list[np.ndarray]:
    """Those that are given, or none unless all are constant and have elements."""
    arrays = [scope.constants.get(name, np.empty(0)) for name in names if name]
    return arrays if all(x.size for x in arrays) else []


def _accepts(op: Operator, *inputs: np.ndarray) -> bool:
    """A call that fails this stays as it is, and is refused if it ever comes to run."""
    try:
        op.check(*map(TensorType.of, inputs))
    except ModelError:
        return False
    return True


def _of_bytes(
    depth: int,
    bits: int,
    block: int,
    codes: np.ndarray,
    scales: np.ndarray,
    zeros: np.ndarray | None = None,
) -> _Blocks:
    if zeros is not None and zeros.dtype == UINT8:
        zeros = unpack_fields(zeros, bits, scales.shape[1])
    return _Blocks(depth, bits, block, codes, scales, zeros)


def _of_integers(
    block: int, values: np.ndarray, scales: np.ndarray, zeros: np.ndarray | None = None
) -> _Blocks:
    """From an element for each code, signed or not, whose default zero is 0."""
    bits, is_signed = 4 if values.dtype in NIBBLES else 8, values.dtype.name.startswith("int")

    def unsigned(x: np.ndarray) -> np.ndarray:
        return (x.view(UINT8) ^ is_signed << bits - 1) & (1 << bits) - 1

    codes = unsigned(values)
    if bits == 4:
        codes, high = codes[:, ::2].copy("K"), codes[:, 1::2]
        codes[:, : high.shape[1]] |= high << 4
    if zeros is None and not is_signed:
        zeros = np.zeros(scales.shape, UINT8)
    zeros = None if zeros is None else unsigned(zeros)
    return _Blocks(values.shape[1], bits, block, codes, scales, zeros)


def _narrowest(x: np.ndarray) -> WeightFormat:
    if x.dtype.name == "bfloat16" or (x.dtype == FLOAT32 and all(map(_is_bfloat16, _looks(x)))):
        return BFLOAT16S
    is_half = target().converts_halves and (x.dtype != FLOAT32 or all(map(_is_float16, _looks(x))))
    return FLOAT16S if is_half else FLOATS


def _is_bfloat16(x: np.ndarray) -> bool:
    return not np.bitwise_or.reduce(x.view(np.uint32), None) & 0xFFFF


def _is_float16(x: np.ndarray) -> bool:
    with np.errstate(all="ignore"):
        return np.array_equal(x.astype(np.float16), x)


def _are_equal(a: np.ndarray, b: np.ndarray) -> bool:
    """Bit for bit."""
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    if a.__array_interface__ == b.__array_interface__:
        return True
    a, b = (x.view(f"u{x.itemsize}") for x in (a, b))
    return all(np.array_equal(a[rows], b[rows]) for rows in _slices(a, b))


def _looks(x: np.ndarray) -> Iterator[np.ndarray]:
    """All of `x`, in the order of its memory."""
    x = x.T if x.strides[0] < x.strides[-1] else x
    return (x[rows] for rows in _slices(x))


def _slices(x: np.ndarray, *others: np.ndarray) -> Iterator[slice]:
    """Runs of rows, first a short one, so that most tests fail at no cost."""
    start, size = 0, _FIRST_LOOK
    while start < len(x):
        yield slice(start, start := start + max(size // x[0].size, 1))
        size = _LONGEST_LOOK
        for array in (x, *others):
            release_if_mapped(array)
