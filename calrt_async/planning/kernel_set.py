"""Loads every kernel that a program could use, so that none has to compile inside a request."""

import logging
import math
from collections.abc import Iterable, Iterator

from calrt_async.compiler.draft import Call, Scope
from calrt_async.compiler.inference import WORKED_OUT_BYTES
from calrt_async.compiler.internal_ops import KernelOnly
from calrt_async.compiler.loops import parts_of
from calrt_async.compiler.stages import Segment
from calrt_async.core.dtypes import FLOAT32
from calrt_async.kernels.cache import KernelName
from calrt_async.kernels.loader import kernel, load_kernels
from calrt_async.ops.shapes import ShapeReader
from calrt_async.planning.lowering.calls import kernels_of_call
from calrt_async.planning.lowering.control import COPY_AT
from calrt_async.planning.lowering.copies import COPY
from calrt_async.planning.lowering.lookup import Declared
from calrt_async.planning.lowering.sweep import SWEEP
from calrt_async.planning.plan import IMMEDIATE_SIZE

log = logging.getLogger(__name__)


class KernelSet(dict[KernelName, int]):
    """The address of each kernel that the segments may need, whatever their shapes and branches."""

    def __init__(self, segments: Iterable[Segment], scope: Scope) -> None:
        wanted = [SWEEP, COPY]
        for segment in segments:
            # What one segment works out, another may have to compute: a loop's body is in several.
            for call in _calls_that_run(segment.calls, segment, scope, set(segment.needed)):
                inputs = [_declared(scope, name) if name else None for name in call.inputs]
                wanted += [COPY_AT] if parts_of(call) else kernels_of_call(call.op, inputs)
        wanted += [name for packed in scope.packed.values() for name in packed.kernels]
        super().__init__(load_kernels(dict.fromkeys(wanted)))

    def __missing__(self, name: KernelName) -> int:
        log.warning(
            "kernel %s was not foreseen, so a request may compile it: "
            "declare the dtype of each output of a custom operator",
            name[0],
        )
        address = self[name] = kernel(*name)
        return address


def _calls_that_run(
    calls: Iterable[Call], segment: Segment, scope: Scope, worked_out: set[str]
) -> Iterator[Call]:
    """All but the shape arithmetic, of which planning surely leaves nothing."""
    for call in calls:
        for body in call.bodies.values():
            yield from _calls_that_run(body.calls, segment, scope, worked_out)
        is_known = all(name in worked_out or _is_immediate(scope, name) for name in call.reads)
        is_small = all(_is_small(scope, name) for name in call.outputs)
        is_computed = call.op.pure and not (call.bodies or isinstance(call.op, KernelOnly))
        if isinstance(call.op, ShapeReader) or (is_known and is_small and is_computed):
            worked_out.update(call.outputs)
        elif segment.needed.isdisjoint(call.outputs):
            yield call


def _is_immediate(scope: Scope, name: str) -> bool:
    return name in scope.constants and scope.constants[name].size <= IMMEDIATE_SIZE


def _is_small(scope: Scope, name: str) -> bool:
    shape = scope.shape(name)
    if shape is None or not all(isinstance(extent, int) for extent in shape):
        return False
    return 16 * math.prod(shape) <= WORKED_OUT_BYTES  # type: ignore[arg-type]


def _declared(scope: Scope, name: str) -> Declared:
    dtype = scope.dtype(name)
    return Declared(FLOAT32 if dtype is None else dtype, scope.constants.get(name))
