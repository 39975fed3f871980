"""Tensors and weights that the caller lends to a static model."""

import gc
import mmap
import tracemalloc

import numpy as np
import pytest

import calrt_async as calrt
from calrt_async.backend import aligned_bytes
from tests.support.models import parse_model

RNG = np.random.default_rng(0)
W = RNG.normal(size=(4, 4)).astype(np.float32)
A, B = RNG.normal(size=(2, 3, 4)).astype(np.float32)


def two_way(w=W, order=(3, 1, 0, 2)):
    """Its constants are packed, read by a kernel, and read by numpy."""
    return parse_model(
        """g (float[3,4] a, float[3,4] b) => (float[3,4] y, float[3,4] z) {
            h = MatMul(a, w)
            g = Gather<axis=1>(h, order)
            y = CumSum(g, axis)
            z = Sub(a, b)
        }""",
        w=w,
        order=np.int64(order),
        axis=np.array(1),
    )


def assert_right(y, z):
    np.testing.assert_allclose(y, (A @ W)[:, [3, 1, 0, 2]].cumsum(1), atol=1e-5)
    np.testing.assert_array_equal(z, A - B)


def aligned_copy(data, offset=0):
    block = aligned_bytes(data.size + offset)[offset:]
    block[:] = data
    return block


@pytest.fixture(scope="module")
def static():
    with calrt.StaticModel(two_way()) as static:
        yield static


def test_an_index_finds_what_a_name_does(static):
    instance = static.bind()
    instance.inputs[0][...], instance.inputs[np.int32(1)][...] = A, B
    instance.run()
    assert_right(instance.outputs[0], instance.outputs[-1])
    assert instance.outputs[1] is instance.outputs["z"] and list(instance.inputs) == ["a", "b"]
    for key in (2, -3, "c", True):
        with pytest.raises(KeyError):
            instance.inputs[key]


def test_the_callers_tensors_are_used_in_place(static):
    memory = aligned_bytes(static.arena_bytes + 2 * A.nbytes)
    a, z = memory[static.arena_bytes :].view(np.float32).reshape(2, 3, 4)
    b = np.frombuffer(B.tobytes(), np.float32).reshape(3, 4)  # read-only
    instance = static.bind(memory, inputs=[a, b], outputs={1: z})
    a[...] = A
    instance.run()
    assert_right(instance.outputs["y"], z)
    assert instance.inputs["a"] is a


def test_an_output_that_is_an_input_a_constant_or_listed_twice():
    model = parse_model("g (float[3,4] a) => (y, float[3,4] a, k, y) { y = Neg(a) }", k=B)
    results = dict(zip("yak", np.zeros((3, 3, 4), np.float32), strict=True))
    with calrt.StaticModel(model) as static:
        instance = static.bind(inputs=[A], outputs=results)
        instance.run()
        np.testing.assert_array_equal([instance.outputs[i] for i in range(4)], [-A, A, B, -A])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"inputs": {"a": A.astype(np.float64)}}, r"input 'a' must be float32 \[3, 4\]"),
        ({"inputs": {"a": A.astype(">f4")}}, "must be float32"),
        ({"inputs": {"a": A[:2]}}, "must be float32"),
        ({"inputs": {"a": np.asfortranarray(A)}}, "C-contiguous"),
        ({"inputs": {"a": aligned_bytes(49)[1:].view(np.float32).reshape(3, 4)}}, "aligned"),
        ({"inputs": {"a": A.tolist()}}, "numpy array"),
        ({"inputs": {"c": A}}, "no input 'c'"),
        ({"inputs": {"a": A, 0: B}}, "twice"),
        ({"inputs": [A]}, "1 arrays"),
        ({"inputs": A}, "mapping or a list"),
        ({"outputs": {2: A}}, "no output 2"),
        ({"outputs": {"y": np.frombuffer(bytes(48), np.float32).reshape(3, 4)}}, "read-only"),
        ({"outputs": [A, A]}, "output 'y' overlaps output 'z'"),
        ({"inputs": {"b": A}, "outputs": {"y": A}}, "output 'y' overlaps input 'b'"),
    ],
)
def test_a_tensor_that_does_not_fit_is_refused(static, arguments, message):
    with pytest.raises(calrt.InputError, match=message):
        static.bind(**arguments)


def test_the_arena_overlaps_nothing(static):
    weights = aligned_copy(static.parameters)
    arena = static.new_arena()
    inside = arena[: A.nbytes].view(np.float32).reshape(3, 4)
    with calrt.StaticModel(two_way(), weights=weights) as lent:
        for arguments in ({"inputs": {0: inside}}, {"outputs": {0: inside}}):
            with pytest.raises(calrt.InputError, match="overlaps"):
                lent.bind(arena, **arguments)
        with pytest.raises(calrt.InputError, match="the arena overlaps the weights"):
            lent.bind(weights)


def test_weights_are_read_from_a_mapped_file_which_closing_lets_go(static, tmp_path):
    static.parameters.tofile(tmp_path / "weights")
    with (
        (tmp_path / "weights").open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as pages,
        calrt.StaticModel(two_way(), weights=pages) as lent,
    ):
        instance = lent.bind(inputs=[A, B])
        instance.run()
        assert np.shares_memory(lent.parameters, np.frombuffer(pages, np.uint8))
    assert_right(*instance.outputs.values())


def test_lent_weights_replace_the_private_ones():
    table = RNG.normal(size=(512, 512)).astype(np.float32)
    model = parse_model(
        "g (float[1,512] x) => (y) { h = MatMul(x, w)  y = Add(h, k) }", w=table, k=-table
    )
    with calrt.StaticModel(model) as first:
        tracemalloc.start()
        try:
            with calrt.StaticModel(model, weights=first.parameters):
                gc.collect()
                held, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert held < table.nbytes / 2


def test_other_weights_are_refused(static):
    good = static.parameters
    cases = [
        (aligned_copy(good[:-1]), "bytes"),
        (aligned_copy(good, 8), "aligned"),
        ("w", "buffer"),
    ]
    for other in (two_way(w=-W), two_way(order=(0, 1, 2, 2))):
        with calrt.StaticModel(other) as packed:
            cases.append((packed.parameters, "another model"))
    for weights, message in cases:
        with pytest.raises(calrt.InputError, match=message):
            calrt.StaticModel(two_way(), weights=weights)
