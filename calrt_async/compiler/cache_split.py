"""Cuts a decoder in two, so that steps with caches of any lengths can share one plan.

The *prelude* is all that depends on a cache's length before it meets the tokens: masks, positions
and the like. It runs for each step alone, just as the model has it. The *body* is the rest, with
attention on pages, and takes the prelude's results as inputs. Nothing is assumed about a mask.
"""

from collections.abc import Mapping, Sequence

import attrs

from calrt_async.compiler.cache_outlines import Outliner, emptied
from calrt_async.compiler.cached_layers import CachedLayer, find_cached_layers
from calrt_async.compiler.draft import Call, Draft, Scope
from calrt_async.compiler.excerpts import excerpt, inputs_of, needed_for
from calrt_async.core.dtypes import INT64
from calrt_async.core.tensors import ALIGNMENT
from calrt_async.kernels.pages import MaskRecord, Part, RowRecord
from calrt_async.ops.control import If
from calrt_async.ops.layout import Concat
from calrt_async.ops.shapes import Shape, ShapeReader
from calrt_async.ops.slicing import Gather, Slice


@attrs.frozen(eq=False, kw_only=True)
class CacheSplit:
    prelude: Draft
    body: Draft
    parts: Mapping[str, Part]
    """By the input that each stands for."""
    page_bytes: int
    outlines: Mapping[str, Part]
    """The prelude's inputs in place of the pasts whose shapes it reads."""
    per_row: Sequence[str]
    """Inputs that the masks are made from. The body takes their axis 0 to count the rows."""
    rows: str
    """The body's table of `RowRecord`s."""
    masks: Mapping[str, str]
    """For each mask that the prelude gives, the body's table of `MaskRecord`s."""
    sliced_masks: frozenset[str]
    """Those that may be wider than the keys are many."""
    lengths: str
    total: str
    """The prelude's results for `Append`, if the model has those."""
    growth: str
    """An empty output of the body, whose axis 2 counts the new positions."""


def split_at_caches(draft: Draft, pairs: Mapping[str, str]) -> CacheSplit | None:
    """`pairs` maps inputs to the values that feed them. None if no cache can stay in place."""
    layers, scope = find_cached_layers(draft, pairs), draft.scope
    entries = [entry for layer in layers for entry in (layer.keys, layer.values)]
    counts = {(layer.lengths, layer.total) for layer in layers}
    if len(counts) != 1 or len({entry.past for entry in entries}) != len(entries):
        return None
    ((lengths, total),) = counts
    parts, page_bytes = _lay_out(layers)
    rows = scope.declare(INT64, (None, len(RowRecord._fields)))
    masks = {
        name: scope.declare(INT64, (None, len(MaskRecord._fields)))
        for name in dict.fromkeys(layer.mask for layer in layers if layer.mask)
    }
    paged = {
        layer.call: layer.paged(
            parts[layer.keys.past], parts[layer.values.past], rows, masks.get(layer.mask, "")
        )
        for layer in layers
    }
    outliner = Outliner([paged.get(call, call) for call in draft.calls], entries, scope)
    calls = outliner.calls + _growth([entry.new for entry in entries], layers[0].call, scope)
    growth, presents = calls[-1].outputs[0], {entry.present for entry in entries}
    pairing = zip(draft.graph.outputs, draft.outputs, strict=True)
    outputs = {info.name: (info, name) for info, name in pairing if name not in presents}
    outputs[growth] = scope.types[growth], growth
    results = [name for _, name in outputs.values()]

    operands = [name for name in (*masks, lengths, total) if name]
    calls = needed_for(calls, [*results, *operands])
    if any(name in parts or name in presents for call in calls for name in call.reads):
        return None
    per_row = [name for name in draft.inputs if name in _read_by_value(calls, operands)]
    sorting = _Sorting(scope, rows, outliner, {*per_row}, {*draft.inputs}, {*paged.values()})
    body_calls = needed_for([x for call in calls for x in sorting.for_body(call)], results)
    if not sorting.after_attention.isdisjoint(operands):
        return None

    body_inputs = inputs_of(body_calls, results, scope)
    crossing = [name for name in body_inputs if name not in (*draft.inputs, rows, *masks.values())]
    given = [*dict.fromkeys([*crossing, *operands])]
    return CacheSplit(
        prelude=excerpt(draft, needed_for(calls, given), given),
        body=excerpt(draft, body_calls, results, [info for info, _ in outputs.values()]),
        parts=parts, page_bytes=page_bytes, per_row=per_row, rows=rows,
        masks=masks, lengths=lengths, total=total, growth=growth,
        outlines={name: parts[past] for name, past in outliner.inputs.items()},
        sliced_masks=frozenset(masks) - {name for layer in layers for name in layer.call.inputs},
    )  # fmt: skip


