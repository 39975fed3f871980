"""The graph while it is being compiled: operators instead of nodes, and open to rewriting."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from enum import IntEnum
from itertools import count
from typing import Any

import attrs
import numpy as np

from calrt_async.core.graph import Graph, Node
from calrt_async.core.tensors import Dimension, TensorInfo
from calrt_async.kernels.cache import KernelName
from calrt_async.ops.base import Operator
from calrt_async.ops.shapes import ShapeReader


@attrs.define(eq=False)
class Call:
    op: Operator
    inputs: list[str]
    outputs: list[str]
    node: Node
    """The model's node that this stands for, or stems from."""
    bodies: dict[str, "Draft"] = attrs.field(factory=dict)

    @property
    def reads(self) -> list[str]:
        reads = [*filter(None, self.inputs)]
        for body in self.bodies.values():
            reads += body.captures()
        return reads


@attrs.frozen(eq=False)
class Packed:
    """A constant that is written straight into the program's weights, from `sources`."""

    dtype: np.dtype
    size: int
    sources: Sequence[np.ndarray]
    fill: Callable[[np.ndarray], None]
    kernels: Sequence[KernelName] = ()
    """Those that `fill` calls."""


class Watch(IntEnum):
    """What later nodes could make of a moved rounding in a value."""

    NONE = 0
    NOISE = 1
    """A narrower float rounds it again, which shows an error of many last bits."""
    ZEROS = 2
    """A division, root or logarithm tells zero from noise around it."""
    BITS = 3
    """A comparison, rounding or cast may turn on the last bit."""


@attrs.define(eq=False)
class Scope:
    """What a graph shares with its subgraphs."""

    constants: dict[str, np.ndarray] = attrs.field(factory=dict)
    packed: dict[str, Packed] = attrs.field(factory=dict)
    types: dict[str, TensorInfo] = attrs.field(factory=dict)
    renamed: dict[str, str] = attrs.field(factory=dict)
    folded_bytes: int = 0
    watched: dict[str, Watch] = attrs.field(factory=dict)
    """As `watching.py` finds them. What a rewrite makes of a watched call is watched alike."""
    windows: dict[str, tuple[int, int]] = attrs.field(factory=dict)
    """The axis and length of each Slice in a loop that has one length unless it is clamped."""
    _derived: dict[Hashable, str] = attrs.field(factory=dict)
    _serial: Iterator[int] = attrs.field(factory=count)

    def fresh_name(self) -> str:
        return f"\0{next(self._serial)}"  # no model's name starts so

    def declare(self, dtype: np.dtype | None, shape: tuple[Dimension, ...] | None) -> str:
        """A fresh name for a value of this type."""
        name = self.fresh_name()
        self.types[name] = TensorInfo(name, dtype, shape)
        return name

    def resolve(self, name: str) -> str:
        while name in self.renamed:
            name = self.renamed[name]
        return name

    def constant(self, value: Any, dtype: Any = None) -> str:
        name = self.fresh_name()
        self.constants[name] = np.asarray(value, dtype)
        return name

    def derive(self, key: Hashable, make: Callable[[], np.ndarray | Packed]) -> str:
        """A constant made from others, once for all the nodes that share those."""
        if key not in self._derived:
            name = self._derived[key] = self.fresh_name()
            made = make()
            if isinstance(made, Packed):
                self.packed[name] = made
            else:
                self.constants[name] = made
        return self._derived[key]

    def is_fixed(self, name: str) -> bool:
        return name in self.constants or name in self.packed

    def dtype(self, name: str) -> np.dtype | None:
        """None unless the value is known to be a plain tensor."""
        if name in self.constants:
            return self.constants[name].dtype
        info = self.types.get(name)
        return None if info is None or info.sequence or info.optional else info.dtype

    def has_dtype(self, name: str, *dtypes: np.dtype) -> bool:
        dtype = self.dtype(name)
        return dtype is not None and dtype in dtypes  # numpy holds that None equals float64

    def shape(self, name: str) -> tuple[Dimension, ...] | None:
        if name in self.constants:
            return self.constants[name].shape
        return self.types[name].shape if name in self.types else None

    def scalar(self, name: str) -> Any:
        """The value of a constant with one element, else None."""
        value = self.constants.get(name)
        return value.item() if value is not None and value.size == 1 else None


