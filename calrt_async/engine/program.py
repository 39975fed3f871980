"""A compiled model, and the cache of its plans."""

import contextlib
import copy
import logging
import threading
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Any

import attrs
import numpy as np

from calrt_async.compiler.draft import Draft, Scope
from calrt_async.compiler.failures import raise_for
from calrt_async.compiler.passes import OPTIMISATIONS, optimise
from calrt_async.compiler.stages import Segment, Staged, stage
from calrt_async.compiler.weights import gather_weights
from calrt_async.core.arguments import Precision, precision_of
from calrt_async.core.graph import Graph, Node
from calrt_async.core.limits import check_size
from calrt_async.core.tensors import TensorInfo, TensorType
from calrt_async.errors import CalrtError, InputError, ModelError, UnsupportedError
from calrt_async.kernels.team import load_runner
from calrt_async.ops.base import Operator
from calrt_async.ops.control import NoPlan
from calrt_async.ops.registry import OperatorRegistry
from calrt_async.planning.kernel_set import KernelSet
from calrt_async.planning.plan import NO_PLAN, Plan, StepInfo
from calrt_async.planning.planner import Planner

log = logging.getLogger(__name__)

MAX_PLANS = 512
MAX_PLAN_BYTES = 64 << 20
_TRIAL_EXTENT = 64
_COMPARED_BYTES = 1 << 20
_SAVE_AGAIN = (
    "ONNX Runtime laid this file out for one CPU. Load the original, or have it saved at the level "
    "ORT_ENABLE_EXTENDED"
)
_WAYS_OUT = (
    "Write a custom operator and pass it as Runtime(operators=[...]) (docs/custom-operators.md), "
    "or install the ONNX Runtime plugin (examples/calrt-onnxruntime) and load the model with "
    'device="onnxruntime"'
)


@attrs.frozen(eq=False)
class Footprint:
    arena_bytes: int
    outputs: tuple[TensorType, ...]
    steps: Sequence[StepInfo]


def compile_graph(
    graph: Graph,
    *,
    operators: OperatorRegistry | None = None,
    disable: Collection[str] = (),
    precision: Precision = "float32",
    weights: np.ndarray | None = None,
) -> "Program":
    """Fold, fuse, pack and compile kernels. One error lists all that is unsupported.

    `weights` is an aligned copy of the program's packed weights, to keep in place of its own.
    """
    if unknown := sorted(set(disable) - set(OPTIMISATIONS)):
        raise InputError(f"unknown optimisations {unknown}; there are {', '.join(OPTIMISATIONS)}")
    with contextlib.ExitStack() as closing:
        created = _create_operators(graph, operators or OperatorRegistry(), closing)
        draft = Draft.of(graph, created.__getitem__, Scope())
        optimise(draft, disable, precision_of(precision))
        program = Program(draft, weights)
        program.rehearse()
        program.closing = closing.pop_all()
    return program


def _create_operators(
    graph: Graph, registry: OperatorRegistry, closing: contextlib.ExitStack
) -> dict[Node, Operator]:
    constants = dict(graph.constants)
    created: dict[Node, Operator] = {}
    refusals: dict[str, None] = {}
    for node in graph.walk():
        for body in node.subgraphs.values():
            constants.update(body.constants)
        try:
            op = created[node] = registry.create(node)
            closing.callback(op.close)
            if type(op).optimize is not Operator.optimize:
                # Copies, as the operator may keep them and the file may change.
                given = [np.array(constants[n]) if n in constants else None for n in node.inputs]
                created[node] = op.optimize(*given)
                if created[node] is not op:
                    closing.callback(created[node].close)
        except UnsupportedError as error:
            known = registry.implements(node.domain, node.op_type, node.opset)
            name = f"{node.domain}.{node.op_type}".lstrip(".")
            refusals[f"{name} ({error})" if known else f"{name} (opset {node.opset})"] = None
        except Exception as error:
            raise_for(node, error, ModelError)
    if refusals:
        is_blocked = any(name.startswith("com.microsoft.nchwc.") for name in refusals)
        advice = _SAVE_AGAIN if is_blocked else _WAYS_OUT
        raise UnsupportedError(f"unsupported operators: {', '.join(refusals)}. {advice}")
    return created


