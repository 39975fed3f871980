"""Where each node of a model runs, why, and how much arithmetic it holds."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, overload

import attrs

from calrt_async.core.tensors import Shape, TensorInfo, TensorType
from calrt_async.errors import InputError, ModelError, UnsupportedError

if TYPE_CHECKING:
    from calrt_async.core.graph import Graph, Node
    from calrt_async.ops.registry import OperatorRegistry

HOST = "host"

# The position of the second factor among the inputs. The first factor always comes first.
_CONVOLUTIONS = {"Conv": 1, "ConvInteger": 1, "QLinearConv": 3, "ConvTranspose": 1}
_PRODUCTS = {"MatMul": 1, "MatMulInteger": 1, "QLinearMatMul": 3, "Gemm": 1}
_UNCOUNTED = frozenset({"Attention", "DeformConv", "Einsum", "GRU", "LSTM", "RNN"})


@attrs.frozen(kw_only=True)
class NodePlacement:
    name: str
    """The node's name or, if it has none, that of its first output."""
    op_type: str
    outputs: tuple[str, ...]
    device: str
    """The device's name, or "host" for a node that falls back."""
    reason: str
    macs: int | None
    """Multiply-accumulates in convolutions and matrix products; None where unknown."""


class Placement(Sequence[NodePlacement]):
    """A model's nodes in running order, each with the place where it runs.

    MACs are counted with a dynamic first axis taken as 1. Other dynamic axes need `for_shapes`.
    """

    def __init__(
        self,
        graph: Graph,
        device: str,
        operators: OperatorRegistry,
        *,
        refused: Mapping[Node, str] | None = None,
        crossings: int | None = None,
        shapes: Mapping[str, Sequence[int]] | None = None,
    ) -> None:
        self._graph = graph
        self._device = device
        self._operators = operators
        self._refused = refused or {}
        self._shapes = shapes or {}
        self.crossings = len(graph.inputs) + len(graph.outputs) if crossings is None else crossings
        """How many tensors pass between host and device in one request."""

    def for_shapes(self, shapes: Mapping[str, Sequence[int]]) -> Placement:
        """The same placement, with MACs counted for inputs of these shapes."""
        inputs = {info.name: info for info in self._graph.inputs}
        for name, shape in shapes.items():
            if name not in inputs:
                raise InputError(f"the model has no input {name!r}; it has {list(inputs)}")
            _check_fits(inputs[name], shape)
        return Placement(
            self._graph,
            self._device,
            self._operators,
            refused=self._refused,
            crossings=self.crossings,
            shapes=shapes,
        )

    @property
    def device_share(self) -> float | None:
        """The fraction of MACs that run on the device; None if some are unknown or all are 0."""
        total = on_device = 0
        for node in self._nodes:
            if node.macs is None:
                return None
            total += node.macs
            on_device += 0 if node.device == HOST else node.macs
        return on_device / total if total else None

    @overload
    def __getitem__(self, index: int) -> NodePlacement: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[NodePlacement]: ...
    def __getitem__(self, index: Any) -> Any:
        return self._nodes[index]

    def __len__(self) -> int:
        return len(self._graph.nodes)

    def __repr__(self) -> str:
        on_host = len(self._refused)
        return f"<Placement: {len(self) - on_host} nodes on {self._device}, {on_host} on the host>"

    @cached_property
    def _nodes(self) -> tuple[NodePlacement, ...]:
        types = self._propagate()
        return tuple(
            NodePlacement(
                name=node.name or next(iter(node.outputs), ""),
                op_type=node.op_type,
                outputs=node.outputs,
                device=HOST if node in self._refused else self._device,
                reason=self._refused.get(node, "the backend accepts it"),
                macs=_count_macs(node, types),
            )
            for node in self._graph.nodes
        )

    def _propagate(self) -> Mapping[str, TensorType]:
        from calrt_async.compiler.portable import propagate_types

        inputs = []
        for info in self._graph.inputs:
            shape = self._shapes.get(info.name, _one_sample(info))
            if shape is None or info.dtype is None or info.sequence:
                return {}
            inputs.append(TensorType(info.dtype, tuple(shape)))
        try:
            return propagate_types(self._graph, inputs, self._operators)
        except (InputError, ModelError, UnsupportedError):
            if self._shapes:
                raise
            return {}  # a batch of one was only a guess, and the backend may have its own operators


def _one_sample(info: TensorInfo) -> Shape | None:
    if info.shape is None or not all(isinstance(extent, int) for extent in info.shape[1:]):
        return None
    return tuple(extent if isinstance(extent, int) else 1 for extent in info.shape)


def _check_fits(info: TensorInfo, shape: Sequence[int]) -> None:
    declared = (None,) * len(shape) if info.shape is None else info.shape
    fits = len(shape) == len(declared) and all(
        given == extent if isinstance(extent, int) else given >= 0
        for given, extent in zip(shape, declared, strict=True)
    )
    if not fits:
        raise InputError(f"input {info.name!r} has shape {list(declared)}, not {list(shape)}")


def _count_macs(node: Node, types: Mapping[str, TensorType]) -> int | None:
    if node.subgraphs or node.op_type in _UNCOUNTED:
        return None
    position = _CONVOLUTIONS.get(node.op_type) or _PRODUCTS.get(node.op_type)
    if position is None or node.domain:
        return 0
    names = (node.inputs[0], node.inputs[position], node.outputs[0])
    if not all(name in types for name in names):
        return None
    x, weights, y = (types[name] for name in names)
    if node.op_type in _CONVOLUTIONS:
        visited = x if node.op_type == "ConvTranspose" else y
        return visited.size * math.prod(weights.shape[1:])
    return y.size * x.shape[0 if node.attributes.get("transA") else -1]
