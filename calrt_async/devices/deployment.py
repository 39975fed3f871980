"""One model on one device."""

from __future__ import annotations

import logging
import threading
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from calrt_async.devices.buffers import staging
from calrt_async.devices.device_part import DevicePart
from calrt_async.devices.open_device import OpenDevice, logging_failure
from calrt_async.devices.output_checks import OutputChecker
from calrt_async.devices.placement import Placement
from calrt_async.devices.request import Need, Pausing, RunningRequest
from calrt_async.errors import CalrtError, ClosedError

if TYPE_CHECKING:
    from calrt_async.backend.types import DeviceTensor, LoadOptions
    from calrt_async.core.graph import ModelSource
    from calrt_async.core.steps import Carry, Step
    from calrt_async.core.tensors import TensorType
    from calrt_async.devices.fallback.split_model import SplitModel
    from calrt_async.devices.stepping import Reached, Stepping

log = logging.getLogger(__name__)

_MOST_BRIEFS_SKIPPED = 32
_MOST_VARIANTS = 4  # Each has its own weights. One more, with all initializers fed, takes the rest.


class Deployment:
    """Keeps the model's source, to configure it again after the device was reset or lost."""

    def __init__(
        self,
        device: OpenDevice,
        source: ModelSource,
        options: LoadOptions,
        *,
        strict: bool,
        for_host: frozenset[str],
    ) -> None:
        self.device = device
        self.source = source
        self.buffers: weakref.WeakSet[Any] = weakref.WeakSet()
        """Device buffers made for the model, which are released with it."""
        self.placement: Placement | None = None
        """Known from the first time that the model is configured."""
        self._options = options
        self._strict = strict
        self._for_host = for_host
        """The outputs of the nodes that `host_nodes` names."""
        self._may_split = bool(for_host) or device.hooks.refuse_nodes is not None
        self._outputs = OutputChecker(device.name, source.graph, options.operators)
        self._runner: DevicePart | SplitModel | None = None
        self._steppings: dict[Carry, Stepping] = {}
        self._occupant = self
        """What the device knows. A variant is released with its model, and is stuck with it."""
        self._arity = len(source.graph.inputs)
        self._variants: dict[frozenset[str], Deployment] = {}
        """For requests that feed initializers, by their names. The others keep them folded."""
        self._refusals = self._briefs_to_skip = 0
        self._closed = False
        self._lock = threading.Lock()

    @property
    def takes_steps(self) -> bool:
        """Whether its steps go to `calrt_step`, which those of a split model do not."""
        return self.device.hooks.step is not None and not self._may_split

    def configure(self) -> None:
        with self.device.in_use():
            self._ready()

    def infer_brief(self, inputs: Sequence[Any]) -> dict[str, Any] | None:
        """The outputs, if the backend gives them at once. The lock keeps a release away."""
        hook = self.device.hooks.infer_brief
        if hook is None or self._lock.locked() or len(inputs) > self._arity:
            return None
        if self._briefs_to_skip > 0:
            self._briefs_to_skip -= 1
            return None
        with self._lock:
            runner = self._runner
            if type(runner) is not DevicePart:
                return None
            try:
                results = hook(runner.configured, inputs)
                if results is not None:
                    self._refusals = 0
                    return self._outputs.check(results, inputs)
                # A backend that keeps refusing is asked ever more seldom. One refusal says little:
                # the first request of each shape gets one.
                self._briefs_to_skip = min(self._refusals, _MOST_BRIEFS_SKIPPED)
                self._refusals += 1
                return None
            except CalrtError:  # The request is run again by `infer`, which reports its error.
                log.debug("a brief request on %s failed", self.device.name, exc_info=True)
                return None

    def infer(self, request: RunningRequest) -> Pausing[dict[str, Any]]:
        inputs = request.inputs
        if len(inputs) > self._arity:
            return (yield from self._infer_overriding(request))
        results = yield from (self._runner or self._ready()).infer(request)
        return self._outputs.check(results, inputs)

    def infer_resident(
        self, request: RunningRequest, outputs: Sequence[DeviceTensor]
    ) -> Pausing[None]:
        runner = self._ready()
        if type(runner) is DevicePart and self.device.hooks.infer_resident is not None:
            yield from runner.infer(request, outputs)
            return
        request.inputs = staging.fetch(self.device, request.inputs)
        results = yield from self.infer(request)
        yield Need.WORKER
        staging.store(self.device, results, outputs)

    def step(self, request: RunningRequest, steps: Sequence[Step]) -> Pausing[list[Reached]]:
        """Run steps of sessions as one batch. `UnsupportedError` says that they do not merge."""
        carry, runner = steps[0].carry, self._runner or self._ready()
        if (stepping := self._steppings.get(carry)) is None:
            from calrt_async.devices.stepping import Stepping

            stepping = Stepping(self.device.name, self.source.graph, self._options.operators, carry)
            stepping = self._steppings.setdefault(carry, stepping)
        if type(runner) is DevicePart and self.takes_steps:
            return stepping.on_device(runner, request, steps)
        return stepping.on_host(self.infer, request, steps)

    def step_brief(self, steps: Sequence[Step]) -> list[Reached] | None:
        """The same as `infer_brief`, for a batch of steps."""
        stepping = self._steppings.get(steps[0].carry)
        if stepping is None or self._lock.locked():
            return None
        with self._lock:
            runner, hook = self._runner, self.device.hooks.step_brief
            if hook is None or type(runner) is not DevicePart:
                return None
            try:
                results = hook(runner.configured, steps)
                return None if results is None else stepping.checked(results, steps)
            except CalrtError:
                log.debug("brief steps on %s failed", self.device.name, exc_info=True)
                return None

    def output_types(self, inputs: Sequence[TensorType]) -> Sequence[TensorType] | None:
        with self.device.in_use(), self._lock:
            return self._ready_locked().output_types(inputs)

    def activation_bytes(self, inputs: Sequence[TensorType]) -> int | None:
        with self.device.in_use(), self._lock:
            runner = self._ready_locked()
            return runner.activation_bytes(inputs) if type(runner) is DevicePart else None

    def release(self) -> None:
        """Take the model off the device until its next request. None may be running."""
        with self._lock:
            runner, self._runner = self._runner, None
            if runner is not None:
                with logging_failure():
                    runner.release()
            self.device.deployments.discard(self)
            for variant in self._variants.values():
                variant.release()

    def close(self) -> None:
        """Release the model for good, with its buffers."""
        self._closed = True
        for buffer in list(self.buffers):
            with logging_failure():
                buffer.release()
        self.release()

    def _infer_overriding(self, request: RunningRequest) -> Pausing[dict[str, Any]]:
        *inputs, values = request.inputs
        names = [info.name for info in self.source.overridable]
        fed = {name: x for name, x in zip(names, values, strict=True) if x is not None}
        variant, defaults = self._variant(frozenset(fed)), self.source.graph.constants
        for info in variant.source.graph.inputs[self._arity :]:
            inputs.append(fed[info.name] if info.name in fed else defaults[info.name].copy())
        request.inputs = inputs
        return variant.infer(request)

    def _variant(self, names: frozenset[str]) -> Deployment:
        from calrt_async.devices.overrides import with_inputs

        with self._lock:
            self._ready_locked()
            if names not in self._variants and len(self._variants) >= _MOST_VARIANTS:
                names = frozenset(info.name for info in self.source.overridable)
            if names not in self._variants:
                options = self._options
                source = with_inputs(self.source, names, options.operators)
                self._variants[names] = Deployment(
                    self.device, source, options, strict=self._strict, for_host=self._for_host
                )
                self._variants[names]._occupant = self
            return self._variants[names]

    def _ready(self) -> DevicePart | SplitModel:
        with self._lock:
            return self._ready_locked()

    def _ready_locked(self) -> DevicePart | SplitModel:
        if self._closed:
            raise ClosedError(f"model {self.source.name!r} has been unloaded")
        if self._runner is None:
            self._runner = self._configure()
            self.device.deployments.add(self._occupant)
        return self._runner

    def _configure(self) -> DevicePart | SplitModel:
        if not self._may_split:
            self.placement = Placement(self.source.graph, self.device.name, self._options.operators)
            return DevicePart(self.device, self.source, self._options)
        from calrt_async.devices.fallback.split_model import SplitModel

        split = SplitModel(
            self.device, self.source, self._options, strict=self._strict, for_host=self._for_host
        )
        self.placement = split.placement
        return split