class Program:
    """A compiled graph: immutable apart from its bounded plan cache, and shared by threads."""

    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]

    def __init__(self, draft: Draft, weights: np.ndarray | None = None) -> None:
        scope, staged = draft.scope, stage(draft)
        self._kernels = KernelSet(staged.segments(), scope)
        self.weights, self.constants = gather_weights(scope, draft.reads())
        """Every constant that kernels read, packed in one flat uint8 array."""
        if weights is not None:
            self._adopt(weights)
        self.closing = contextlib.ExitStack()
        # The draft is kept for sessions, but must not keep the model's file mapped.
        scope.packed.clear()
        scope.constants = {name: _stand_in(x) for name, x in self.constants.items()}
        graph = attrs.evolve(draft.graph, nodes=(), constants={})
        self._arrange(attrs.evolve(draft, graph=graph), staged)

    def derive(self, draft: Draft) -> "Program":
        """The program of another draft that has the same scope, on the same weights."""
        derived = copy.copy(self)
        derived._arrange(draft, stage(draft))
        return derived

    def _arrange(self, draft: Draft, staged: Staged) -> None:
        self.draft, self.staged = draft, staged
        self.inputs, self.outputs = draft.graph.inputs, draft.graph.outputs
        self._planners = {
            s: Planner(s, draft.scope, self.constants, self._kernels) for s in staged.segments()
        }
        self._plans: OrderedDict[Hashable, Plan] = OrderedDict()
        self._plan_bytes = 0
        self._lock = threading.Lock()
        self.positions = {name: index for index, name in enumerate(staged.outputs)}

        stages = staged.stages
        self.sole_segment = (
            stages[0] if len(stages) == 1 and isinstance(stages[0], Segment) else None
        )
        """The whole model, if its shapes follow from those of its inputs."""
        sole = self.sole_segment
        self.direct_segment = sole if sole and sole.outputs == staged.outputs else None
        """The same, if its plan also writes every output, so that nothing is left to copy."""
        read = self.sole_segment.inputs if self.sole_segment else []
        self._read = None if read == staged.inputs else [*map(staged.inputs.index, read)]

    def _adopt(self, block: np.ndarray) -> None:
        # Rewrites and plans have constants' values built in, so no other bytes would be right.
        if block.size != self.weights.size:
            raise InputError(
                f"the weights have {block.size:,} bytes; this model's have {self.weights.size:,}"
            )
        for start in range(0, block.size, _COMPARED_BYTES):
            piece = slice(start, start + _COMPARED_BYTES)
            if not np.array_equal(block[piece], self.weights[piece]):
                raise InputError(
                    "the weights are damaged, or were packed for another model, CPU or release"
                )
        self.weights = block
        for x in self.constants.values():
            if x.value is not None and x.offset is not None:
                x.value = np.ndarray(x.shape, x.dtype, block, x.offset)

    def sole_inputs(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """Those of the model's inputs that `sole_segment` reads."""
        return inputs if self._read is None else [inputs[index] for index in self._read]

    def plan(
        self,
        segment: Segment,
        inputs: Sequence[np.ndarray],
        checkpoint: Callable[[], None] = lambda: None,
    ) -> Plan:
        """Raises `NoPlan` if these inputs need the segment's fallback."""
        key = plan_key(segment, inputs)
        plan = self._plans.get(key)
        if plan is None:
            plan = self._remember(key, self._planners[segment].plan(inputs, InputError, checkpoint))
        try:  # noqa: SIM105  (`suppress` would cost a tenth of a small request)
            self._plans.move_to_end(key)
        except KeyError:  # another thread has just evicted it
            pass
        if plan is NO_PLAN:
            raise NoPlan
        return plan

    def ready_plan(self, key: Hashable) -> Plan | None:
        return self._plans.get(key)

    def _remember(self, key: Hashable, plan: Plan) -> Plan:
        with self._lock:
            if self._plans.setdefault(key, plan) is plan:
                self._plan_bytes += plan.nbytes
            # A model with many cuts needs room for a plan for each.
            most = max(MAX_PLANS, 4 * len(self._planners))
            while len(self._plans) > most or (self._plan_bytes > MAX_PLAN_BYTES and self._plans):
                self._plan_bytes -= self._plans.popitem(last=False)[1].nbytes
        return plan

    def rehearse(self) -> None:
        """Plan once: that checks a model of fixed shapes, and leaves any other a template."""
        load_runner()
        first = next(iter(self.staged.stages), None)
        declared = {info.name: info for info in self.inputs}
        if not isinstance(first, Segment) or first.keyed:  # values cannot be guessed
            return
        infos = [declared[name] for name in first.inputs]
        if any(info.dtype is None or info.shape is None for info in infos):
            return
        is_fixed = all(isinstance(n, int) for i in infos for n in i.shape or ())
        try:
            samples = [sample(info) for info in infos]
            plan = self._planners[first].plan(samples, ModelError, lambda: None)
        except CalrtError as error:
            if is_fixed:
                raise
            log.info("the trial plan failed, so the first request plans afresh: %r", str(error))
        else:
            if is_fixed:
                self._remember(plan_key(first, samples), plan)

    def measure(self, inputs: Sequence[TensorType]) -> Footprint:
        """Plan for these inputs without running. Give `.value` for small integer inputs.

        Raises UnsupportedError if the shapes inside the model depend on its data.
        """
        types = {name: TensorType(x.dtype, x.shape) for name, x in self.constants.items()}
        types.update(zip(self.staged.inputs, inputs, strict=True))
        segment, footprint = self.sole_segment, Footprint(0, (), ())
        if self.staged.stages:
            if segment is None:
                raise NoPlan
            if unknown := [n for i in segment.keyed if types[n := segment.inputs[i]].value is None]:
                raise UnsupportedError(
                    f"the shapes inside this model depend on the value of {unknown}"
                )
            plan = self.plan(segment, [_checked_stand_in(types[name]) for name in segment.inputs])
            types.update(zip(segment.outputs, plan.outputs, strict=True))
            footprint = Footprint(plan.arena_bytes, (), plan.steps)
        outputs = [TensorType(types[name].dtype, types[name].shape) for name in self.staged.outputs]
        return attrs.evolve(footprint, outputs=tuple(outputs))

    def close(self) -> None:
        """Run the operators' clean-up stage."""
        self.closing.close()


def plan_key(segment: Segment, inputs: Sequence[np.ndarray]) -> Hashable:
    key: list[Any] = [segment]
    for x in inputs:
        key += (x.shape, x.dtype)
    for index in segment.keyed:
        key.append(inputs[index].tobytes())
    return tuple(key)


def sample(info: TensorInfo) -> np.ndarray:
    extents: Iterable[Any] = info.shape or ()
    shape = [
        n if isinstance(n, int) else _TRIAL_EXTENT if axis else 1 for axis, n in enumerate(extents)
    ]
    return _checked_stand_in(TensorType(np.dtype(info.dtype), tuple(shape)))


def _checked_stand_in(x: TensorType) -> np.ndarray:
    check_size(x.shape, x.dtype.itemsize)
    return _stand_in(x)


def _stand_in(x: TensorType) -> np.ndarray:
    """An array of this type that takes no memory."""
    if x.value is not None:
        return x.value
    return np.broadcast_to(np.zeros((), x.dtype), x.shape)
