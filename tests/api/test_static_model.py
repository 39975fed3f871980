"""Static memory, model info and quantization: the counterparts of ai_runtime_api.h."""

import mmap

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper

import calrt_async as calrt
from tests.support.models import node_model, run_onnxruntime
from tests.support.sample_models import convolution, quantized, ramp

SHAPE = (2, 4, 6, 6)


@pytest.fixture(scope="module")
def static():
    model = convolution()
    model.producer_name, model.model_version = "maker", 3
    helper.set_model_props(model, {"date": "2024-05-01"})
    with calrt.StaticModel(model, name="net", shapes={"x": SHAPE}) as static:
        yield static


def check_run(instance, x):
    instance.inputs["x"][...] = x
    instance.run()
    (expected,) = run_onnxruntime(convolution(), {"x": x})
    np.testing.assert_allclose(instance.outputs["y"], expected, rtol=1e-5, atol=1e-5, strict=True)


def test_info_describes_the_model(static):
    info = static.info
    assert (info.name, info.date, info.revision, info.producer) == (
        "net",
        "2024-05-01",
        "3",
        "maker",
    )
    assert (info.tool_version, info.api_version) == (calrt.__version__, 1)
    assert (info.node_count, info.parameter_bytes) == (6, 4 * (288 + 8 + 216) + 8 * 2)
    assert [x.shape for x in (*info.inputs, *info.outputs)] == [SHAPE, (2, 3)]
    assert info.activation_bytes == static.arena_bytes > 0
    assert static.parameters.nbytes >= 4 * (288 + 216)
    assert not static.parameters.flags.writeable


def test_a_loaded_model_knows_its_arena_only_for_fixed_shapes(static):
    fixed = convolution()
    fixed.graph.input[0].type.tensor_type.shape.dim[0].dim_value = SHAPE[0]
    with calrt.Runtime(threads=1) as runtime:
        assert runtime.load_sync(convolution()).info.activation_bytes is None
        assert runtime.load_sync(fixed).info.activation_bytes == static.arena_bytes


def test_it_runs_inside_the_callers_arena_and_nowhere_beyond(static):
    size = static.arena_bytes
    with mmap.mmap(-1, size + 8192) as memory:
        memory.write(b"\xff" * len(memory))
        with memoryview(memory)[4096 : 4096 + size] as arena, static.bind(arena) as instance:
            assert instance.arena.nbytes == size
            check_run(instance, ramp(*SHAPE))
        assert memory[:4096] == memory[4096 + size :] == b"\xff" * 4096
        assert memory[4096 : 4096 + size] != b"\xff" * size


def test_an_arena_holds_nothing_between_runs(static):
    arena = static.new_arena()
    with static.bind(arena) as first, static.bind(arena) as second, static.bind() as own:
        for step, instance in enumerate([first, second, own, first]):
            arena.fill(0xFF)
            check_run(instance, ramp(*SHAPE) + step)


def test_a_bad_arena_is_refused(static):
    size = static.arena_bytes
    pages = np.frombuffer(mmap.mmap(-1, 2 * size), np.uint8)
    cases = [
        (pages[: size - 1], f"needs {size:,}"),
        (pages[4:], "aligned to 64"),
        (pages[::2], "contiguous"),
        (bytes(size), "read-only"),
        (np.empty(size, object), "Python objects"),
        ([0] * size, "buffer"),
    ]
    for arena, message in cases:
        with pytest.raises(calrt.InputError, match=message):
            static.bind(arena)


@pytest.mark.parametrize("shapes", [None, {"x": (1, 4, 6)}, {"z": SHAPE}, {"x": (-1, 4, 6, 6)}])
def test_shapes_must_fix_the_inputs(shapes):
    with pytest.raises(calrt.InputError):
        calrt.StaticModel(convolution(), shapes=shapes)


def test_shapes_that_depend_on_data_are_unsupported():
    with pytest.raises(calrt.UnsupportedError):
        calrt.StaticModel(node_model("NonZero", {"x": ramp(3)}))


def test_closing_a_model_closes_its_instances():
    with calrt.StaticModel(convolution(), shapes={"x": SHAPE}) as static:
        instance = static.bind()
    for use in (instance.run, static.bind):
        with pytest.raises(calrt.ClosedError):
            use()


@given(st.lists(st.integers(-600, 600), min_size=6, max_size=6))
def test_quantize_and_dequantize_agree_with_onnxruntime(eighths):
    real = np.float32(eighths).reshape(2, 3) / 8
    constants = {"s": np.float32([0.25, 0.5, 1]), "z": np.int8([0, -3, 5])}
    parameters = calrt.Quantization((0.25, 0.5, 1.0), (0, -3, 5), axis=1)
    tensor = calrt.TensorInfo("y", np.dtype(np.int8), (2, 3), parameters)
    for convert, op_type in ((calrt.quantize, "Quantize"), (calrt.dequantize, "Dequantize")):
        oracle = node_model(f"{op_type}Linear", {"x": real}, constants=constants)
        (expected,) = run_onnxruntime(oracle, {"x": real})
        np.testing.assert_array_equal(convert(real, tensor), expected, strict=True)
        real = expected


def test_real_numbers_go_through_a_quantized_model():
    with calrt.StaticModel(quantized()) as static, static.bind() as instance:
        (x,), (y,) = static.info.inputs, static.info.outputs
        instance.inputs["x"][...] = calrt.quantize([[1, -2, 3], [0, 4, 1e30]], x)
        instance.run()
        assert calrt.dequantize(instance.outputs["y"], y).tolist() == [[1, -2, 3], [0, 4, 64]]

    plain = calrt.TensorInfo("plain", np.dtype(np.float32), ())
    for values, tensor in (([np.nan], x), (["a"], x), ([1, 2], y), (1, plain)):
        with pytest.raises(calrt.InputError, match=repr(tensor.name)):
            calrt.quantize(values, tensor)
