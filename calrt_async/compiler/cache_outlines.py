"""Lets calls go on reading the shapes of a past and a present that are no longer tensors.

They read an *outline* instead: an empty tensor of shape `[rows, groups, length, depth, 0]`. A
past's is an input, and a present's is that joined to the outline of the new entries.
"""

from collections.abc import Sequence

from calrt_async.compiler.cached_layers import Cache
from calrt_async.compiler.draft import Call, Scope
from calrt_async.ops.base import Operator
from calrt_async.ops.layout import Concat
from calrt_async.ops.shapes import Shape
from calrt_async.ops.slicing import Slice
from calrt_async.ops.views import Unsqueeze

_RANK = 4


def emptied(axis: int) -> Slice:
    return Slice(starts=(0,), ends=(0,), axes=(axis,))


class Outliner:
    """Caches of one size share their outlines, as all layers have one length and grow alike."""

    def __init__(self, calls: Sequence[Call], caches: Sequence[Cache], scope: Scope) -> None:
        self._scope = scope
        places = {name: index for index, call in enumerate(calls) for name in call.outputs}
        earliest = {
            _size(x): x for x in sorted(caches, key=lambda x: places.get(x.new, -1), reverse=True)
        }
        self._pasts = {x.past: earliest[_size(x)] for x in caches}
        joined = [x for x in caches if type(calls[places[x.present]].op) is Concat]
        self._presents = {x.present: earliest[_size(x)] for x in joined}
        self._of_past: dict[Cache, str] = {}
        self._of_present: dict[Cache, str] = {}
        self.calls: list[Call] = []
        self.shape_only: set[Call] = set()
        """The calls that were added. No element of their inputs reaches their results."""
        for call in calls:
            self.calls.append(self._outlined(call) if type(call.op) is Shape else call)

    @property
    def inputs(self) -> dict[str, str]:
        """The new ones, each with a past whose outline it is."""
        return {name: cache.past for cache, name in self._of_past.items()}

    @property
    def outlines(self) -> set[str]:
        return {*self._of_past.values(), *self._of_present.values()}

    def _outlined(self, call: Call) -> Call:
        (name,) = call.inputs
        if name in self._pasts:
            outline = self._past(self._pasts[name])
        elif name in self._presents:
            outline = self._present(self._presents[name], call)
        else:
            return call
        assert type(call.op) is Shape
        axes = range(_RANK)[call.op.start : call.op.end]
        return Call(Shape(axes.start, axes.stop), [outline], call.outputs, call.node)

    def _past(self, cache: Cache) -> str:
        if cache not in self._of_past:
            shape = (None, cache.groups, None, cache.depth, 0)
            self._of_past[cache] = self._scope.declare(cache.dtype, shape)
        return self._of_past[cache]

    def _present(self, cache: Cache, origin: Call) -> str:
        def add(op: Operator, *inputs: str) -> str:
            call = Call(op, list(inputs), [self._scope.declare(cache.dtype, None)], origin.node)
            self.calls.append(call)
            self.shape_only.add(call)
            return call.outputs[0]

        if cache not in self._of_present:
            new = add(emptied(_RANK), add(Unsqueeze(axes=(_RANK,)), cache.new))
            self._of_present[cache] = add(Concat(axis=2), self._past(cache), new)
        return self._of_present[cache]


def _size(cache: Cache) -> tuple[object, ...]:
    return cache.dtype, cache.groups, cache.depth
