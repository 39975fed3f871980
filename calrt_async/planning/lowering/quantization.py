"""Quantization by a range that only a run gives. The other kinds become formulas at load."""

from typing import NamedTuple

from calrt_async.compiler.internal_ops import UINT8
from calrt_async.core.dtypes import FLOAT32
from calrt_async.core.open_sizes import deferred
from calrt_async.core.tensors import TensorType
from calrt_async.kernels.records import QuantizeRecord
from calrt_async.ops.quantization import DynamicQuantizeLinear
from calrt_async.planning.builder import Builder
from calrt_async.planning.costs import count_tasks
from calrt_async.planning.lowering.copies import dense
from calrt_async.planning.lowering.lookup import lowers
from calrt_async.planning.lowering.sweep import block_size
from calrt_async.planning.strides import View

_QUANTIZE = ("quantization.quantize",)
_GRAIN = 64  # elements, so that no two tasks write codes to one cache line
_ENCODING_FLOPS = 8
_MOST_PARTS = 1 << 14  # since each task reads the ranges of all


@lowers(DynamicQuantizeLinear, kernels=lambda *_: [_QUANTIZE])
def _quantize(
    builder: Builder, _op: DynamicQuantizeLinear, _result: TensorType, x: View
) -> list[View] | None:
    if not x.size:
        return None
    order = x.order()
    x, (parts, part) = dense(builder, x, order), _cut(x.size)
    codes, ranges = builder.empty(UINT8, x.shape, order), builder.empty(FLOAT32, (parts, 2))
    scale, zero = builder.empty(FLOAT32, ()), builder.empty(UINT8, ())
    record = QuantizeRecord(
        x=x.address, size=x.size, part=part, parts=parts, ranges=ranges.address,
        codes=0, scale=0, zero=0,
    )  # fmt: skip
    function = builder.kernels[_QUANTIZE]
    builder.add("reduce", function, parts, record, 2 * x.size, x.nbytes)
    record = record._replace(codes=codes.address, scale=scale.address, zero=zero.address)
    flops, nbytes = _ENCODING_FLOPS * x.size, x.nbytes + codes.nbytes
    builder.add("elementwise", function, parts, record, flops, nbytes)
    return [codes, scale, zero]


class _Cut(NamedTuple):
    parts: int
    part: int


@deferred
def _cut(size: int) -> _Cut:
    """Both steps have the same parts, so that a thread encodes what its cache still holds."""
    parts = min(count_tasks(_ENCODING_FLOPS * size, 4 * size, each_core=2), _MOST_PARTS)
    return _Cut(parts, block_size(size, parts, _GRAIN))
