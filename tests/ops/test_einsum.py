import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from calrt_async.core.tensors import TensorType
from calrt_async.engine.program import compile_graph
from calrt_async.errors import ModelError
from calrt_async.formats.onnx_reader import read_onnx
from calrt_async.ops.registry import OperatorRegistry
from tests.support.differential import assert_node_agrees, normal, positional_model, run_outputs

SIZES = {"a": 2, "b": 3, "c": 1, "d": 4, "E": 5}


def assert_matches_numpy(equation, *operands):
    expected = [np.asarray(np.einsum(equation, *operands))]
    assert_node_agrees("Einsum", *operands, equation=equation, oracle=lambda *_: expected)


@given(terms=st.lists(st.text(list(SIZES), max_size=4), min_size=1, max_size=3), data=st.data())
def test_random_equations(terms, data):
    operands = [normal(*map(SIZES.get, term), seed=seed) for seed, term in enumerate(terms)]
    labels = data.draw(st.permutations(sorted(set("".join(terms)))))
    output = "".join(labels[: data.draw(st.integers(0, len(labels)))])
    assert_matches_numpy(f"{','.join(terms)}->{output}", *operands)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("bqc, bchw -> bqhw", [(2, 3, 4), (2, 4, 5, 6)]),
        ("bnhd,hde->bne", [(2, 3, 4, 5), (4, 5, 6)]),
        ("bhwc,hkc->bhwk", [(2, 3, 4, 5), (3, 6, 5)]),
        ("i,j->ij", [(3,), (4,)]),
        ("...ij,...jk->...ik", [(2, 1, 3, 4), (5, 4, 2)]),
        ("ij,jk->ik", [(3, 1), (4, 2)]),
        ("ij,ij->", [(1, 4), (4, 1)]),
        ("ij,jk->ik", [(3, 0), (0, 2)]),
        ("b...a", [(2, 3, 4)]),
        ("bA,Ac", [(2, 3), (3, 4)]),
    ],
)
def test_equations_of_real_models_and_broadcasting(equation, shapes):
    assert_matches_numpy(equation, *(normal(*shape, seed=n) for n, shape in enumerate(shapes)))


@pytest.mark.parametrize("equation", ["ij", "ij,jk->z", "ij,jk->ii", "i,jk", "i.j,jk", "ij,ik->j"])
def test_bad_equations(equation):
    with pytest.raises(ModelError):
        run_outputs("Einsum", normal(2, 3), normal(3, 4), equation=equation)


def test_product_of_two_tensors_runs_as_a_kernel():
    model, feed = positional_model(
        "Einsum", [normal(2, 3, 4), normal(2, 5, 4)], equation="bqd,bkd->bqk"
    )
    program = compile_graph(read_onnx(model, implements=OperatorRegistry().implements).graph)
    steps = program.measure([TensorType(x.dtype, x.shape) for x in feed.values()]).steps
    assert "matmul" in {step.kind for step in steps}
