"""Holding a backend's results against what the model declares."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy import ndarray

from calrt_async.core.tensors import Shape, TensorInfo, TensorType
from calrt_async.devices.input_checks import describe, fits
from calrt_async.errors import CalrtError, DeviceError, ModelError

if TYPE_CHECKING:
    from calrt_async.core.graph import Graph
    from calrt_async.ops.registry import OperatorRegistry

_LISTS = (list, tuple)


class OutputChecker:
    def __init__(self, device: str, graph: Graph, operators: OperatorRegistry) -> None:
        self._device = device
        self._graph = graph
        self._operators = operators
        self._outputs = [_Output(index, info) for index, info in enumerate(graph.outputs)]

    def check(self, results: Any, inputs: Sequence[Any]) -> dict[str, Any]:
        """The results by name, as writable arrays that share no memory with an input."""
        if not isinstance(results, _LISTS) or len(results) != len(self._outputs):
            got = len(results) if isinstance(results, _LISTS) else type(results).__name__
            raise DeviceError(
                f"{self._device} returned {got} in place of a list of {len(self._outputs)} outputs"
            )
        named: dict[str, Any] = {}
        for each in self._outputs:
            y = results[each.index]
            if type(y) is ndarray and y.dtype is each.dtype and y.shape == each.last_shape:
                named[each.name] = _owned(y, inputs)
            elif type(y) is list and each.info.sequence and y and type(y[0]) is dict:
                named[each.name] = y  # A sequence has items of one kind, and maps hold no arrays.
            else:
                named[each.name] = self._examine(each, y, inputs)
        return named

    def _examine(self, output: _Output, y: Any, inputs: Sequence[Any]) -> Any:
        info = output.info
        untyped = info.dtype is None and info.shape is None
        if y is None and (info.optional or untyped):
            return None
        if isinstance(y, list) and (info.sequence or untyped):
            return [_owned(item, inputs) if isinstance(item, ndarray) else item for item in y]
        if info.sequence or not isinstance(y, np.ndarray | np.generic):
            raise self._error(info, type(y).__name__)
        y = np.asarray(y)
        if info.dtype is not None and y.dtype != info.dtype:
            raise self._dtype_error(info, y.dtype, inputs)
        if not output.misdeclared and not fits(y.shape, info.shape):
            if not self._graph_may_give(info.name, y.shape, inputs):
                raise self._error(info, f"shape {list(y.shape)}")
            output.misdeclared = True
        output.last_shape = y.shape
        return _owned(y, inputs)

    def _graph_may_give(self, name: str, shape: Shape, inputs: Sequence[Any]) -> bool:
        """Whether the declaration is what is wrong, as it is in a good many real exports."""
        try:
            actual = self._actual_type(name, inputs)
        except CalrtError:
            return False
        return actual is None or actual.shape == shape

    def _dtype_error(self, info: TensorInfo, got: np.dtype, inputs: Sequence[Any]) -> CalrtError:
        """The reader has refused a wrong declaration, unless it could not infer the dtype."""
        with contextlib.suppress(CalrtError):
            actual = self._actual_type(info.name, inputs)
            known = actual or self._inferred_type(info.name)
            if known is None or known.dtype == got:
                return ModelError(
                    f"output {info.name!r} is declared as {info.dtype}, but the graph gives {got}"
                )
        return self._error(info, str(got))

    def _inferred_type(self, name: str) -> TensorInfo | None:
        """None after a custom operator, of which the reader knew only what the file declares."""
        is_guessed = any(map(self._operators.is_custom, self._graph.walk()))
        return None if is_guessed else self._graph.types.get(name)

    def _actual_type(self, name: str, inputs: Sequence[Any]) -> TensorType | None:
        """What follows from the graph itself, if anything does."""
        from calrt_async.compiler.portable import propagate_types

        if not all(isinstance(x, np.ndarray) for x in inputs):
            return None
        types = [TensorType.of(x) for x in inputs]
        return propagate_types(self._graph, types, self._operators).get(name)

    def _error(self, info: TensorInfo, got: str) -> DeviceError:
        return DeviceError(
            f"{self._device} returned {got} for output {info.name!r}; expected {describe(info)}"
        )


class _Output:
    __slots__ = ("dtype", "index", "info", "last_shape", "misdeclared", "name")

    def __init__(self, index: int, info: TensorInfo) -> None:
        self.index = index
        self.info = info
        self.name = info.name
        self.dtype = info.dtype
        self.last_shape: Shape | None = None
        self.misdeclared = False


def _owned(y: np.ndarray, inputs: Sequence[Any]) -> np.ndarray:
    if not y.flags.writeable:
        return y.copy()
    for x in inputs:
        if type(x) is list:
            y = _owned(y, x)
        elif x is y or (y.base is not None and x is not None and np.may_share_memory(x, y)):
            return y.copy()
    return y
