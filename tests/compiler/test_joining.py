"""Products of one value become one, with the bits and the bytes that they had apart."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from onnx import helper

from calrt_async.compiler.passes import joining
from tests.support.closeness import assert_close
from tests.support.engine import compile_model, random, run_guarded
from tests.support.models import parse_model, run_onnxruntime
from tests.support.narrow import contrib_model, quantized

F = np.float32
WIDTHS = {"q": 128, "k": 64, "v": 64}
STEPS = {
    "bias": "Add({x}, {n}_bias)",
    "bias first": "Add({n}_bias, {x})",
    "scale": "Mul({x}, {n}_scale)",
}


def model_of(lines, depth=24, opset=21, **constants):
    """`lines` make q, k and v from x."""
    for seed, (n, width) in enumerate(WIDTHS.items()):
        constants.setdefault(f"{n}_w", random(depth, width, seed=seed))
        constants.setdefault(f"{n}_bias", random(width, seed=seed))
        constants.setdefault(f"{n}_scale", F(0.3 + seed))
    text = (
        f"g (float[2,S,{depth}] x) => (float[2,S,256] y) {{ {lines} y = Concat<axis=2>(v, q, k) }}"
    )
    return parse_model(text, opset=opset, **{n: x for n, x in constants.items() if n in text})


def projections(*chains, product="{n}0 = MatMul(x, {n}_w)"):
    lines = []
    for n, chain in zip(WIDTHS, chains, strict=True):
        lines.append(product.format(n=n))
        for i, step in enumerate(chain):
            lines.append(f"{n}{i + 1} = " + STEPS.get(step, step).format(x=f"{n}{i}", n=n))
        lines.append(f"{n} = Identity({n}{len(chain)})")
    return "\n".join(lines)


def steps_of(model, depth=24, oracle=run_onnxruntime):
    """The kinds but copies, once the answer has been checked."""
    feed, program = {"x": random(2, 5, depth)}, compile_model(model)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(joining, "join_products", lambda draft: None)
        apart = compile_model(model)
    outputs, kinds = run_guarded(program, feed)
    for y, before, want in zip(
        outputs, run_guarded(apart, feed)[0], oracle(model, feed), strict=True
    ):
        assert_close(y, want)
        assert_array_equal(y.view(np.int32), before.view(np.int32))
    assert program.weights.nbytes <= apart.weights.nbytes + 2 * 4 * 256  # scalars, now by column
    return [kind for kind in kinds if kind != "copy"]


@settings(max_examples=12)
@given(st.lists(st.sampled_from([[], ["bias"], ["bias first", "scale"]]), min_size=3, max_size=3))
def test_each_may_have_a_bias_and_a_scale_or_none(chains):
    assert steps_of(model_of(projections(*chains))) == ["matmul"]


def test_a_missing_bias_leaves_a_negative_zero_alone():
    model = model_of(projections(["scale", "bias"], ["scale"], ["scale"]), k_scale=F(-0.0))
    assert steps_of(model) == ["matmul"]


def test_narrow_weights():
    weights = {
        f"{n}_w": random(1024, width, seed=i).astype(ml_dtypes.bfloat16).astype(F)
        for i, (n, width) in enumerate(WIDTHS.items())
    }
    assert steps_of(model_of(projections(*[["bias"]] * 3), 1024, **weights), 1024) == ["matmul"]


def test_blocks_of_codes():
    matrices, nodes, constants = [quantized(64, n) for n in (64, 128)], [], {}
    for i, w in enumerate(matrices):
        nodes.append(node := w.product("x", f"p{i}"))
        node.input[1:3] = f"codes{i}", f"scales{i}"
        constants |= {f"{name}{i}": x for name, x in w.constants.items()}
    nodes.append(helper.make_node("Concat", ["p1", "p0"], ["y"], axis=2))
    model = contrib_model(nodes, {"x": random(2, 5, 64)}, ["y"], constants)
    whole = np.hstack([w.weights for w in matrices[::-1]])
    assert steps_of(model, 64, lambda _, feed: [feed["x"] @ whole]) == ["matmul"]


@pytest.mark.parametrize("by_column", [False, True])
def test_dynamic_quantization(by_column):
    product = """{n}_sums = MatMulInteger(codes, {n}_w, zero, {n}_zero)
        {n}_step = Mul(step, {n}_scale)  {n}0 = Cast<to=1>({n}_sums)"""
    scaled, constants = "Mul({x}, {n}_step)", {}
    for seed, (n, width) in enumerate(WIDTHS.items()):
        shape = (width,) * by_column
        constants[f"{n}_w"] = random(24, width, dtype=np.uint8, seed=seed)
        constants[f"{n}_zero"] = random(*shape, dtype=np.uint8, seed=seed) // 4 + np.uint8(64)
        constants[f"{n}_scale"] = random(*shape, seed=seed) / F(100)
    lines = projections([scaled, "bias"], [scaled], [scaled, "bias"], product=product)
    model = model_of(f"codes, step, zero = DynamicQuantizeLinear(x) {lines}", **constants)
    assert steps_of(model) == ["reduce", "elementwise", "elementwise", "matmul"]


@pytest.mark.parametrize(
    ("chains", "products"),
    [
        ((["Relu({x})"], [], []), 3),
        ((["Sub({x}, q_bias)"], ["Sub(k_bias, {x})"], ["Sub({x}, v_bias)"]), 2),
        (([], [], ["Add({x}, k)"]), 3),
    ],
)
def test_an_epilogue_never_becomes_a_pass_of_its_own(chains, products):
    kinds = steps_of(model_of(projections(*chains)))
    assert set(kinds) == {"matmul"}
    assert len(kinds) <= products


@pytest.mark.parametrize(("again", "products"), [("q", 4), ("qkv", 2)])
def test_shared_weights_are_held_once(again, products):
    later = " ".join(f"{n}_again = MatMul(z, {n}_w)" for n in again)
    lines = projections([], [], []).replace("q = Identity(q0)", "")
    ends = ", ".join(f"{n}_again" for n in again)
    lines += f""" z = Softmax(x) {later} all = Concat<axis=2>(q0, {ends})
        q = Slice(all, first, last, axis)"""
    bounds = {"first": np.array([64]), "last": np.array([192]), "axis": np.array([2])}
    assert steps_of(model_of(lines, **bounds)).count("matmul") == products
