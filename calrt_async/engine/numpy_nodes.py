"""Finds the nodes of a program that no kernel computes, by planning it and running nothing."""

from collections.abc import Iterator

import attrs
import numpy as np

from calrt_async.compiler.draft import Call
from calrt_async.compiler.internal_ops import KernelOnly
from calrt_async.compiler.stages import Segment, Staged
from calrt_async.core.dtypes import FLOAT32
from calrt_async.core.graph import Node
from calrt_async.core.tensors import TensorInfo, TensorType
from calrt_async.engine.program import Program, sample
from calrt_async.errors import CalrtError
from calrt_async.planning.lowering.lookup import LOWERINGS
from calrt_async.planning.plan import NumpyStep, Plan


def find_numpy_nodes(program: Program) -> list[Node]:
    """Open sizes, and values that decide shapes, are guessed."""
    return list(dict.fromkeys(_Survey(program).stages(program.staged)))


class _Survey:
    def __init__(self, program: Program) -> None:
        self._program, self._shape_derived = program, program.draft.shape_derived()
        self._planned: dict[str, TensorType] = {}

    def stages(self, staged: Staged) -> Iterator[Node]:
        for stage in staged.stages:
            if isinstance(stage, Segment):
                yield from self._segment(stage)
            elif stage.bodies:
                for body in stage.bodies.values():
                    yield from self.stages(body)
            else:
                yield stage.call.node

    def _segment(self, segment: Segment) -> Iterator[Node]:
        calls = segment.calls
        if plan := self._plan(self._program, segment):
            yield from _numpy_steps(plan)
            calls = [call for call in calls if call.bodies]  # a plan takes only one branch
        for call in calls:
            yield from self._call(call, segment)

    def _call(self, call: Call, segment: Segment) -> Iterator[Node]:
        """One call by itself, for which guesses need not fit the rest of the model."""
        for body in call.bodies.values():
            for inner in body.calls:
                yield from self._call(inner, segment)
        first = call.outputs[0]
        if call.bodies or first in self._shape_derived or first in segment.needed:
            return
        draft = self._program.draft
        given = [name for name in dict.fromkeys(call.reads) if not draft.scope.is_fixed(name)]
        graph = attrs.evolve(draft.graph, inputs=tuple(map(self._declared, given)))
        outputs = [name for name in call.outputs if name]
        alone = self._program.derive(
            attrs.evolve(draft, graph=graph, calls=[call], outputs=outputs)
        )
        if alone.sole_segment and (plan := self._plan(alone, alone.sole_segment)):
            yield from _numpy_steps(plan)
        elif not (isinstance(call.op, KernelOnly) or type(call.op) in LOWERINGS):
            yield call.node

    def _plan(self, program: Program, segment: Segment) -> Plan | None:
        """None if the guesses do not fit."""
        try:
            inputs = [sample(self._declared(name)) for name in segment.inputs]
            for index in segment.keyed:
                inputs[index] = np.broadcast_to(np.ones((), (x := inputs[index]).dtype), x.shape)
            plan = program.plan(segment, inputs)
        except CalrtError:
            return None
        self._planned.update(zip(segment.outputs, plan.outputs, strict=True))
        return plan

    def _declared(self, name: str) -> TensorInfo:
        if name in self._planned:
            return TensorInfo(name, self._planned[name].dtype, self._planned[name].shape)
        scope = self._program.draft.scope
        dtype, shape = scope.dtype(name), scope.shape(name)
        return TensorInfo(
            name, FLOAT32 if dtype is None else dtype, (None,) if shape is None else shape
        )


def _numpy_steps(plan: Plan) -> list[Node]:
    return [plan.nodes[step.first] for step in plan.schedule if isinstance(step, NumpyStep)]
