"""Drops the weights that training has let decay to next to nothing, since they slow a CPU down."""

from collections import defaultdict

import attrs
import numpy as np

from calrt_async.compiler.draft import Draft, Packed, Scope, Watch
from calrt_async.compiler.internal_ops import PackedProduct
from calrt_async.core.dtypes import FLOAT32
from calrt_async.kernels import packing
from calrt_async.kernels.records import FAINT_WEIGHT
from calrt_async.kernels.weight_formats import FLOATS
from calrt_async.ops.elementwise import Add

_ORDINARY = 2.0**-40  # Beside a weight this large, one of `FAINT_WEIGHT` is far below rounding.
_SAMPLES = 16  # along each of the first two axes


def drop(draft: Draft) -> None:
    """From weights that only products read, and none of them for a result whose zeros matter."""
    scope, is_free = draft.scope, defaultdict[str, bool](lambda: True)
    products: set[str] = set()
    for call in draft.walk():
        is_watched = scope.watched.get(call.outputs[0], Watch.NONE) >= Watch.ZEROS
        if isinstance(call.op, PackedProduct) and call.op.format == FLOATS and not is_watched:
            products.add(call.outputs[0])
        elif type(call.op) is Add and not products.isdisjoint(call.inputs):
            call.inputs = [_cleared_bias(scope, name) for name in call.inputs]
        for name in scope.packed.keys() & call.inputs:
            is_free[name] &= call.outputs[0] in products
    for name, packed in scope.packed.items():
        if is_free.get(name):
            scope.packed[name] = _cleared(packed)


def _cleared(packed: Packed) -> Packed:
    def fill(out: np.ndarray) -> None:
        packed.fill(out)
        if all(map(_is_ordinary, packed.sources)):
            packing.drop_faint(out)

    return attrs.evolve(packed, fill=fill, kernels=[*packed.kernels, packing.DROP_FAINT])


def _cleared_bias(scope: Scope, name: str) -> str:
    bias = scope.constants.get(name)
    if bias is None or bias.dtype != FLOAT32 or bias.size != max(bias.shape, default=0):
        return name
    is_faint = (abs(bias) < FAINT_WEIGHT) & (bias != 0)
    return scope.constant(bias * ~is_faint) if is_faint.any() and _is_ordinary(bias) else name


def _is_ordinary(w: np.ndarray) -> bool:
    some = w[tuple([slice(None, None, max(n // _SAMPLES, 1)) for n in w.shape[:2]])]
    return bool(np.any(abs(some) > _ORDINARY))
