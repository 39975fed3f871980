"""Traces the keys, values and mask of spelt-out attention back to where they lie.

Exporters repeat key heads, transpose the keys and cut the mask, with sizes that they read off the
values in between. That arithmetic joins the pattern too, or it would keep those values alive.
"""

from typing import NamedTuple

import numpy as np

from calrt_async.compiler.draft import Call, Editor
from calrt_async.core.dtypes import FLOAT32
from calrt_async.ops.cast import Cast
from calrt_async.ops.elementwise import Add, Div, Equal, Mul, Not, Sub, Where
from calrt_async.ops.layout import Concat, Expand, Transpose
from calrt_async.ops.shapes import ConstantOfShape, Shape
from calrt_async.ops.slicing import Gather, Slice
from calrt_async.ops.views import Reshape, Squeeze, Unsqueeze

_WRAPPING = (Cast, Reshape, Squeeze, Unsqueeze)
_ARITHMETIC = (*_WRAPPING, Add, Concat, ConstantOfShape, Div, Equal, Gather, Mul, Slice, Sub, Where)
_DEEPEST = 32  # calls between a size and the shape that it stems from


class Path(NamedTuple):
    """A `Route`, in calls and names."""

    source: str
    repeat: list[Call]
    turn: list[Call]
    cast: list[Call]
    end: str


