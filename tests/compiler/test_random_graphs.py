from hypothesis import given
from hypothesis import strategies as st

from calrt_async.compiler.passes import OPTIMISATIONS
from tests.support.differential import assert_same, seeds
from tests.support.models import run_compiled, run_onnxruntime
from tests.support.random_graphs import RandomGraph

SHAPES = [(1, 3, 7, 6), (2, 16, 8, 9), (2, 8, 1, 5), (2, 5, 12), (3, 10)]


@given(seeds, st.sampled_from(SHAPES), st.sampled_from(OPTIMISATIONS))
def test_optimisations_never_change_the_answer(seed, shape, optimisation):
    graph = RandomGraph(seed, shape, length=8)
    model, feed = graph.model(), {"x": graph.input}
    expected = run_onnxruntime(model, feed)
    for disable in ((), (optimisation,), OPTIMISATIONS):
        assert_same(run_compiled(model, feed, disable=disable), expected, 1e-3)
