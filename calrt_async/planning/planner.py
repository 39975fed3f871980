"""Makes a segment's plans: by walking it for the first shapes of a kind, and by replay afterwards.

The walk runs on open sizes, and its tape is kept as a *template*. Another shape whose sizes meet
the template's conditions gets its plan from that, in about a tenth of the time. Whichever shape a
template was recorded for, it gives the plan that a walk for the present one would.
"""

import logging
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from calrt_async.compiler.draft import Scope
from calrt_async.compiler.failures import Blame
from calrt_async.compiler.stages import Segment
from calrt_async.compiler.weights import Weight
from calrt_async.core.collector import collecting_seldom
from calrt_async.core.open_sizes import open_size
from calrt_async.core.tape import Later, Replay, Tape
from calrt_async.core.tensors import TensorType
from calrt_async.errors import InputError, Interrupted
from calrt_async.planning.kernel_set import KernelSet
from calrt_async.planning.open_arrays import MAX_ITEMS, OpenArray, array_of
from calrt_async.planning.plan import Plan
from calrt_async.planning.plan_walk import Groundwork, PlanWalk

log = logging.getLogger(__name__)

MAX_TEMPLATES = 32
"""For each segment."""

_LEAST_OPEN = 2  # Sizes of 0 and 1 change what operators mean, and allow much simpler plans.

Pattern = tuple[tuple[np.dtype, tuple[int, ...], Hashable], ...]
"""For each input its dtype, shape and value, where variable `k` stands as `~k`."""


class Planner:
    def __init__(
        self, segment: Segment, scope: Scope, constants: Mapping[str, Weight], kernels: KernelSet
    ) -> None:
        self._ground, self._keyed = (
            Groundwork(segment, scope, constants, kernels),
            set(segment.keyed),
        )
        declared = map(scope.shape, segment.inputs)  # They tell which sizes are worth leaving open.
        self._fixed_axes = [
            {axis for axis, n in enumerate(shape or ()) if isinstance(n, int)} for shape in declared
        ]
        self._templates: list[tuple[Pattern, Replay]] = []
        """The most recently used is first. The list is replaced, and never changed."""
        self._lock = threading.Lock()

    def plan(
        self, inputs: Sequence[np.ndarray], blame: Blame, checkpoint: Callable[[], None]
    ) -> Plan:
        """Only the values of the inputs that the segment is keyed by are read."""
        pattern, variables = self._pattern_of(inputs)
        with np.errstate(all="ignore"):
            for template in self._templates:
                if template[0] == pattern and (plan := template[1].run(variables)):
                    self._keep(template)
                    return plan
            try:
                return self._record(pattern, variables, PlanWalk(self._ground, blame, checkpoint))
            except Interrupted:
                raise
            except Exception as error:
                obstacle = str(error)
            plan = self._walk_exactly(inputs, blame, checkpoint)  # It names a real fault better.
        log.warning("a plan could not be kept for other shapes: %r", obstacle)
        return plan

    def _pattern_of(self, inputs: Sequence[np.ndarray]) -> tuple[Pattern, list[Any]]:
        """Inputs that have one size along one axis, such as a length, share a variable."""
        variables: list[Any] = []
        shared: dict[tuple[int, int], int] = {}
        pattern = []
        for index, x in enumerate(inputs):
            if x.dtype.hasobject:
                name = self._ground.segment.inputs[index]
                raise InputError(f"{name!r} holds strings or objects, where numbers were expected")
            if index in self._keyed:
                pattern.append((x.dtype, x.shape, _value_pattern(x, variables)))
                continue
            shape, fixed = list(x.shape), self._fixed_axes[index]
            for axis, size in enumerate(x.shape):
                if size >= _LEAST_OPEN and axis not in fixed:
                    if (axis, size) not in shared:
                        shared[axis, size] = ~len(variables)
                        variables.append(size)
                    shape[axis] = shared[axis, size]
            pattern.append((x.dtype, tuple(shape), None))
        return tuple(pattern), variables

    def _walk_exactly(
        self, inputs: Sequence[np.ndarray], blame: Blame, checkpoint: Callable[[], None]
    ) -> Plan:
        types = [
            TensorType(x.dtype, x.shape, np.array(x) if index in self._keyed else None)
            for index, x in enumerate(inputs)
        ]
        return PlanWalk(self._ground, blame, checkpoint).plan(types)

    @collecting_seldom()
    def _record(self, pattern: Pattern, variables: list[Any], walk: PlanWalk) -> Plan:
        tape = Tape(variables)
        result = walk.plan([_open_type(tape, *each) for each in pattern])
        self._keep((pattern, tape.finish(result)))
        return tape.values[result.slot] if isinstance(result, Later) else result

    def _keep(self, template: tuple[Pattern, Replay]) -> None:
        if self._templates and self._templates[0] is template:
            return
        with self._lock:
            others = [other for other in self._templates if other is not template]
            self._templates = [template, *others][:MAX_TEMPLATES]


def _value_pattern(x: np.ndarray, variables: list[Any]) -> Hashable:
    """A few integers one by one, each as a factor and its variable; other arrays as a whole."""
    if x.size > MAX_ITEMS or (x.size and x.dtype.kind not in "iub"):
        variables.append(np.array(x))
        return ~(len(variables) - 1)
    items: list[tuple[int, int | None]] = []
    for number in x.ravel().tolist():
        if abs(number) < _LEAST_OPEN:
            items.append((number, None))
        else:
            items.append((1 if number > 0 else -1, ~len(variables)))
            variables.append(abs(number))
    return tuple(items)


def _open_type(tape: Tape, dtype: np.dtype, shape: tuple[int, ...], value: Any) -> TensorType:
    def size(variable: int) -> Any:
        return open_size(Later(tape, ~variable), _LEAST_OPEN)

    if isinstance(value, tuple):
        items = [n if variable is None else n * size(variable) for n, variable in value]
        value = array_of(np.array(items, object).reshape(shape), dtype)
    elif value is not None:
        value = OpenArray(dtype, shape, Later(tape, ~value))
    return TensorType(dtype, tuple([n if n >= 0 else size(n) for n in shape]), value)
