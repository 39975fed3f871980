"""Takes some of a draft's calls out, as a draft of their own."""

from collections.abc import Iterable, Sequence

import attrs

from calrt_async.compiler.draft import Call, Draft, Scope
from calrt_async.core.tensors import TensorInfo
from calrt_async.ops.shapes import ShapeReader


def excerpt(
    draft: Draft, calls: list[Call], results: list[str], infos: Sequence[TensorInfo] | None = None
) -> Draft:
    """Its inputs are what the calls read but do not make. `infos` declares the results."""
    scope, declared = draft.scope, {info.name: info for info in draft.graph.inputs}

    def untyped(name: str) -> TensorInfo:
        return TensorInfo(name, scope.dtype(name), None)

    inputs = [declared.get(name) or untyped(name) for name in inputs_of(calls, results, scope)]
    outputs = map(untyped, results) if infos is None else infos
    graph = attrs.evolve(draft.graph, inputs=tuple(inputs), outputs=tuple(outputs))
    return Draft(graph, scope, calls, results)


def needed_for(calls: Sequence[Call], names: Iterable[str], *, shapes: bool = True) -> list[Call]:
    """Without `shapes`, the search ends at a call that reads only a shape."""
    live, kept = set(names), []
    for call in reversed(calls):
        if not live.isdisjoint(call.outputs) and (shapes or not isinstance(call.op, ShapeReader)):
            live.update(call.reads)
            kept.append(call)
    return kept[::-1]


def inputs_of(calls: Sequence[Call], results: Sequence[str], scope: Scope) -> list[str]:
    made = {name for call in calls for name in call.outputs}
    reads = dict.fromkeys([*(name for call in calls for name in call.reads), *results])
    return [name for name in reads if name not in made and not scope.is_fixed(name)]