class _Sorting:
    """Tells, call by call, what belongs to the prelude alone."""

    def __init__(
        self,
        scope: Scope,
        rows: str,
        outliner: Outliner,
        per_row: set[str],
        inputs: set[str],
        attention: set[Call],
    ) -> None:
        self._scope, self._rows = scope, rows
        self._attention, self._shape_only = attention, outliner.shape_only
        self._sources = per_row | outliner.outlines
        self._varying, self._from_tokens = {*self._sources}, inputs - per_row
        self._shapes: set[str] = set()
        """Those of the sources."""
        self.after_attention: set[str] = set()

    def for_body(self, call: Call) -> list[Call]:
        """What the body has in the call's place."""
        reads, is_shape = call.reads, isinstance(call.op, ShapeReader) or call in self._shape_only
        if call in self._attention or not self.after_attention.isdisjoint(reads):
            self.after_attention.update(call.outputs)
            self._from_tokens.update(call.outputs)
        elif not (is_shape or self._from_tokens.isdisjoint(reads)):
            self._from_tokens.update(call.outputs)
        elif counting := self._counting_rows(call):
            return counting
        elif type(call.op) is If and self._varying.isdisjoint(reads[1:]):
            pass  # It picks among constants, such as rotary tables. Only its condition crosses.
        elif not self._varying.isdisjoint(reads):
            self._varying.update(call.outputs)
            return []
        return [call]

    def _counting_rows(self, call: Call) -> list[Call]:
        """If the call reads only how many rows there are, the same for a whole batch."""
        op, first = call.op, next(iter(call.inputs), "")
        if type(op) is Shape and first in self._sources and op.start == 0:
            if op.end == 1:
                return [attrs.evolve(call, inputs=[self._rows])]
            if op.end is None:
                self._shapes.add(call.outputs[0])
        if first not in self._shapes:
            return []
        numbers = [self._scope.scalar(name) for name in call.inputs[1:] if name]
        is_first = type(op) is Gather and numbers == [0]
        if not (is_first or (type(op) is Slice and numbers in ([0, 1], [0, 1, 0], [0, 1, 0, 1]))):
            return []
        shape = self._scope.declare(INT64, (2,))
        picking = attrs.evolve(call, inputs=[shape, *call.inputs[1:]])
        return [Call(Shape(), [self._rows], [shape], call.node), picking]


def _lay_out(layers: Sequence[CachedLayer]) -> tuple[dict[str, Part], int]:
    parts, offset = {}, 0
    for layer in layers:
        for x in (layer.keys, layer.values):
            part = parts[x.past] = Part(offset, x.dtype, x.groups, x.depth, x is layer.keys)
            offset += -(-part.nbytes // ALIGNMENT) * ALIGNMENT
    return parts, offset


def _growth(news: Sequence[str], origin: Call, scope: Scope) -> list[Call]:
    """Joining the layers' new entries, all emptied, also checks that they are equally many."""
    names = [scope.declare(scope.dtype(news[0]), None) for _ in range(len(news) + 1)]
    pairs = zip(news, names, strict=False)
    calls = [Call(emptied(3), [new], [name], origin.node) for new, name in pairs]
    return [*calls, Call(Concat(axis=1), names[:-1], names[-1:], origin.node)]


def _read_by_value(calls: Sequence[Call], names: Sequence[str]) -> set[str]:
    return {name for call in needed_for(calls, names, shapes=False) for name in call.reads} | {
        *names
    }
