"""An Einstein sum of two tensors, as a stack of matrix products between views."""

import math
from collections.abc import Mapping

from calrt_async.core.dtypes import FLOAT32
from calrt_async.core.tensors import TensorType
from calrt_async.ops.einsum import Einsum
from calrt_async.ops.matmul import MatMul
from calrt_async.planning.builder import Builder
from calrt_async.planning.lowering import plain_products
from calrt_async.planning.lowering.copies import reshaped
from calrt_async.planning.lowering.lookup import lowers
from calrt_async.planning.lowering.matmul import product_kernels
from calrt_async.planning.lowering.pointwise import lower
from calrt_async.planning.strides import View


@lowers(Einsum, kernels=product_kernels)
def _einsum(builder: Builder, op: Einsum, result: TensorType, *operands: View) -> View | None:
    has_kernel = result.dtype == FLOAT32 or result.dtype in plain_products.DTYPES
    if len(operands) != 2 or not has_kernel or not all(x.size for x in operands):
        return None
    terms, output = op.labels([x.rank for x in operands])
    a, b = (_axes(term, x) for term, x in zip(terms, operands, strict=True))
    sizes = {label: size for label, (size, _) in (a | b).items()}
    summed = [label for label in sizes if label not in output]
    if not all(label in a and label in b for label in summed):
        return None  # one tensor would be summed along an axis of its own
    stack = [label for label in output if label in a and label in b]
    rows = [label for label in output if label in a and label not in b]
    columns = [label for label in output if label not in a]

    def extents(*groups: list[str]) -> tuple[int, ...]:
        return tuple(math.prod(sizes.get(label, 1) for label in group) for group in groups)

    def grouped(x: View, axes: Mapping[str, tuple[int, int]], *groups: list[str]) -> View:
        kept = [axes[label] for group in groups for label in group if label in axes]
        view = x.view(tuple(size for size, _ in kept), tuple(stride for _, stride in kept))
        return reshaped(builder, view, extents(*groups))

    left = grouped(operands[0], a, stack, rows, summed)
    right = grouped(operands[1], b, stack, summed, columns)
    product_type = TensorType(result.dtype, extents(stack, rows, columns))
    (product,) = lower(builder, MatMul(), [left, right], [product_type])
    order = stack + rows + columns
    spread = reshaped(builder, product, tuple(sizes.get(label, 1) for label in order))
    return spread.transposed([order.index(label) for label in output])


def _axes(term: str, x: View) -> dict[str, tuple[int, int]]:
    """Each label's size and stride. Axes of one element broadcast, so they are left out."""
    axes: dict[str, tuple[int, int]] = {}
    for label, size, stride in zip(term, x.shape, x.strides, strict=True):
        if size > 1:
            # A label that is repeated walks the diagonal.
            axes[label] = (size, stride + axes.get(label, (size, 0))[1])
    return axes
