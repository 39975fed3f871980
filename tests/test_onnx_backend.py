"""ONNX's backend interface, and through it the node tests that ship with the onnx package."""

import dataclasses
import re
import warnings
from collections import defaultdict

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.backend.test.loader import load_model_tests

from calrt_async import onnx_backend
from calrt_async.errors import InputError, UnsupportedError
from tests.support.closeness import Tolerance, assert_close
from tests.support.models import parse_model

EXCLUDED = {
    r"test_training_dropout(_default)?(_mask)?": "random dropout is for training, and is refused",
    r"test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "counts a window's overhang, which ONNX Runtime does not; refused as ambiguous"
    ),
    r"test_logsoftmax_small_log_probability_.*_expanded(_ver18)?": (
        "spells out log(sum(exp)), which cannot reach the expected precision; "
        "ONNX's reference evaluator fails it too"
    ),
}
"""Cases that must fail. One that passes, or a pattern that matches nothing, is reported."""

SHARDS = 8
DIFFERENCE = parse_model("g (float[2] a, float[2] b) => (float[2] y) { y = Sub(a, b) }")
A, B = np.float32([5, 7]), np.float32([1, 2])


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(action="ignore"):
        return load_model_tests(kind="node")


def as_arrays(value):
    if isinstance(value, list | tuple):
        return [as_arrays(item) for item in value]
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    if value is None:
        return None
    array = np.asarray(value)
    return array.astype(object) if array.dtype.kind == "U" else array


def failure(case):
    # These expect the zeros and ones of one particular generator, so only their types can agree.
    atol = 1 if "bernoulli" in case.name else case.atol
    tolerance = Tolerance(case.rtol, atol, covers_narrow_types=True)
    try:
        prepared = onnx_backend.prepare(case.model)
        for inputs, expected in case.data_sets:
            assert_close(prepared.run(as_arrays(inputs)), as_arrays(expected), tolerance)
    except Exception as error:
        return error
    return None


@pytest.mark.parametrize("shard", range(SHARDS))
def test_node_cases(cases, shard):
    assert cases[shard::SHARDS]
    problems = defaultdict(list)
    for case in cases[shard::SHARDS]:
        excluded = any(re.fullmatch(pattern, case.name) for pattern in EXCLUDED)
        error = failure(case)
        if excluded and error is None:
            problems["passes, so its exclusion is stale"].append(case.name)
        elif error is not None and not excluded:
            problems[repr(error)].append(case.name)
    assert not problems, "\n".join(f"{names}: {reason}" for reason, names in problems.items())


def with_open_axes(case):
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    for value in (*model.graph.input, *model.graph.output):
        for axis in value.type.tensor_type.shape.dim:
            axis.Clear()
    return dataclasses.replace(case, model=model, data_sets=case.data_sets * 2)


@pytest.mark.parametrize("shard", range(SHARDS))
def test_node_cases_with_every_axis_open(cases, shard, monkeypatch):
    """No plan is cached, so the second run of each case has its plan from a template."""
    monkeypatch.setattr("calrt_async.engine.program.MAX_PLAN_BYTES", 0)
    # ONNX defines that operator by a function, which it can build only for a fixed kernel size.
    left_out = "|".join([*EXCLUDED, r"test_causal_conv_with_state(?!.*_expanded).*"])
    kept = [case for case in cases[shard::SHARDS] if not re.fullmatch(left_out, case.name)]
    errors = {case.name: failure(with_open_axes(case)) for case in kept}
    assert not {name: repr(error) for name, error in errors.items() if error}


@pytest.mark.parametrize("pattern", EXCLUDED)
def test_exclusion_still_names_a_case(cases, pattern):
    assert any(re.fullmatch(pattern, case.name) for case in cases)


@pytest.mark.parametrize("inputs", [[A, B], (A, B), {"b": B, "a": A}])
def test_inputs_by_position_or_name(inputs):
    outputs = onnx_backend.run_model(DIFFERENCE, inputs)
    assert outputs[0].tolist() == outputs["y"].tolist() == [4, 5]


def test_wrong_number_of_inputs():
    with pytest.raises(InputError, match="2 inputs, not 1"):
        onnx_backend.prepare(DIFFERENCE).run([A])


def test_run_node_skips_omitted_inputs_and_takes_an_opset():
    clip = helper.make_node("Clip", ["x", "", "high"], ["y"])
    assert onnx_backend.run_node(clip, [A, np.float32(6)])[0].tolist() == [5, 6]
    old = helper.make_node("Unsqueeze", ["x"], ["y"], axes=[0])
    assert onnx_backend.run_node(old, [A], opset_version=11)[0].shape == (1, 2)


def test_compatibility_and_devices():
    unknown = parse_model("g (float x) => (float y) { y = Unheard(x) }")
    assert onnx_backend.is_compatible(DIFFERENCE)
    assert not onnx_backend.is_compatible(unknown)
    assert onnx_backend.supports_device("CPU:0")
    with pytest.raises(UnsupportedError, match="CUDA"):
        onnx_backend.prepare(DIFFERENCE, "CUDA")
