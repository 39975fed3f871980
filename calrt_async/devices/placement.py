"""Where each node of a model runs, why, and how much arithmetic it holds."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, overload

import attrs
import numpy as np

from calrt_async.core.tensors import Shape, TensorInfo, TensorType
from calrt_async.errors import InputError, ModelError, UnsupportedError

if TYPE_CHECKING:
    from calrt_async.core.graph import Graph, Node
    from calrt_async.ops.registry import OperatorRegistry

HOST = "host"

_MOST_TELLING_VALUES = 64  # an integer input up to this size may decide shapes or a branch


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
        values: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        self._graph = graph
        self._device = device
        self._operators = operators
        self._refused = refused or {}
        self._shapes = shapes or {}
        self._values = values or {}
        self.crossings = len(graph.inputs) + len(graph.outputs) if crossings is None else crossings
        """How many tensors pass between host and device in one request."""

    def for_shapes(self, shapes: Mapping[str, Sequence[int]]) -> Placement:
        """The same placement, with MACs counted for inputs of these shapes."""
        inputs = {info.name: info for info in self._graph.inputs}
        for name, shape in shapes.items():
            if name not in inputs:
                raise InputError(f"the model has no input {name!r}; it has {list(inputs)}")
            _check_fits(inputs[name], shape)
        return self._resized(shapes, {})

    def _resized(
        self, shapes: Mapping[str, Sequence[int]], values: Mapping[str, np.ndarray]
    ) -> Placement:
        return Placement(
            self._graph,
            self._device,
            self._operators,
            refused=self._refused,
            crossings=self.crossings,
            shapes=shapes,
            values=values,
        )

    @property
    def device_share(self) -> float | None:
        """The fraction of MACs that run on the device.

        For a model that is split with the host, it is None if some are unknown or all are 0.
        """
        if len(self._refused) in (0, len(self)):
            return 0.0 if self._refused else 1.0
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
        from calrt_async.devices.macs import MacCounter

        declared = {**self._graph.types, **{x.name: x for x in self._graph.inputs}}
        counter = MacCounter(self._propagate(), declared, self._operators)
        return tuple(
            NodePlacement(
                name=node.name or next(iter(node.outputs), ""),
                op_type=node.op_type,
                outputs=node.outputs,
                device=HOST if node in self._refused else self._device,
                reason=self._refused.get(node, "the backend accepts it"),
                macs=counter.count(node),
            )
            for node in self._graph.nodes
        )

    def _propagate(self) -> Mapping[str, TensorType]:
        from calrt_async.compiler.portable import propagate_types

        known: dict[TensorInfo, TensorType] = {}
        for info in self._graph.inputs:
            shape = self._shapes.get(info.name, _one_sample(info))
            if shape is not None and info.dtype is not None and not info.sequence:
                known[info] = TensorType(info.dtype, tuple(shape), self._values.get(info.name))
        try:
            graph = attrs.evolve(self._graph, inputs=tuple(known))
            return propagate_types(graph, list(known.values()), self._operators)
        except (InputError, ModelError, UnsupportedError):
            if self._shapes:
                raise
            return {}  # a batch of one was only a guess, and the backend may have its own operators


def share_of_request(placement: Placement, feed: Mapping[str, Any]) -> float | None:
    """`device_share` for inputs that the model has run on, whose values may tell too."""
    arrays = {name: x for name, x in feed.items() if isinstance(x, np.ndarray)}
    values = {
        name: x
        for name, x in arrays.items()
        if x.dtype.kind in "biu" and x.size <= _MOST_TELLING_VALUES
    }
    try:
        return placement._resized(
            {name: x.shape for name, x in arrays.items()}, values
        ).device_share
    except (InputError, ModelError, UnsupportedError):  # the backend knows more than we do
        return None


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
