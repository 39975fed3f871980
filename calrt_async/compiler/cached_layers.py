"""Finds the attention calls whose keys and values a session can keep in pages."""

from collections.abc import Mapping
from typing import NamedTuple

import attrs
import numpy as np

from calrt_async.compiler.attention_ops import CACHE_DTYPES, Append, Attend, AttendPages, Attention
from calrt_async.compiler.draft import Call, Draft
from calrt_async.compiler.head_ops import AsStored, PadMask, SlideCache
from calrt_async.kernels.pages import Part
from calrt_async.ops.layout import Concat
from calrt_async.ops.shapes import ShapeReader


class Cache(NamedTuple):
    """A layer's keys, or its values."""

    past: str
    new: str
    present: str
    dtype: np.dtype
    groups: int
    depth: int


@attrs.frozen(eq=False)
class CachedLayer:
    call: Call
    keys: Cache
    values: Cache
    mask: str
    lengths: str
    total: str
    """Each of these three is "" if the layer has none."""

    def paged(self, keys: Part, values: Part, rows: str, masks: str) -> Call:
        """The call that replaces this one. `rows` and `masks` name tables of records."""
        call = self.call
        if isinstance(call.op, Attention):
            op = AttendPages(call.op.attend, keys, values, call.op.factors)
        else:
            assert isinstance(call.op, Attend)
            op = AttendPages(call.op, keys, values)
        inputs = [call.inputs[0], self.keys.new, self.values.new, rows, masks, *_settings(call)]
        return Call(op, inputs, list(call.outputs), call.node)


def find_cached_layers(draft: Draft, pairs: Mapping[str, str]) -> list[CachedLayer]:
    """`pairs` maps each input that is state to the value that feeds it at the next step."""
    finder = _Finder(draft, pairs)
    return [layer for call in draft.calls if (layer := finder.layer(call))]


def _settings(call: Call) -> list[str]:
    """What a paged call goes on reading: `fresh`, the sinks, and the factors."""
    if isinstance(call.op, Attention):
        return ["", "", *call.inputs[4 : 4 + len(call.op.factors)]]
    return [*call.inputs[5:], "", ""][:2]


class _Finder:
    def __init__(self, draft: Draft, pairs: Mapping[str, str]) -> None:
        self._scope, self._pairs = draft.scope, pairs
        self._makers = {name: call for call in draft.calls for name in call.outputs}

    def layer(self, call: Call) -> CachedLayer | None:
        op = call.op
        if not (type(op) is Attend or (type(op) is Attention and _is_over_keys(op))):
            return None
        q, k, v, mask, lengths = map(self._unadapted, (*call.inputs, "", "")[:5])
        keys, values = self._cache(k), self._cache(v)
        if keys is None or values is None or k == v:
            return None
        if (keys.dtype, keys.groups) != (values.dtype, values.groups):
            return None
        # Both must put the new keys where this call then takes them to be.
        lengths = lengths if type(op) is Attend else ""
        counts = {(*self._makers[name].inputs[2:], "", "")[:2] for name in (k, v)}
        (appended, total), *others = counts
        if others or appended != lengths:
            return None
        gone = {keys.past, k, values.past, v}
        if not gone.isdisjoint((q, keys.new, values.new, *_settings(call))):
            return None
        if type(op) is Attention and not gone.isdisjoint(self._measured(_settings(call))):
            return None
        return CachedLayer(call, keys, values, mask, lengths, total)

    def _unadapted(self, name: str) -> str:
        """An operand without what fits it to a cache that is a tensor. Pages drop no keys."""
        call = self._makers.get(name)
        if call is not None and type(call.op) in (AsStored, PadMask):
            return call.inputs[call.outputs.index(name)]
        if call is not None and type(call.op) is SlideCache:
            return call.inputs[2] if name == call.outputs[2] else call.outputs[0]
        return name

    def _cache(self, present: str) -> Cache | None:
        call, scope = self._makers.get(present), self._scope
        if call is None:
            return None
        is_joined = type(call.op) is Concat and call.op.axis in (2, -2) and len(call.inputs) == 2
        is_grown = is_joined or type(call.op) in (Append, SlideCache)
        if not is_grown or self._pairs.get(call.inputs[0]) != present:
            return None
        past, new = call.inputs[:2]
        shapes = [
            shape for name in (past, new, present) if (shape := scope.shape(name)) is not None
        ]
        dtype = scope.dtype(past)
        if dtype is None or dtype not in CACHE_DTYPES or any(len(shape) != 4 for shape in shapes):
            return None
        groups, depth = (
            next((n for shape in shapes if isinstance(n := shape[axis], int) and n > 0), 0)
            for axis in (1, 3)
        )
        return Cache(past, new, present, dtype, groups, depth) if groups and depth else None

    def _measured(self, numbers: list[str]) -> set[str]:
        """The tensors from whose shapes these numbers are worked out."""
        pending, seen, measured = list(numbers), set(), set()
        while pending:
            call = self._makers.get(name := pending.pop())
            if call is not None and name not in seen:
                seen.add(name)
                if isinstance(call.op, ShapeReader):
                    measured.update(call.inputs)
                else:
                    pending += call.reads
        return measured


def _is_over_keys(op: Attention) -> bool:
    """Whether, on tensors of four axes, it takes `k` as `Attend` does, and normalises over keys."""
    return bool(op.keys.turn) and op.softmax.axis in (
        (3, -1, None) if op.softmax.opset >= 13 else (3, -1)
    )