class Operands:
    """Given what the products and the sum read, finds what that was made from."""

    def __init__(self, edit: Editor, k: str, v: str, mask: str) -> None:
        self._edit = edit
        self.keys, self.values = self._trace(k, may_turn=True), self._trace(v, may_turn=False)
        self.mask = self.uncut_mask = mask
        self.calls: list[Call] = []
        """All that leads from the sources to the ends, in order."""
        self.sizing: set[Call] = set()
        self.sizes: list[str] = []
        """What those calls must know by value."""

        views = [x for p in (self.keys, self.values) for x in (*p.repeat, *p.turn, *p.cast)]
        if cut := self._cut_of(mask):
            views.append(cut)
            self.uncut_mask = cut.inputs[0]
        self._views = {call.outputs[0]: call for call in views}
        self._inside = dict.fromkeys((self.keys.source, self.values.source), True)
        for name in self._views:
            self._include(name, _DEEPEST)

    def _chain(self, name: str, *kinds: type) -> list[Call]:
        """The calls that lead to `name`, each by its first input, if they are of these kinds."""
        calls: list[Call] = []
        for kind in reversed(kinds):
            if (call := self._edit.made_by(name, kind)) is None:
                return []
            calls.insert(0, call)
            name = call.inputs[0]
        return calls

    def _trace(self, end: str, may_turn: bool) -> Path:
        scope, name = self._edit.scope, end
        cast = self._chain(name, Cast)
        if cast and scope.has_dtype(cast[0].inputs[0], np.dtype(np.float16)):
            name = cast[0].inputs[0]
        else:
            cast = []
        turn = self._chain(name, Transpose) or self._chain(name, Reshape, Transpose, Reshape)
        if may_turn and turn and _swaps_last_axes(turn[len(turn) // 2]):
            name = turn[0].inputs[0]
        else:
            turn = []
        repeat = self._chain(name, Unsqueeze, Expand, Reshape)
        if repeat and self._setting(repeat[0], "axes", 1) in (2, -3):
            name = repeat[0].inputs[0]
        else:
            repeat = []
        return Path(name, repeat, turn, cast, end)

    def _setting(
        self, call: Call, attribute: str, index: int, default: int | None = None
    ) -> object:
        """The one number that older opsets give as an attribute, and newer ones as an input."""
        if given := getattr(call.op, attribute, None):
            return given[0] if len(given) == 1 else None
        name = call.inputs[index] if index < len(call.inputs) else ""
        return self._edit.scope.scalar(name) if name else default

    def _include(self, name: str, depth: int) -> bool:
        """Take in the call that makes `name`, if that is a view or reads the shape of one."""
        if name not in self._inside:
            if call := self._views.get(name):
                is_inside, sizes = True, call.inputs[1:]
                for each in call.inputs if call.inputs[0] in self._views else sizes:
                    self._include(each, depth)
            elif call := self._edit.made_by(name, Shape):
                (x,), sizes = call.inputs, []
                is_known = x in self._views or x in (self.keys.source, self.values.source)
                is_inside = self._include(x, depth - 1) if is_known or self._is_size(x) else False
            elif (
                depth > 0
                and self._is_size(name)
                and (call := self._edit.made_by(name, *_ARITHMETIC))
            ):
                sizes = call.inputs
                is_inside = any([self._include(x, depth - 1) for x in sizes])  # noqa: C419
            else:
                return False
            self._inside[name] = is_inside
            if is_inside:
                self.calls.append(call)
                self.sizes += filter(None, sizes)
                if name not in self._views:
                    self.sizing.add(call)
        return self._inside[name]

    def _is_size(self, name: str) -> bool:
        dtype = self._edit.scope.dtype(name)
        return dtype is not None and dtype.kind in "ib"

    def _cut_of(self, mask: str) -> Call | None:
        """A call that gives `mask` by cutting a float32 one to the length of the keys.

        Element-wise calls after the model's own cut move before it, where all layers share them.
        """
        edit, name, after = self._edit, mask, list[tuple[Call, str]]()
        while call := edit.made_by(name, Cast, Not, Where):
            name, *numbers = call.inputs
            if any(
                edit.scope.scalar(x) is None or edit.scope.shape(x) not in ((), (1,))
                for x in numbers
            ):
                return None
            after.append((call, repr([edit.scope.scalar(x) for x in numbers])))
        cut = edit.made_by(name, Slice)
        if cut is None or not edit.scope.has_dtype(mask, FLOAT32) or not self._cuts_to_keys(cut):
            return None
        whole = cut.inputs[0]
        for call, numbers_shown in reversed(after):
            dtype = edit.scope.dtype(call.outputs[0])
            if dtype is None:
                return None
            if (key := (type(call.op), str(dtype), whole, numbers_shown)) not in edit.notes:
                edit.notes[key] = edit.emit(
                    call.op, whole, *call.inputs[1:], dtype=dtype, like=whole
                )
            whole = edit.notes[key]
        return Call(cut.op, [whole, *cut.inputs[1:]], [mask], cut.node)

    def _cuts_to_keys(self, cut: Call) -> bool:
        if len(cut.inputs) < 4 or self._setting(cut, "axes", 3) not in (3, -1):
            return False
        if self._setting(cut, "starts", 1) != 0 or self._setting(cut, "steps", 4, 1) != 1:
            return False
        end = cut.inputs[2]
        while call := self._edit.made_by(end, *_WRAPPING):
            if not self._edit.scope.has_dtype(end, np.dtype(np.int64)):
                return False
            end = call.inputs[0]
        x, axis = self._extent(end)
        paths = (self.keys, self.values)
        holders = [p.source for p in paths] + [p.repeat[-1].outputs[0] for p in paths if p.repeat]
        return x in holders and axis in (2, -2)

    def _extent(self, name: str) -> tuple[str, object]:
        """The tensor and the axis of which `name` is the size, if it is plainly one."""
        part = self._edit.made_by(name, Gather, Slice)
        call = self._edit.made_by(part.inputs[0] if part else name, Shape)
        if call is None or not isinstance(shape := call.op, Shape):
            return "", None
        if part is None:
            return call.inputs[0], shape.start if shape.end == shape.start + 1 else None
        if shape != Shape():
            return "", None
        first = self._setting(part, "starts", 1)
        if type(part.op) is Slice:
            bounds = first, self._setting(part, "ends", 2), self._setting(part, "steps", 4, 1)
            return call.inputs[0], first if bounds in ((2, 3, 1), (-2, -1, 1)) else None
        return call.inputs[0], first


def _swaps_last_axes(call: Call) -> bool:
    order = tuple(getattr(call.op, "perm", None) or ())
    return order == (*range(len(order) - 2), len(order) - 1, len(order) - 2)
