"""Runs models on the engine alone, and shows which steps they took."""

import numpy as np
from hypothesis import strategies as st

from calrt_async.engine.executor import Executor
from calrt_async.engine.program import compile_graph
from calrt_async.errors import InputError
from calrt_async.formats.onnx_reader import read_onnx
from calrt_async.kernels import table
from calrt_async.kernels.team import Seat
from calrt_async.ops.registry import OperatorRegistry

# Around the widths of vectors, tiles and panels on every target.
SIZES = st.sampled_from([1, 2, 3, 5, 6, 7, 8, 13, 16, 17, 31, 33, 64, 65, 70, 129])
SIZES_OR_EMPTY = st.one_of(SIZES, SIZES, SIZES, st.just(0))


def random(*shape, dtype=np.float32, seed=0):
    """Equal shapes give equal values, so operands of one shape each need their own seed."""
    rng = np.random.default_rng([seed, *shape])
    if np.dtype(dtype).kind in "iu":
        bounds = np.iinfo(dtype)
        return rng.integers(bounds.min, bounds.max, shape, dtype, endpoint=True)
    return np.asarray(rng.standard_normal(shape)).astype(dtype)


def compile_model(model, **options):
    return compile_graph(
        read_onnx(model, implements=OperatorRegistry().implements).graph, **options
    )


def run_traced(model, feed, **options):
    """The outputs, and the kind of each step.

    Arena and scratch memory start as NaN between guards, so stale reads and stray writes show.
    """
    return run_guarded(compile_model(model, **options), feed)


def run_guarded(program, feed, seat=None, fill=0xFF):
    kinds = []
    inputs = [np.asarray(feed[info.name], order="C") for info in program.inputs]
    memory, seat = _GuardedMemory(fill), seat or Seat()
    seat._state[table.SCRATCH] = memory.allocate(table.SCRATCH_BYTES).ctypes.data
    outputs = Executor(program, memory=memory).run(
        inputs, seat, on_work=lambda work: kinds.extend(step.kind for step in work.steps)
    )
    assert all((guard == fill).all() for guard in memory.guards), "a kernel left its buffer"
    return outputs, kinds


def run_native(model, feed, **options):
    """The only output, which kernels must have computed unless there was nothing to compute."""
    (y,), kinds = run_traced(model, feed, **options)
    assert "numpy" not in kinds or not all(np.size(x) for x in feed.values())
    return y


def assert_plan_is_as_if_walked(program, inputs):
    """Whichever shapes came first, the plan for these inputs must be the one that a walk gives."""
    segment = program.sole_segment
    inputs, planner = program.sole_inputs(inputs), program._planners[segment]
    kept, templates = program.plan(segment, inputs), planner._templates
    planner._templates = []
    walked = planner.plan(inputs, InputError, lambda: None)
    planner._templates = templates
    np.testing.assert_array_equal(kept.table, walked.table)
    np.testing.assert_array_equal(kept.literals, walked.literals)
    assert (kept.arena_bytes, kept.steps) == (walked.arena_bytes, walked.steps)
    assert [y.shape for y in kept.outputs] == [y.shape for y in walked.outputs]


class _GuardedMemory:
    def __init__(self, fill):
        self.guards, self._fill = [], fill

    def allocate(self, nbytes):
        raw = np.full(nbytes + 1024, self._fill, np.uint8)
        start = 256 + -raw.ctypes.data % 64
        self.guards += raw[:start], raw[start + nbytes :]
        return raw[start : start + nbytes]

    def free(self, block):
        pass