@attrs.define(eq=False)
class Draft:
    graph: Graph
    scope: Scope
    calls: list[Call]
    outputs: list[str]

    @classmethod
    def of(cls, graph: Graph, create: Callable[[Node], Operator], scope: Scope) -> "Draft":
        scope.constants.update(graph.constants)
        scope.types.update(graph.types)
        scope.types.update((info.name, info) for info in graph.inputs if info.dtype is not None)
        calls = [
            Call(
                create(node),
                list(node.inputs),
                list(node.outputs),
                node,
                {key: cls.of(body, create, scope) for key, body in node.subgraphs.items()},
            )
            for node in graph.nodes
        ]
        return cls(graph, scope, calls, [info.name for info in graph.outputs])

    @property
    def inputs(self) -> list[str]:
        return [info.name for info in self.graph.inputs]

    def walk(self) -> Iterator[Call]:
        for call in self.calls:
            yield call
            for body in call.bodies.values():
                yield from body.walk()

    def reads(self) -> list[str]:
        """With a repeat for each use."""
        return [name for call in self.calls for name in call.reads] + self.outputs

    def captures(self) -> list[str]:
        """What is read here but made elsewhere. That includes constants."""
        own = {name for call in self.calls for name in call.outputs}.union(self.inputs)
        return [name for name in dict.fromkeys(self.reads()) if name and name not in own]

    def shape_derived(self) -> set[str]:
        """Values that follow from shapes and constants alone."""
        derived: set[str] = set()
        for call in self.walk():
            if isinstance(call.op, ShapeReader) or all(
                name in derived or self.scope.is_fixed(name) for name in call.reads
            ):
                derived.update(call.outputs)
        return derived

    def prune(self) -> None:
        """Drop the calls that no output depends on."""
        live, kept = set(self.outputs), []
        for call in reversed(self.calls):
            if not live.isdisjoint(call.outputs):
                live.update(call.reads)
                kept.append(call)
        self.calls = kept[::-1]

    def rewrite(self, rule: "Rule", *, nested: bool = False) -> None:
        """Offer each call to `rule`, in order, here and in subgraphs."""
        scope, edit = self.scope, Editor(self, nested)
        renamed = scope.renamed.keys()
        for call in self.calls:
            if not renamed.isdisjoint(call.inputs):
                call.inputs = [scope.resolve(name) for name in call.inputs]
            for body in call.bodies.values():
                body.rewrite(rule, nested=True)
            edit.origin = call
            replacement = rule(edit, call)
            if replacement is None:
                edit.keep(call)
            else:
                edit.replace(call, [replacement] if isinstance(replacement, str) else replacement)
        self.calls, self.outputs = edit.calls, [scope.resolve(name) for name in self.outputs]
        self.prune()


class Editor:
    """What a rule sees of the calls before the one that it is offered, and how it adds more."""

    origin: Call

    def __init__(self, draft: Draft, nested: bool) -> None:
        self.scope, self.nested = draft.scope, nested
        self.calls: list[Call] = []
        self.notes: dict[Any, Any] = {}
        """The rule's own memory, for this graph."""
        self._producers: dict[str, Call] = {}
        self._uses = Counter(draft.reads())
        for name in self._uses.keys() & self.scope.renamed.keys():
            self._uses[self.scope.resolve(name)] += self._uses.pop(name)

    def made_by(self, name: str, *kinds: type[Operator], uses: int | None = None) -> Call | None:
        """The call that makes `name`, if its operator is exactly one of `kinds`.

        With `uses`, the value must also be read no more than that many times.
        """
        call = self._producers.get(name)
        if call is None or type(call.op) not in kinds or call.outputs[0] != name:
            return None
        return call if uses is None or self._uses[name] <= uses else None

    @property
    def watch(self) -> Watch:
        """How closely the offered call's results are watched."""
        return max(self.scope.watched.get(name, Watch.NONE) for name in self.origin.outputs)

    def is_used(self, name: str) -> bool:
        return self._uses[name] > 0

    def is_shared(self, name: str) -> bool:
        return self._uses[name] > 1

    def emit(self, op: Operator, *inputs: str, dtype: Any = None, like: str = "") -> str:
        """Add a call. Its output has the type of `like` (the offered call's), but for `dtype`."""
        return self.emit_many(op, inputs, 1, dtype, like)[0]

    def emit_many(
        self, op: Operator, inputs: Sequence[str], outputs: int, dtype: Any = None, like: str = ""
    ) -> list[str]:
        like = like or self.origin.outputs[0]
        dtype = self.scope.dtype(like) if dtype is None else np.dtype(dtype)
        names = [self.scope.fresh_name() for _ in range(outputs)]
        for name in names:
            self.scope.types[name] = TensorInfo(name, dtype, self.scope.shape(like))
        if watch := self.watch:
            self.scope.watched.update(dict.fromkeys(names, watch))
        self.keep(Call(op, list(inputs), list(names), self.origin.node))
        return names

    def keep(self, call: Call) -> None:
        self.calls.append(call)
        for name in call.outputs:
            self._producers[name] = call

    def replace(self, call: Call, names: Sequence[str]) -> None:
        for old, new in zip(call.outputs, names, strict=False):
            if old and old != new:
                self.scope.renamed[old] = new
                self._uses[new] += self._uses[old]


Rule = Callable[[Editor, Call], str | Sequence[str] | None]
"""Returns the values that take the place of the call's outputs, or None to keep the call."""
