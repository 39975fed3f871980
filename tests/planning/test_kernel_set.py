"""A load compiles all that its requests can need, and no more than that."""

import os
import subprocess
import sys
from pathlib import Path

import attrs
import numpy as np
import pytest

import calrt_async
from calrt_async.ops.base import Operator, operator
from calrt_async.ops.registry import OperatorRegistry
from tests.support.closeness import assert_close
from tests.support.engine import compile_model, random, run_guarded
from tests.support.models import parse_model, run_onnxruntime

# Broadcasts that change with the shapes, a branch and a loop on data, and attention at any length.
MODEL = """g (float[N,L,8] x, float[A,B,C] other, int64 trips) => (float[N,L,8] y) {
    a = Mul(x, other)  k = Transpose <perm = [0,2,1]> (a)  q = Slice(a, zero, one, one)
    d = MatMul(q, k)  w = Softmax(d)  o = MatMul(w, a)  b = Add(a, o)
    top = ReduceMax <keepdims = 0> (b)  high = Greater(top, limit)
    c = If (high) <then_branch = t () => (float[N,L,8] r) { r = Tanh(b) },
                   else_branch = e () => (float[N,L,8] s) { m = ReduceMean(b, one)  s = Sub(b, m) }>
    y = Loop (trips, , c) <body = l (int64 i, bool go, float[N,L,8] v)
        => (bool again, float[N,L,8] next) { again = Identity(go)  next = Sigmoid(v) }> }"""


def serve_after_a_cold_load():
    def compiled():
        return sorted(Path(os.environ["CALRT_CACHE_DIR"]).rglob("*.o"))

    model = parse_model(MODEL, zero=[0], one=[1], limit=np.float32(1))
    with calrt_async.Runtime(threads=1) as runtime:
        loaded, at_load = runtime.load_sync(model), compiled()
        for n, length in [(1, 1), (3, 1), (1, 5), (2, 64), (1, 40_000)]:
            for other in [(1, 1, 1), (n, 1, 8), (1, length, 1), (n, length, 8)]:
                for size, trips in [(1e-3, 0), (1, 2)]:
                    x = size * random(n, length, 8)
                    feed = {"x": x, "other": random(*other, seed=1), "trips": np.array(trips)}
                    got = loaded.infer_sync(feed)["y"]
                    np.testing.assert_allclose(got, run_onnxruntime(model, feed)[0], atol=1e-3)
    assert at_load and compiled() == at_load


def test_no_shape_branch_or_loop_compiles_after_a_load_with_an_empty_cache(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "tests.planning.test_kernel_set"],
        env=os.environ | {"CALRT_CACHE_DIR": str(tmp_path)},
        cwd=Path(__file__).parents[2],
        check=True,
    )


@pytest.mark.parametrize("other", [(3, 8, 5, 6), (1, 8, 5, 6), (2, 1, 1, 1), (4, 2, 8, 5, 1)])
@pytest.mark.parametrize(("channels", "pixels"), [(8, (5, 6)), (1, (5, 6)), (8, (1, 1))])
def test_one_kernel_finishes_a_product_however_its_operands_broadcast(other, channels, pixels):
    axes = ",".join("ABCDE"[: len(other)])
    model = parse_model(
        f"""g (float[N,8,H,W] x, float[{axes}] other) => (float[{axes}] y) {{
            a = Conv(x, w)  b = Mul(a, gain)  y = Add(b, other) }}""",
        w=random(channels, 8, 1, 1),
        gain=random(8, 1, 1),
    )
    model.graph.output[0].type.tensor_type.ClearField("shape")
    feed = {"x": random(1, 8, *pixels), "other": random(*other)}
    assert_close(run_guarded(compile_model(model), feed)[0], run_onnxruntime(model, feed))


def test_shape_arithmetic_gets_no_kernels():
    def kernels(body):
        text = f"g (float[N,4] x) => (float[A,B] y) {{ {body} }}"
        program = compile_model(parse_model(text, zero=[0], any=[-1]))
        return set(program._planners[program.sole_segment]._ground.kernels)

    assert kernels("y = Transpose(x)") == kernels(
        """s = Shape(x)  n = Gather(s, zero)  f = Cast <to = 1> (n)  r = Sqrt(f)
        k = Cast <to = 7> (r)  shape = Concat <axis = 0> (k, any)  y = Reshape(x, shape)"""
    )


def test_a_kernel_that_an_undeclared_dtype_calls_for_is_compiled_with_a_warning(planning_warnings):
    @operator("Bytes", domain="my")
    @attrs.frozen
    class Bytes(Operator):
        def compute(self, x):
            return x.astype(np.int8)

    model = parse_model("g (float[N] x) => (float[N] y) { b = my.Bytes(x)  y = Cast <to = 1> (b) }")
    model.opset_import.add(domain="my", version=1)
    x = 9 * random(20)
    (y,), _ = run_guarded(compile_model(model, operators=OperatorRegistry([Bytes])), {"x": x})
    assert_close(y, np.trunc(x))
    assert "declare the dtype" in planning_warnings.pop()


if __name__ == "__main__":
    serve_after_a_cold_load()
