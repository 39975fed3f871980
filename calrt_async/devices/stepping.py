"""Steps of sessions on one device: the backend keeps the state if it can, and else the core."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import attrs

from calrt_async.compiler.row_independence.proof import draft_of
from calrt_async.devices.output_checks import OutputChecker
from calrt_async.devices.request import Need, Pausing, RunningRequest
from calrt_async.engine.sessions.carrier import Carrier
from calrt_async.engine.sessions.storage import Storage
from calrt_async.errors import DeviceError

if TYPE_CHECKING:
    from calrt_async.core.graph import Graph
    from calrt_async.core.steps import Carry, State, Step
    from calrt_async.devices.device_part import DevicePart
    from calrt_async.ops.registry import OperatorRegistry

Reached = tuple[dict[str, Any], "State"]


class Stepping:
    """For the sessions of one deployment that share a `Carry`."""

    def __init__(
        self, device: str, graph: Graph, operators: OperatorRegistry, carry: Carry
    ) -> None:
        self._device, self._carry = device, carry
        returned = tuple({x.name: x for x in graph.outputs if x.name in carry.returned}.values())
        self._checker = OutputChecker(device, attrs.evolve(graph, outputs=returned), operators)
        self._names = [info.name for info in graph.inputs]
        outputs = [*{info.name: info for info in graph.outputs}.values()]
        draft = partial(draft_of, attrs.evolve(graph, outputs=tuple(outputs)), operators)
        self._carrier = Carrier(carry, Storage(), graph.inputs, outputs, draft)

    def on_device(
        self, part: DevicePart, request: RunningRequest, steps: Sequence[Step]
    ) -> Pausing[list[Reached]]:
        return self.checked((yield from part.step(request, steps)), steps)

    def checked(self, results: Any, steps: Sequence[Step]) -> list[Reached]:
        if not isinstance(results, list | tuple) or len(results) != len(steps):
            raise DeviceError(f"{self._device}: calrt_step must give one result for each step")
        # None stands for inputs whose types are not at hand, and which no output can share.
        return [(self._checker.check(outputs, (None,)), state) for outputs, state in results]

    def on_host(
        self,
        infer: Callable[[RunningRequest], Pausing[dict[str, Any]]],
        request: RunningRequest,
        steps: Sequence[Step],
    ) -> Pausing[list[Reached]]:
        carrier = self._carrier
        batch = carrier.gather([*map(carrier.values, steps)])
        request.inputs = batch.inputs
        outputs = yield from infer(request)
        request.inputs = ()
        yield Need.WORKER
        return [
            (dict(zip(self._carry.returned, returned, strict=True)), state)
            for returned, state in carrier.scatter(steps, batch, [*outputs.values()])
        ]
