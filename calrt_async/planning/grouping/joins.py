"""Has the parts of a concatenation along the channels written where they are to end up.

Each call that writes to such a buffer takes it as a last input, and gives it as a last output. The
first makes it. If shapes turn out otherwise than was declared, the parts are copied as usual.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import attrs
import numpy as np

from calrt_async.compiler.draft import Call, Scope
from calrt_async.compiler.internal_ops import Fused, Interleave, PackedConv
from calrt_async.core.open_sizes import same
from calrt_async.core.tensors import Shape
from calrt_async.ops.base import Operator
from calrt_async.ops.layout import Concat, Split
from calrt_async.ops.pooling import MaxPool
from calrt_async.ops.resize import Resize, Upsample
from calrt_async.planning.builder import Builder, Room
from calrt_async.planning.grouping.chains import Chain
from calrt_async.planning.grouping.gates import Prepared
from calrt_async.planning.grouping.neighbours import Neighbours, leading
from calrt_async.planning.lowering.copies import copy
from calrt_async.planning.lowering.lookup import Grouped
from calrt_async.planning.strides import Order, View, channels_last, dense_strides

_CHANNELS_LAST = (PackedConv, MaxPool, Chain, Prepared, Interleave)
_WRITERS = (*_CHANNELS_LAST, Fused, Resize, Upsample)


class _Stretch(NamedTuple):
    """Some channels of a shared buffer."""

    start: int
    size: int
    total: int

    def of(self, builder: Builder, whole: View | None, dtype: np.dtype, shape: Shape) -> "_Found":
        """The buffer, which is new if there was none, and the view of this shape if it fits."""
        if len(shape) < 3 or not same(shape[1], self.size):
            return _Found(whole, None)
        wide, order = (shape[0], self.total, *shape[2:]), channels_last(len(shape))
        whole = whole or builder.empty(dtype, wide, order)
        if whole.dtype != dtype or whole.shape != wide:
            return _Found(whole, None)
        strides = dense_strides(wide, dtype.itemsize, order)  # in the terms of `shape`
        return _Found(whole, whole.view(shape, strides, self.start * dtype.itemsize))


class _Found(NamedTuple):
    whole: View | None
    part: View | None


def _spoilt(builder: Builder) -> View:
    """Takes the place of a buffer that lacks a part. Nothing fits in it."""
    return builder.constant(np.zeros((), bool))


@attrs.frozen
class Placed(Grouped):
    op: Operator
    stretch: _Stretch

    def lower(
        self,
        builder: Builder,
        inputs: list[Any],
        _room: Room | None,
        lower_call: Callable[..., Any],
    ) -> Sequence[View]:
        *own, whole = inputs
        found = _Found(whole, None)

        def room(dtype: np.dtype, shape: Shape, order: Order) -> View | None:
            nonlocal found
            if list(order) == channels_last(len(shape)):
                found = self.stretch.of(builder, whole, dtype, shape)
            return found.part

        (y,) = lower_call(builder, self.op, own, room=room)
        if found.part is None:
            found = self.stretch.of(builder, found.whole, y.dtype, y.shape)
            if found.part is not None:
                copy(builder, found.part, builder.placed(y))
        return y, found.whole if found.whole and found.part else _spoilt(builder)


@attrs.frozen
class Gathered(Grouped):
    """A concatenation, which copies only the parts that are not yet in place."""

    op: Concat
    stretch: _Stretch
    sizes: tuple[int, ...]
    missing: tuple[bool, ...]

    def lower(
        self,
        builder: Builder,
        inputs: list[Any],
        _room: Room | None,
        lower_call: Callable[..., Any],
    ) -> Sequence[View]:
        *parts, whole = inputs
        self.op.check(*parts)
        (result,) = self.op.infer_types(*parts)
        whole, y = self.stretch.of(builder, whole, result.dtype, result.shape)
        is_declared = y and all(same(x.shape[1], n) for x, n in zip(parts, self.sizes, strict=True))
        if whole is None or y is None or not is_declared or self.op.axis % y.rank != 1:
            return *lower_call(builder, self.op, parts), _spoilt(builder)
        for x, start, missing in zip(
            parts, accumulate((0, *self.sizes)), self.missing, strict=False
        ):
            if missing:
                copy(builder, y.narrowed(1, start, x.shape[1]), builder.placed(x))
        return y, whole


_Place = tuple[str, _Stretch]
"""With the name of its buffer."""


def share_buffers(graph: Neighbours, scope: Scope) -> list[Call]:
    places = _assign_places(graph, scope)
    filled: set[tuple[str, _Place]] = set()
    made: set[str] = set()
    calls = []
    for call in graph.calls:
        name, op = call.outputs[0], call.op
        if type(op) is Split and (source := call.inputs[0], places.get(source)) in filled:
            sizes = _sizes(scope, op, call.outputs)
            filled.update(zip(call.outputs, _cut(places[source], sizes), strict=False))
        if name not in places:
            calls.append(call)
            continue
        place = buffer, stretch = places[name]
        if type(op) is Concat and (sizes := _sizes(scope, op, call.inputs)):
            parts = list(zip(call.inputs, _cut(place, sizes), strict=True))
            op = Gathered(op, stretch, sizes, tuple([part not in filled for part in parts]))
            filled.update(parts)
        elif type(op) in _WRITERS and len(call.outputs) == 1 and graph.is_run(call):
            op = Placed(op, stretch)
        else:
            calls.append(call)
            continue
        calls.append(Call(op, [*call.inputs, buffer * (buffer in made)], [name, buffer], call.node))
        filled.add((name, place))
        made.add(buffer)
    return calls


def _assign_places(graph: Neighbours, scope: Scope) -> dict[str, _Place]:
    """From the back, so that a concatenation which a later one extends lies within that."""
    places: dict[str, _Place] = {}
    images = {c.outputs[0] for c in graph.calls if type(leading(c.op)) in _CHANNELS_LAST}
    for call in graph.calls:
        if type(call.op) in (*_WRITERS, Concat, Split) and not images.isdisjoint(call.inputs):
            images.update(call.outputs)
    for call in reversed(graph.calls):
        op, name = call.op, call.outputs[0]
        if type(op) is Split:
            if place := _spanned(places, call.outputs, _sizes(scope, op, call.outputs)):
                places.setdefault(call.inputs[0], place)
        elif type(op) is Concat and name in images and graph.is_run(call):
            sizes = _sizes(scope, op, call.inputs)
            if not sizes:
                continue
            own = f"{name}\0", _Stretch(0, sum(sizes), sum(sizes))
            places.setdefault(name, _spanned(places, call.inputs, sizes) or own)
            for part, place in zip(call.inputs, _cut(places[name], sizes), strict=True):
                places.setdefault(part, place)
    return places


def _sizes(scope: Scope, op: Concat | Split, parts: Sequence[str]) -> tuple[int, ...]:
    """The channels of each part. It is empty unless `op` works along them, and all are known."""
    shapes = [scope.shape(name) or () for name in parts]
    if any(len(shape) < 3 or op.axis % len(shape) != 1 for shape in shapes):
        return ()
    sizes = tuple([n for shape in shapes if isinstance(n := shape[1], int) and n > 0])
    return sizes if len(sizes) == len(parts) else ()


def _cut(place: _Place, sizes: Sequence[int]) -> list[_Place]:
    buffer, (start, _, total) = place
    starts = accumulate(sizes, initial=start)
    return [(buffer, _Stretch(at, size, total)) for at, size in zip(starts, sizes, strict=False)]


def _spanned(
    places: dict[str, _Place], parts: Sequence[str], sizes: Sequence[int]
) -> _Place | None:
    """The place that these parts make up, if they lie side by side."""
    if not sizes or parts[0] not in places:
        return None
    buffer, first = places[parts[0]]
    place = buffer, first._replace(size=sum(sizes))
    return place if [places.get(name) for name in parts] == _cut(place, sizes) else None
