"""What planning, type propagation and the proof of row independence have in common."""

import numpy as np
import pytest

from calrt_async.compiler.draft import Draft, Scope
from calrt_async.compiler.portable import propagate_types
from calrt_async.compiler.walk import Walk
from calrt_async.core.graph import Graph, Node
from calrt_async.core.tensors import TensorInfo, TensorType
from calrt_async.errors import InputError, ModelError
from calrt_async.ops.base import Operator


def graph_of(*nodes, inputs=()):
    def infos(names):
        return tuple(TensorInfo(name, None, None) for name in names)

    return Graph(infos(inputs), infos(nodes[-1].outputs), nodes)


def branching(otherwise):
    """The graph `y = Neg(x) if c else otherwise`."""
    bodies = {
        "then_branch": graph_of(Node("Neg", ("x",), ("a",))),
        "else_branch": graph_of(otherwise),
    }
    return graph_of(Node("If", ("c",), ("y",), bodies), inputs=("c", "x"))


class Spelling(Walk):
    """Knows a value as the expression that makes it. Every operator has one output."""

    def visit(self, call):
        return [f"{call.node.op_type}({self.known[call.inputs[0]]})"]


def spell(graph, condition=True):
    walk = Spelling({"c": TensorType.of(np.array(condition)), "x": "x"}, InputError)
    walk.enter(Draft.of(graph, lambda node: Operator(), Scope()))
    return walk.known


@pytest.mark.parametrize(
    ("condition", "expected", "untaken"), [(True, "Neg(x)", "b"), (False, "Abs(x)", "a")]
)
def test_an_if_gives_the_results_of_the_one_branch_that_is_walked(condition, expected, untaken):
    known = spell(branching(Node("Abs", ("x",), ("b",))), condition)
    assert known["y"] == expected
    assert untaken not in known


def test_a_condition_of_several_elements_is_blamed_on_the_if():
    with pytest.raises(InputError, match=r"^If node 'y': the condition must be a tensor of one"):
        spell(branching(Node("Abs", ("x",), ("b",))), [True, False])


def test_a_missing_output_names_the_innermost_node_unless_it_is_omitted():
    with pytest.raises(InputError, match=r"^Abs node 'b': it gives only 1 outputs"):
        spell(branching(Node("Abs", ("x",), ("b", "more"))), False)
    assert spell(graph_of(Node("Abs", ("x",), ("b", "")))).keys() == {"c", "x", "b"}


def test_types_stop_at_an_if_until_its_condition_is_known():
    graph = branching(Node("NonZero", ("x",), ("b",)))
    x = TensorType(np.dtype(np.float32), (2, 3))
    assert "y" not in propagate_types(graph, [TensorType(np.dtype(bool), ()), x])
    assert "y" not in propagate_types(graph, [TensorType.of(np.array(False)), x])
    assert propagate_types(graph, [TensorType.of(np.array(True)), x])["y"].shape == (2, 3)
    with pytest.raises(ModelError, match="If node 'y'"):
        propagate_types(graph, [TensorType.of(np.array([True, True])), x])
