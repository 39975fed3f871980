"""Carries tensors from a step's outputs to the next one's inputs, for one step or a batch."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from calrt_async.compiler.draft import Draft
from calrt_async.core.steps import Carry, Step
from calrt_async.core.tensors import TensorInfo
from calrt_async.engine.sessions.joins import Joins
from calrt_async.engine.sessions.merging import Axes, Batch, Merger
from calrt_async.engine.sessions.storage import Kept, Storage, along_first_axis
from calrt_async.errors import DeviceError, UnsupportedError

Result = tuple[list[Any], "Tensors"]
"""The outputs that a step returns, and the state that it reached."""


class Tensors:
    """A `State` of plain tensors."""

    __slots__ = ("carrier", "kept", "shapes")

    def __init__(self, carrier: "Carrier", kept: Mapping[str, Kept]) -> None:
        self.carrier, self.kept = carrier, kept
        self.shapes = tuple([x.array.shape for x in kept.values()])

    def read(self, name: str) -> np.ndarray:
        return self.kept[name].array

    def batch_key(self, inputs: Mapping[str, Any]) -> Hashable | None:
        key = self.carrier.carry.key_of(inputs, inputs)
        return None if key is None else (key, self.shapes)

    def prefix(self, positions: int) -> "Tensors | None":
        return None


class Carrier:
    """For one graph, which is run between `gather` and `scatter`."""

    def __init__(
        self,
        carry: Carry,
        storage: Storage,
        inputs: Sequence[TensorInfo],
        outputs: Sequence[TensorInfo],
        draft: Callable[[], Draft],
    ) -> None:
        """`draft` gives the graph as the proof for batching is to follow it."""
        self.carry, self.storage = carry, storage
        self._inputs, self._draft = inputs, draft
        self.names = [info.name for info in inputs]
        positions = {info.name: index for index, info in enumerate(outputs)}
        self._returned = [positions[name] for name in carry.returned]
        self._sources = {
            name: None if source is None else positions[source]
            for name, source in carry.sources.items()
            if source is None or source in positions
        }

    def values(self, step: Step) -> list[Any]:
        """A step's inputs in graph order, with the state's among them."""
        state, inputs = self.own_state(step), step.inputs
        return [inputs[name] if name in inputs else state.read(name) for name in self.names]

    def own_state(self, step: Step) -> Any:
        if step.state is not None and step.state.carrier.storage is not self.storage:
            raise DeviceError(
                "the session's state went with its device's memory, in a reset or a loss: "
                "reset the session"
            )
        return step.state

    def gather(self, steps: Sequence[Sequence[Any]], rows: int | None = None) -> Batch:
        """Join several steps' `values`, or raise `UnsupportedError`."""
        if len(steps) == 1:
            return Batch(steps[0])
        return self._merger.merge(steps, self._count_rows(steps[0]) if rows is None else rows)

    def gather_briefly(self, steps: Sequence[Sequence[Any]]) -> Batch | None:
        """`gather`, if it needs no new proof and has little to copy."""
        if len(steps) == 1:
            return Batch(steps[0])
        try:
            return self._merger.merge(steps, self._count_rows(steps[0]), briefly=True)
        except UnsupportedError:
            return None

    def scatter(self, steps: Sequence[Step], batch: Batch, outputs: Sequence[Any]) -> list[Result]:
        return [
            (returned, Tensors(self, kept)) for returned, kept in self.share(steps, batch, outputs)
        ]

    def share(
        self, steps: Sequence[Step], batch: Batch, outputs: Sequence[Any]
    ) -> list[tuple[list[Any], dict[str, Kept]]]:
        """What each step returns, and what it keeps."""
        kept: list[dict[str, Kept]] = [{} for _ in steps]
        for name, source in self._sources.items():
            if source is None or (self.carry.skips_blanks and outputs[source].shape[:1] == (0,)):
                tensors = [self._unchanged(step, name) for step in steps]
            else:
                tensors = self.storage.keep_each(batch.by_step(outputs, source))
            for own, tensor in zip(kept, tensors, strict=True):
                own[name] = tensor
        if len(steps) == 1:
            return [([outputs[index] for index in self._returned], kept[0])]
        returned: list[list[Any]] = [[] for _ in steps]
        for index in self._returned:
            for ys, y in zip(
                returned, along_first_axis(batch.by_step(outputs, index)), strict=True
            ):
                ys.append(y.copy())
        return [*zip(returned, kept, strict=True)]

    def _unchanged(self, step: Step, name: str) -> Kept:
        if name not in step.inputs and name in step.state.kept:
            return step.state.kept[name]
        return self.storage.keep_each(step.value(name)[None])[0]

    def _count_rows(self, values: Sequence[Any]) -> int:
        for name, axis in self.carry.batch_axes.items():
            return (*values[self.names.index(name)].shape, *[1] * (axis + 1))[axis]
        return 1

    @cached_property
    def _merger(self) -> Merger:
        axes = self.carry.batch_axes
        labels = {x.shape[axes[x.name]] for x in self._inputs if x.name in axes and x.shape}
        joins = Joins({i for i, name in enumerate(self.names) if name in self.carry.sources})
        return Merger(self._draft(), [self._guess_axes(x, labels) for x in self._inputs], joins)

    def _guess_axes(self, info: TensorInfo, labels: set[Any]) -> Axes:
        if info.name in self.carry.batch_axes:
            return (self.carry.batch_axes[info.name],)
        if info.shape is None:
            return 0, None
        dynamic = [axis for axis, size in enumerate(info.shape) if not isinstance(size, int)]
        named = [axis for axis in dynamic if info.shape[axis] and info.shape[axis] in labels]
        return *(named or dynamic), None
