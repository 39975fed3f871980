"""The graph: what every file format reads into, and what the compiler and backends work on."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

import attrs
import numpy as np

from calrt_async.core.tensors import TensorInfo


@attrs.frozen(eq=False)
class Node:
    """One operator call. An omitted optional input or output has the name "".

    Attributes are ints, floats, strs, arrays, `Graph`s, `TensorInfo`s, or tuples of those.
    """

    op_type: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any] = attrs.field(factory=dict)
    name: str = ""
    domain: str = ""
    opset: int = 21
    """The version of `domain` that the model imports."""

    @property
    def subgraphs(self) -> dict[str, "Graph"]:
        return {key: value for key, value in self.attributes.items() if isinstance(value, Graph)}

    @cached_property
    def reads(self) -> tuple[str, ...]:
        """Every value that the node needs: its inputs, then what its subgraphs capture."""
        captured = [name for graph in self.subgraphs.values() for name in graph.captures]
        return tuple(name for name in (*self.inputs, *captured) if name)

    @property
    def label(self) -> str:
        """How messages name this node."""
        return f"{self.op_type} node {self.name or next(iter(self.outputs), '')!r}"


@attrs.frozen(eq=False)
class Graph:
    """Nodes in running order. Names are unique over a graph and all its subgraphs."""

    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    nodes: tuple[Node, ...]
    constants: Mapping[str, np.ndarray] = attrs.field(factory=dict)
    """Read-only, and possibly mapped from a file."""
    types: Mapping[str, TensorInfo] = attrs.field(factory=dict)
    """What was inferred about other values. It guides rewrites, and may have gaps."""
    name: str = ""

    @cached_property
    def captures(self) -> tuple[str, ...]:
        """Values of the enclosing graphs that this one reads."""
        own = {info.name for info in self.inputs} | self.constants.keys()
        own.update(name for node in self.nodes for name in node.outputs)
        read = [name for node in self.nodes for name in node.reads]
        read += [info.name for info in self.outputs]
        return tuple(dict.fromkeys(name for name in read if name not in own))

    def walk(self) -> Iterator[Node]:
        """Every node, those of subgraphs included."""
        for node in self.nodes:
            yield node
            for graph in node.subgraphs.values():
                yield from graph.walk()

    def exposing(self, names: Iterable[str]) -> "Graph":
        """This graph with the named intermediate values as further outputs."""
        outputs = {info.name: info for info in self.outputs}
        for name in names:
            outputs.setdefault(name, self.types.get(name) or TensorInfo(name, None, None))
        return attrs.evolve(self, outputs=tuple(outputs.values()))


@attrs.frozen(eq=False)
class ModelSource:
    """A model as read from a file, before any backend has compiled it."""

    name: str
    graph: Graph
    metadata: Mapping[str, str] = attrs.field(factory=dict)
    """Free text; readers fill "producer", "revision" and "date" where the file gives them."""
    csrs: tuple[str, ...] = ()
    """Integer scalar inputs that device buffers expose as registers."""
    original: Callable[[], bytes | str] | None = None
    """Gives the ONNX that `graph` stands for, as bytes or a path, if there still is one."""
    overridable: tuple[TensorInfo, ...] = ()
    """Constants of `graph` that the file also lists as inputs, and that a request may feed."""
