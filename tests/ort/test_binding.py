import numpy as np
import pytest

from calrt_async import UnsupportedError, ort
from tests.support.both_engines import (
    PAIR,
    X,
    assert_same_handler_catches,
    assert_same_result,
    model_bytes,
)

QUESTIONS = """shape data_type element_type device_name has_value is_tensor is_tensor_sequence
    is_sparse_tensor tensor_size_in_bytes numpy"""


@pytest.mark.parametrize("dtype", ["float32", "float16", "float64", "int8", "uint64", "bool"])
def test_a_value_shares_its_array(dtype):
    def call(engine):
        x = np.zeros((2, 3), dtype)
        value = engine.OrtValue.ortvalue_from_numpy(x, "cpu", 0)
        value.update_inplace(np.ones_like(x))
        answers = [getattr(value, question)() for question in QUESTIONS.split()]
        return x, answers, value.data_ptr() == x.ctypes.data

    assert_same_result(call)


def test_values_in_and_out():
    split = model_bytes("g (float[2,2] x) => (seq(float[?,2]) y) { y = SplitToSequence(x) }")

    def call(engine):
        feed = {"x": engine.OrtValue.ortvalue_from_numpy(X)}
        session = engine.InferenceSession(PAIR)
        values = session.run_with_ort_values(["z", "y"], feed)
        (parts,) = engine.InferenceSession(split).run_with_ort_values(None, feed)
        kind = parts.is_tensor(), parts.is_tensor_sequence(), parts.data_type()
        return session.run(None, feed), [value.numpy() for value in values], kind

    assert_same_result(call)


def test_a_binding_reads_and_writes_the_callers_memory_at_each_run():
    def call(engine):
        session, x, z, seen = engine.InferenceSession(PAIR), X.copy(), np.empty_like(X), []
        binding = session.io_binding()
        binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
        binding.bind_output("z", "cpu", 0, 1, z.shape, z.ctypes.data)
        binding.bind_output("y")
        for _ in range(2):
            session.run_with_iobinding(binding)
            seen += [z.copy(), binding.copy_outputs_to_cpu(), binding.get_outputs()[1].shape()]
            x += 1
        return seen

    assert_same_result(call)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda engine, binding: binding.clear_binding_outputs(),
        lambda engine, binding: binding.clear_binding_inputs(),
        lambda engine, binding: binding.bind_cpu_input("q", X),
        lambda engine, binding: binding.bind_output("q"),
        lambda engine, binding: binding.bind_output("y", buffer_ptr=X.ctypes.data),
        lambda engine, binding: binding.bind_ortvalue_output(
            "y", engine.OrtValue.ortvalue_from_shape_and_type([3, 2], np.float32)
        ),
    ],
)
def test_mistakes_in_a_binding(mistake):
    def call(engine):
        session = engine.InferenceSession(PAIR)
        binding = session.io_binding()
        binding.bind_cpu_input("x", X)
        binding.bind_output("y")
        mistake(engine, binding)
        session.run_with_iobinding(binding)

    assert_same_handler_catches(call)


def test_a_value_cannot_lie_on_a_gpu():
    assert_same_handler_catches(lambda engine: engine.OrtValue.ortvalue_from_numpy(X, "cuda"))
    with pytest.raises(UnsupportedError, match="cuda"):
        ort.InferenceSession(PAIR).io_binding().bind_output("y", "cuda")
