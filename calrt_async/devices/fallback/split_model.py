"""Running a model of which the host takes the nodes that were named, or that a device refuses."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import attrs
import numpy as np

from calrt_async.backend.types import LoadOptions, Request
from calrt_async.compiler.portable import output_types
from calrt_async.core.graph import Graph, ModelSource, Node
from calrt_async.core.tensors import TensorType
from calrt_async.devices.device_part import DevicePart
from calrt_async.devices.fallback.handover import configure_part, prepare
from calrt_async.devices.fallback.host_nodes import find_again
from calrt_async.devices.fallback.partition import Part, count_crossings, partition
from calrt_async.devices.open_device import OpenDevice
from calrt_async.devices.output_checks import OutputChecker
from calrt_async.devices.placement import Placement
from calrt_async.devices.request import Need, Pausing, RunningRequest
from calrt_async.engine.executor import Executor
from calrt_async.engine.pool import ExecutorPool
from calrt_async.engine.program import compile_graph
from calrt_async.errors import DeviceError, UnsupportedError
from calrt_async.ops.registry import OperatorRegistry

NAMED = "host_nodes names it"

_LISTED_REASONS = 12


class SplitModel:
    """A model configured as parts that run in turn on the device and on the host.

    With `strict`, a node that the device refuses is an `UnsupportedError` instead.
    """

    def __init__(
        self,
        device: OpenDevice,
        source: ModelSource,
        options: LoadOptions,
        *,
        strict: bool,
        for_host: frozenset[str],
    ) -> None:
        self._device = device
        self._operators = options.operators
        self._graph = graph = prepare(source.graph, options.operators)
        named = find_again(for_host, source.graph, graph) if for_host else set()
        refused, parts = _split(device, graph, named, options.operators)
        if strict and refused:
            raise UnsupportedError(_explain_refusals(device.name, refused))
        refused |= dict.fromkeys(named, NAMED)
        # Nodes are named for their accuracy, which a lower precision on the host would undo.
        host_options = attrs.evolve(options, precision="float32") if named else options
        self.placement = Placement(
            graph, device.name, options.operators, refused=refused, crossings=count_crossings(parts)
        )
        self._parts: list[_HostPart | DevicePart] = []
        self._checks: dict[DevicePart, OutputChecker] = {}
        with ExitStack() as undo:
            for part in parts:
                runner: _HostPart | DevicePart
                if part.on_host:
                    runner = _HostPart(part.graph, host_options)
                else:
                    runner = configure_part(device, source, part.graph, options, whole=not refused)
                    self._checks[runner] = OutputChecker(device.name, part.graph, options.operators)
                undo.callback(runner.release)
                self._parts.append(runner)
            self._release = undo.pop_all()
        self._computed = {info.name for part in parts for info in part.graph.outputs}
        self._last_reader = {info.name: part for part in self._parts for info in part.graph.inputs}
        for info in graph.outputs:
            self._last_reader.pop(info.name, None)

    def release(self) -> None:
        self._release.close()

    def infer(self, request: RunningRequest) -> Pausing[list[Any]]:
        values = {info.name: x for info, x in zip(self._graph.inputs, request.inputs, strict=True)}
        times = _Times()
        for part in self._parts:
            yield Need.WORKER
            request.seat.raise_if_cancelled()
            inputs = request.inputs = [values[info.name] for info in part.graph.inputs]
            if isinstance(part, DevicePart):
                # Checked now, or the next part would take a device's fault for the request's.
                results = self._checks[part].check((yield from part.infer(request)), inputs)
                for name, y in results.items():
                    values[name] = np.asarray(y, order="C") if isinstance(y, np.ndarray) else y
                times.take_from(request)
            else:
                names = (info.name for info in part.graph.outputs)
                values.update(zip(names, part.infer(request), strict=True))
            for info in part.graph.inputs:
                if self._last_reader.get(info.name) is part:
                    del values[info.name]
        times.give_to(request)
        return self._collect_outputs(values)

    def output_types(self, inputs: Sequence[TensorType]) -> list[TensorType] | None:
        return output_types(self._graph, inputs, self._operators)

    def _collect_outputs(self, values: Mapping[str, Any]) -> list[Any]:
        """The caller owns each output, so an input, a constant or a repeat is copied."""
        fresh = set(self._computed)
        outputs = []
        for name in (info.name for info in self._graph.outputs):
            value = values[name] if name in values else self._graph.constants[name]
            outputs.append(value if name in fresh else _copy(value))
            fresh.discard(name)
        return outputs


class _HostPart:
    def __init__(self, graph: Graph, options: LoadOptions) -> None:
        self.graph = graph
        self._program = program = compile_graph(
            graph, operators=options.operators, disable=options.disable, precision=options.precision
        )
        self._executors = ExecutorPool(lambda: Executor(program))

    def infer(self, request: Request) -> list[Any]:
        return self._executors.run(request.inputs, request.seat, on_step=request.on_step)

    def release(self) -> None:
        self._executors.close()
        self._program.close()


@attrs.define
class _Times:
    """Adds up the times that a backend reports, since it takes each part for a whole request."""

    transfer: float = 0.0
    modelled: float | None = None

    def take_from(self, request: Request) -> None:
        self.transfer += request.transfer_time
        if request.modelled_time is not None:
            self.modelled = (self.modelled or 0.0) + request.modelled_time
        request.transfer_time, request.modelled_time = 0.0, None

    def give_to(self, request: Request) -> None:
        request.transfer_time, request.modelled_time = self.transfer, self.modelled


def _split(
    device: OpenDevice, graph: Graph, named: set[Node], operators: OperatorRegistry
) -> tuple[dict[Node, str], list[Part]]:
    """What the backend refuses of the nodes that are not `named`, and the parts that follow."""
    if not named:
        refused = _ask_for_refusals(device, graph, operators)
        return refused, partition(graph, refused)
    # The backend did not choose these cuts, and may take a node only together with its neighbour.
    refused = {}
    while True:
        parts, before = partition(graph, named | refused.keys()), len(refused)
        for part in parts:
            if not part.on_host:
                refused |= _ask_for_refusals(device, part.graph, operators)
        if len(refused) == before:
            return refused, parts


def _ask_for_refusals(
    device: OpenDevice, graph: Graph, operators: OperatorRegistry
) -> dict[Node, str]:
    if device.hooks.refuse_nodes is None:
        return {}
    # A backend knows a standard operator by name, and would run it as the standard says.
    built_in = OperatorRegistry()
    answer = device.hooks.refuse_nodes(device.handle, graph) or {}
    if not isinstance(answer, Mapping) or not answer.keys() <= set(graph.nodes):
        raise DeviceError(
            f"{device.name}: calrt_refuse_nodes must map nodes of the given graph to reasons"
        )
    refused = {}
    for node in graph.nodes:
        if node in answer:
            refused[node] = str(answer[node])
        elif operators.is_custom(node) and built_in.implements(
            node.domain, node.op_type, node.opset
        ):
            refused[node] = "a custom operator replaces the standard one"
    return refused


def _explain_refusals(device: str, refused: Mapping[Node, str]) -> str:
    alike: dict[tuple[str, str], list[Node]] = defaultdict(list)
    for node, reason in refused.items():
        alike[node.op_type, reason].append(node)
    lines = [f"{device} refuses {len(refused)} of the nodes, and strict forbids host fallback:"]
    for (_, reason), (first, *others) in list(alike.items())[:_LISTED_REASONS]:
        more = f" and {len(others)} more" if others else ""
        lines.append(f"  {first.label}{more}: {reason}")
    if len(alike) > _LISTED_REASONS:
        lines.append("  ...; load without strict and read model.placement for the rest")
    return "\n".join(lines)


def _copy(value: Any) -> Any:
    if isinstance(value, list):
        return [element.copy() for element in value]
    return None if value is None else value.copy()
