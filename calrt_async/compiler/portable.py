"""What other backends and file formats can use of the compiler, without its kernels."""

from collections.abc import Sequence

import attrs
import numpy as np

from calrt_async.compiler.draft import Call, Draft, Scope
from calrt_async.compiler.failures import raise_for
from calrt_async.compiler.inference import infer, static_among, work_out
from calrt_async.compiler.passes import cleanup
from calrt_async.compiler.walk import Walk
from calrt_async.core.graph import Graph, Node
from calrt_async.core.tensors import TensorType
from calrt_async.errors import ModelError, UnsupportedError
from calrt_async.ops.base import Operator
from calrt_async.ops.control import If
from calrt_async.ops.registry import OperatorRegistry, is_built_in


class _LeftAlone(Operator):
    dynamic = True
    pure = False


def simplify(graph: Graph, operators: OperatorRegistry | None = None) -> Graph:
    """Fold constants, merge twins, and drop identities and dead nodes.

    The result holds only the model's own kinds of node, and is the same on every machine. Nodes
    that the registry lacks, or has custom operators for, are left as they are.
    """
    registry = operators or OperatorRegistry()

    def create(node: Node) -> Operator:
        cls = registry.find(node.domain, node.op_type, node.opset)
        try:
            return registry.create(node) if cls and is_built_in(cls) else _LeftAlone()
        except UnsupportedError:
            return _LeftAlone()
        except Exception as error:
            raise_for(node, error, ModelError)

    draft = Draft.of(graph, create, Scope())
    for rule in (cleanup.drop_identities, cleanup.fold_portably, cleanup.merge_twins):
        draft.rewrite(rule)
    # Subgraphs capture their constants from the outermost graph.
    constants = draft.scope.constants
    used = {name: constants[name] for name in draft.reads() if name in constants}
    return attrs.evolve(_as_graph(draft), constants=used)


def _as_graph(draft: Draft) -> Graph:
    scope, graph = draft.scope, draft.graph
    nodes = [_as_node(call) for call in draft.calls]
    for info, name in zip(graph.outputs, draft.outputs, strict=True):
        if name != info.name:
            nodes.append(Node("Identity", (name,), (info.name,), name=info.name))
    nodes = list({node.outputs: node for node in nodes}.values())  # an output may be listed twice
    names = {name for node in nodes for name in (*node.inputs, *node.outputs)}
    types = {name: scope.types[name] for name in sorted(names) if name in scope.types}
    return attrs.evolve(graph, nodes=tuple(nodes), constants={}, types=types)


def _as_node(call: Call) -> Node:
    bodies = {key: _as_graph(body) for key, body in call.bodies.items()}
    return attrs.evolve(
        call.node, inputs=tuple(call.inputs), attributes={**call.node.attributes, **bodies}
    )


def output_types(
    graph: Graph, inputs: Sequence[TensorType], operators: OperatorRegistry | None = None
) -> list[TensorType] | None:
    """The outputs' types for these inputs, or None if they depend on the data."""
    types = propagate_types(graph, inputs, operators)
    if any(info.name not in types for info in graph.outputs):
        return None
    return [types[info.name] for info in graph.outputs]


def propagate_types(
    graph: Graph, inputs: Sequence[TensorType], operators: OperatorRegistry | None = None
) -> dict[str, TensorType]:
    """The actual type of every value that follows from these input types, without running.

    Small values computed from shapes and constants have their `.value`. Values downstream of a
    dynamic operator, or of a shape that depends on data, are left out.
    """
    types = {info.name: x for info, x in zip(graph.inputs, inputs, strict=True)}
    draft = Draft.of(graph, lambda node: _LeftAlone(), Scope())  # operators are made when reached
    with np.errstate(all="ignore"):
        _TypeWalk(types, operators or OperatorRegistry()).enter(draft)
    return types


class _TypeWalk(Walk):
    def __init__(self, types: dict[str, TensorType], registry: OperatorRegistry) -> None:
        super().__init__(types)
        self._registry = registry

    def enter(self, draft: Draft) -> None:
        self.known.update((name, TensorType.of(x)) for name, x in draft.graph.constants.items())
        self.run(call for call in draft.calls if self._can_infer(call.node))

    def _can_infer(self, node: Node) -> bool:
        cls = self._registry.find(node.domain, node.op_type, node.opset)
        is_reached = all(map(self.known.__contains__, filter(None, node.inputs)))
        if cls is None or not is_reached or (cls.dynamic and cls is not If):
            return False
        static = static_among(cls, node.inputs)
        return not static or all(self.known[name].value is not None for name in static)

    def visit(self, call: Call) -> Sequence[TensorType]:
        op, inputs = self._registry.create(call.node), [*map(self.known.get, call.inputs)]
        try:
            return work_out(op, inputs, infer(op, inputs), always=False)
        finally:
            op.close()
