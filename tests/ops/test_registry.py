import dataclasses
import subprocess
import sys
from types import SimpleNamespace

import attrs
import numpy as np
import onnx
import pytest

import calrt_async as calrt
from calrt_async.backend import hookimpl
from calrt_async.core.graph import Node
from calrt_async.operators import Operator, OperatorInfo, TensorType, built_in, operator
from calrt_async.ops.registry import OperatorRegistry
from tests.support.models import parse_model

X = np.float32([-1, 2])


@operator("Scale", domain="test")
@attrs.frozen
class Scale(Operator):
    factor: float

    def compute(self, x: np.ndarray, offset: np.ndarray | None = None) -> np.ndarray:
        return x * self.factor + (0 if offset is None else offset)


def model_of(body, version=1, **constants):
    model = parse_model(f"g (float[N] x) => (float[M] y) {{ {body} }}", **constants)
    model.opset_import.append(onnx.helper.make_opsetid("test", version))
    return model


def infer(model, *operators, **options):
    with calrt.Runtime(operators=operators, **options) as runtime:
        return runtime.load_sync(model).infer_sync(X)["y"].tolist()


def test_a_custom_operator_runs_between_built_in_ones_for_its_runtime_only():
    model = model_of("a = Relu(x)  b = test.Scale<factor = 3.0>(a, x)  y = Neg(b)")
    assert infer(model, Scale) == [1, -8]
    with pytest.raises(calrt.UnsupportedError, match="Scale"):
        infer(model)


def test_a_plugin_offers_operators():
    plugin = SimpleNamespace(calrt_operators=hookimpl(lambda: [Scale]))
    assert infer(model_of("y = test.Scale<factor = 2.0>(x)"), plugins=[plugin]) == [-2, 4]


def test_an_overridden_compute_is_neither_fused_nor_folded_away():
    class Doubled(built_in("Relu")):
        def compute(self, x):
            return 2 * super().compute(x)

    body = "p = MatMul(x, w)  a = Relu(p)  b = Relu(c)  y = Add(a, b)"
    model = model_of(body, w=np.eye(2, dtype=np.float32), c=np.float32([10, 10]))
    assert infer(model, Doubled) == [20, 24]
    assert infer(model) == [10, 12]


def test_the_stages_run_in_order_and_planning_is_not_repeated():
    stages = []

    @operator("Shift", domain="test")
    @dataclasses.dataclass
    class Shift(Operator):
        def optimize(self, x, amount):
            stages.append(("optimize", x, amount.tolist()))
            return self

        def check(self, x, amount):
            stages.append(("check", x.shape))

        def infer_types(self, x, amount):
            stages.append("infer_types")
            return (TensorType(x.dtype, x.shape),)

        def compute(self, x, amount):
            stages.append("compute")
            return x + amount

        def close(self):
            stages.append("close")

    with calrt.Runtime(operators=[Shift]) as runtime:
        model = runtime.load_sync(model_of("y = test.Shift(x, c)", c=np.float32(5)))
        assert stages[0] == ("optimize", None, 5)
        stages.clear()
        assert [model.infer_sync(X)["y"].tolist() for _ in range(2)] == [[4, 7]] * 2
    assert stages == [("check", (2,)), "infer_types", "compute", "compute", "close"]


def test_a_dynamic_operator_decides_its_shape_as_it_runs():
    @operator("Positive", domain="test")
    class Positive(Operator):
        dynamic = True

        def compute(self, x):
            return x[x > 0]

    assert infer(model_of("a = test.Positive(x)  y = Neg(a)"), Positive) == [-2]


def test_a_result_that_breaks_the_promised_type_is_an_error():
    class TooLong(built_in("Relu")):
        def compute(self, x):
            return np.zeros(100, np.float32)

    with pytest.raises(calrt.CalrtError, match="Relu"):
        infer(model_of("y = Relu(x)"), TooLong)


def test_a_node_gets_the_newest_class_that_its_opset_allows():
    newer = operator("Scale", domain="test", since=3)(type("Newer", (Scale,), {}))
    late_relu = operator("Relu", since=14)(type("LateRelu", (Scale,), {}))
    registry = OperatorRegistry([newer, Scale, late_relu])
    assert [registry.find("test", "Scale", opset) for opset in (0, 2, 3)] == [None, Scale, newer]
    assert [registry.find("", "Relu", opset) for opset in (13, 14)] == [built_in("Relu"), late_relu]


def test_operators_are_listed_with_their_arity():
    with calrt.Runtime(operators=[Scale]) as runtime:
        listed = {info.name: info for info in runtime.operators()}
    assert listed["Scale"] == OperatorInfo("test", "Scale", 1, 1, 2, 1, custom=True)
    assert listed["Concat"] == OperatorInfo("", "Concat", 4, 1, None, 1, custom=False)
    assert (listed["If"].min_inputs, listed["If"].max_inputs) == (1, 1)


async def awaited(self, x):
    return x


@pytest.mark.parametrize(
    ("classes", "message"),
    [
        ([Scale, type("Twin", (Scale,), {})], "test.Scale .* twice: by Scale and by Twin"),
        ([Scale(1.0)], "must be a subclass of Operator"),
        ([type("Nameless", (Operator,), {})], "Nameless needs a name"),
        ([operator("Idle")(type("Idle", (Operator,), {}))], "Idle has no compute"),
        ([type("Async", (Scale,), {"compute": awaited})], "cannot be async"),
    ],
)
def test_duplicate_and_malformed_classes_are_refused(classes, message):
    with pytest.raises(calrt.InputError, match=message):
        OperatorRegistry(classes)


@pytest.mark.parametrize(
    ("op_type", "inputs", "outputs", "attributes", "message"),
    [
        ("Relu", "ab", "y", {}, "2 inputs; expected 1$"),
        ("Conv", "a", "y", {}, "1 inputs; expected 2 to 3"),
        ("Concat", "", "y", {"axis": 0}, "0 inputs; expected 1 or more"),
        ("Add", ["a", ""], "y", {}, r"input 1 \(b\) is required"),
        ("Sum", ["a", ""], "y", {}, "input 1 .* is required"),
        ("Relu", "a", "yz", {}, "2 outputs; expected at most 1"),
        ("Split", "a", "", {}, "no outputs"),
        ("Concat", "a", "y", {}, "'axis' is required"),
        ("Concat", "a", "y", {"axis": 1.5}, "'axis' must be int, but is float"),
        ("Transpose", "a", "y", {"perm": 1}, r"'perm' must be tuple\[int, ...\], but is int"),
        ("Conv", "ab", "y", {"pads": ("1",)}, r"but is tuple\[str, ...\]"),
        ("Elu", "a", "y", {"beta": 1.0}, "unknown attribute 'beta'; the operator has: alpha"),
        ("Softmax", "a", "y", {"opset": 1}, "unknown attribute 'opset'"),
    ],
)
def test_nodes_that_do_not_fit_their_operator(op_type, inputs, outputs, attributes, message):
    with pytest.raises(calrt.ModelError, match=message):
        OperatorRegistry().create(Node(op_type, tuple(inputs), tuple(outputs), attributes))


def test_common_operators_load_neither_the_long_tail_nor_heavy_libraries():
    script = """if True:
        import sys
        from calrt_async.operators import built_in
        for name in ("Conv", "If", "LSTM", "MatMulInteger"):
            built_in(name)
        assert not {"onnx", "numba", "calrt_async.ops.strings"} & sys.modules.keys()
        built_in("StringConcat")
    """
    subprocess.run([sys.executable, "-c", script], check=True)
