import mmap
import os

import numpy as np
import onnx
import onnx.parser
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

from calrt_async.core.dtypes import ONNX_DTYPES
from calrt_async.core.limits import MAX_NESTING
from calrt_async.core.tensors import Quantization
from calrt_async.errors import InputError, ModelError, UnsupportedError
from calrt_async.formats.onnx_reader import read_onnx, read_tensor
from calrt_async.formats.onnx_writer import write_onnx
from tests.support import sample_models
from tests.support.models import graph_model, node_model, parse_model, run_onnxruntime
from tests.support.sample_models import SAMPLES, ramp, sample_feed

X = {"x": ramp(3)}


def keep_all(*operator):
    return True


def holding(tensor):
    model = parse_model("g () => (y) { y = Identity(w) }")
    model.graph.initializer.append(tensor)
    return model


def mapping_behind(array):
    while isinstance(array, np.ndarray):
        array = array.base
    return getattr(array, "obj", None)


def function_chain(depth, calls):
    """Function i calls function i + 1, `calls` times over."""
    text = '<ir_version: 10, opset_import: ["": 21, "f": 1]> g (float x) => (float y) {y = f.F0(x)}'
    for level in range(depth):
        callee = "Relu" if level == depth - 1 else f"f.F{level + 1}"
        body = " ".join(f"v{i + 1} = {callee}(v{i})" for i in range(calls))
        text += (
            f'<domain: "f", opset_import: ["": 21, "f": 1]> F{level} (v0) => (v{calls}) {{{body}}}'
        )
    return onnx.parser.parse_model(text)


@pytest.mark.parametrize("name", sorted(SAMPLES.keys() - {"odd_types"}))
def test_graph_computes_what_the_file_does(read, name):
    model = SAMPLES[name]()
    graph = read(model.SerializeToString()).graph
    feed = sample_feed(graph.inputs)
    got = run_onnxruntime(onnx.load_from_string(write_onnx(graph)), feed)
    for y, expected in zip(got, run_onnxruntime(model, feed), strict=True):
        np.testing.assert_array_equal(y, expected, strict=True)


@pytest.mark.parametrize(
    "dtype", [d for d in ONNX_DTYPES.values() if d != np.dtype(object)], ids=str
)
@pytest.mark.parametrize("size", [0, 3, 4099])
def test_weights_of_every_type_survive(read, dtype, size):
    weights = (np.arange(size) % 2).astype(np.float32).astype(dtype)
    got = read(holding(numpy_helper.from_array(weights, "w")).SerializeToString())
    assert (got.graph.constants["w"].dtype, got.graph.constants["w"].shape) == (dtype, (size,))
    assert got.graph.constants["w"].tobytes() == weights.tobytes()
    assert not got.graph.constants["w"].flags.writeable


@pytest.mark.parametrize("code", [1, 3, 7, 9, 10, 11, 14, 16], ids=TensorProto.DataType.Name)
def test_weights_in_typed_fields_survive(read, code):
    weights = ramp(40, 50).astype(ONNX_DTYPES[code])
    model = holding(helper.make_tensor("w", code, weights.shape, weights.ravel()))
    got = read(model.SerializeToString()).graph.constants["w"]
    np.testing.assert_array_equal(got, weights, strict=True)


def test_large_weights_are_views_of_the_mapped_file(read, tmp_path):
    weights = ramp(300_000)
    constant = helper.make_node("Constant", [], ["c"], value=numpy_helper.from_array(weights))
    branch = helper.make_graph([constant], "b", [], [helper.make_empty_tensor_value_info("c")])
    node = helper.make_node("If", ["go"], ["y"], then_branch=branch, else_branch=branch)
    model = graph_model([node], {"go": np.array(True)}, ["y", "w"], constants={"w": weights})
    model.graph.initializer.append(helper.make_tensor("listed", 1, weights.shape, weights))
    onnx.save(model, tmp_path / "modèle.onnx")

    source = read(tmp_path / "modèle.onnx")
    (inner,) = source.graph.nodes[0].attributes["else_branch"].constants.values()
    for array in (source.graph.constants["w"], source.graph.constants["listed"], inner):
        assert isinstance(mapping_behind(array), mmap.mmap)
        np.testing.assert_array_equal(array, weights)
    assert (source.name, source.original()) == ("modèle", str(tmp_path / "modèle.onnx"))


def test_constant_nodes_sparse_tensors_and_listed_initializers_are_constants(read):
    model = parse_model(
        """g (float[3] x, float[3] w) => (y, a, b, c) {
            a = Constant <value_ints = [1, 2]> ()
            b = Constant <value_float = 0.5> ()
            c = Constant <value_strings = ["p", "q"]> ()
            y = Add(x, w)
        }""",
        w=ramp(3),
    )
    values = numpy_helper.from_array(np.int32([7, 9]), "s")
    indices = numpy_helper.from_array(np.int64([[0, 1], [1, 0]]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [2, 2]))
    graph = read(model).graph
    assert [info.name for info in graph.inputs] == ["x"]
    assert [node.op_type for node in graph.nodes] == ["Add"]
    found = {name: (str(x.dtype), x.tolist()) for name, x in graph.constants.items() if name != "w"}
    assert found == {
        "a": ("int64", [1, 2]),
        "b": ("float32", 0.5),
        "c": ("object", ["p", "q"]),
        "s": ("int32", [[0, 7], [9, 0]]),
    }


@given(st.permutations(range(6)))
def test_nodes_run_in_order_however_the_file_lists_them(order):
    model = sample_models.convolution()
    nodes = [model.graph.node[index] for index in order]
    shuffled = helper.make_graph(
        nodes, "g", model.graph.input, model.graph.output, model.graph.initializer
    )
    known = {"x", "w", "b", "rows", "dense"}
    for node in read_onnx(helper.make_model(shuffled), implements=keep_all).graph.nodes:
        assert known.issuperset(node.reads)
        known.update(node.outputs)
    assert len(known) == 11


def test_a_node_waits_for_what_its_subgraph_captures(read):
    model = sample_models.control_flow()
    model.graph.initializer.pop()
    model.graph.node.append(helper.make_node("Neg", ["x"], ["bias"]))
    assert [node.op_type for node in read(model).graph.nodes] == ["Equal", "Neg", "If", "Loop"]


def test_a_long_reversed_chain_needs_no_recursion(read):
    nodes = [helper.make_node("Neg", [f"v{i}"], [f"v{i + 1}"]) for i in reversed(range(1500))]
    graph = read(graph_model(nodes, {"v0": ramp(1)}, ["v1500"])).graph
    assert [node.outputs[0] for node in graph.nodes] == [f"v{i + 1}" for i in range(1500)]


def test_names_are_unique_over_subgraphs_and_calls(read):
    for model in (sample_models.control_flow(), sample_models.functions()):
        names = [name for node in read(model).graph.walk() for name in node.outputs]
        assert len(names) == len(set(names)) >= 4


def test_attributes_domains_and_metadata(read):
    model = node_model("Cast", X, to=7, domain="ai.onnx")
    model.graph.node.append(
        helper.make_node("Odd", ["y0"], ["z"], domain="mine", word="né", words=["a"], reals=[0.5])
    )
    model.opset_import.append(helper.make_opsetid("mine", 3))
    model.producer_name, model.producer_version, model.model_version = "maker", "2.1", 7
    helper.set_model_props(model, {"date": "2024-05-01"})
    source = read(model)
    cast, odd = source.graph.nodes
    assert (cast.domain, cast.opset, cast.attributes) == ("", 21, {"to": 7})
    assert (odd.domain, odd.opset) == ("mine", 3)
    assert odd.attributes == {"word": "né", "words": ("a",), "reals": (0.5,)}
    assert source.metadata == {"producer": "maker 2.1", "revision": "7", "date": "2024-05-01"}


def test_nameless_dimensions_are_dynamic(read):
    model = node_model("Relu", X)
    model.graph.input[0].CopyFrom(
        helper.make_tensor_value_info("x", 1, [-1, "?", "", "n", 0, None])
    )
    assert read(model).graph.inputs[0].shape == (None, None, None, "n", 0, None)


def test_types_are_inferred_and_stale_ones_ignored(read):
    model = sample_models.convolution()
    model.graph.value_info.append(helper.make_tensor_value_info("p", TensorProto.INT8, [1]))
    types = read(model).graph.types
    assert (types["p"].dtype, types["p"].shape) == (np.float32, ("N", 8, 3, 3))
    assert types["f"].shape[1] == 72

    graph = read(sample_models.control_flow()).graph
    assert graph.types["chosen"].shape == (3,)
    assert graph.nodes[-1].attributes["body"].types["next"].dtype == np.float32


def test_nodes_that_differ_only_in_a_constant_attribute_or_type_get_their_own_types(read):
    text = """g (float[2,3] x, int8[2,3] n) => (a) <int64[2] s = {1, 6}, int64[2] t = {6, 1}> {
        a = Reshape(x, s) b = Reshape(x, t) c = Reshape(n, t) d = Reshape(x, s)
        e = Flatten<axis = 0>(x) f = Flatten<axis = 2>(x)
    }"""
    model = parse_model(text)
    types, expected = read(model).graph.types, onnx.shape_inference.infer_shapes(model).graph
    for value in expected.value_info:
        x, tensor = types[value.name], value.type.tensor_type
        assert (x.name, x.dtype) == (value.name, ONNX_DTYPES[tensor.elem_type])
        assert x.shape == tuple(dimension.dim_value for dimension in tensor.shape.dim)
    assert {value.name for value in expected.value_info} >= set("bcdef")


def test_an_old_reshape_to_a_computed_shape_has_a_rank(read):
    text = "g (float[a,b,c] x, float[n] z) => (y) { s = Shape(x) y = Reshape(z, s) }"
    assert len(read(parse_model(text, opset=11)).graph.outputs[0].shape) == 3


def test_failed_inference_leaves_only_the_dtype(read):
    graph = read(parse_model("g (float[2] a, float[3] b) => (y) { y = Add(a, b) }")).graph
    assert (graph.types["y"].dtype, graph.types["y"].shape) == (np.float32, None)


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [("LayerNormalization", {"axis": 1}), ("Celu", {}), ("Selu", {"alpha": 2.0}), ("Mish", {})],
)
def test_schema_functions_expand_only_where_needed(read, op_type, attributes):
    feed = {"x": ramp(2, 3, 4)}
    constants = {"scale": ramp(3, 4)} if op_type == "LayerNormalization" else {}
    model = node_model(op_type, feed, constants=constants, **attributes)
    assert [node.op_type for node in read(model).graph.nodes] == [op_type]

    graph = read(model, implements=lambda d, op, v: op not in (op_type, "Softplus")).graph
    assert not {op_type, "Softplus"} & {node.op_type for node in graph.nodes}
    (got,) = run_onnxruntime(onnx.load_from_string(write_onnx(graph)), feed)
    np.testing.assert_allclose(got, run_onnxruntime(model, feed)[0], rtol=1e-5, atol=1e-6)


def test_a_node_that_cannot_be_expanded_stays(read):
    graph = read(node_model("Det", {"x": ramp(2, 2)}), implements=lambda *operator: False).graph
    assert [node.op_type for node in graph.nodes] == ["Det"]


def test_an_implemented_function_is_not_expanded(read):
    graph = read(sample_models.functions(), implements=keep_all).graph
    assert [node.op_type for node in graph.nodes] == ["Twice", "Twice"]


def test_functions_may_return_an_input_and_omit_one(read):
    model = onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["": 21, "f": 1]>
        g (float[3] x, float top) => (float[3] same, float[3] y) { same, y = f.F(x, , top) }
        <domain: "f", opset_import: ["": 21]> F (a, lo, hi) => (a, b) { b = Clip(a, lo, hi) }"""
    )
    nodes = [(node.op_type, node.inputs, node.outputs) for node in read(model).graph.nodes]
    assert nodes == [("Clip", ("x", "", "top"), ("y",)), ("Identity", ("x",), ("same",))]


def test_quantized_inputs_and_outputs_carry_their_parameters(read):
    graph = read(sample_models.quantized()).graph
    assert graph.inputs[0].quantization == Quantization((0.5,), (128,))
    assert graph.outputs[0].quantization == Quantization((0.25, 0.5, 1.0), (0, -3, 5), axis=1)

    text = """g (int8[4] x) => (y) {
        t = Transpose(x) r = DequantizeLinear(t, s) q = QuantizeLinear(r, s) y = Flatten(q) }"""
    graph = read(parse_model(text, s=np.float32(2))).graph
    assert graph.inputs[0].quantization == graph.outputs[0].quantization == Quantization((2,), (0,))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("a = Neg(y) y = Neg(a)", "cycle"),
        ("y = Neg(y)", "cycle"),
        ("y = Neg(nowhere)", "reads 'nowhere', which nothing defines"),
        ("a = Neg(x)", "nothing defines the graph's output 'y'"),
        ("y = Neg(x) y = Abs(x)", "'y', which is already defined"),
        ("x = Constant <value_int = 1> () y = Neg(x)", "'x', which is already defined"),
        ('y = Softmax <axis = "last"> (x)', "attribute 'axis' must be INT"),
        ("y = Constant()", "one value and one output"),
    ],
)
def test_malformed_graphs_are_model_errors(read, body, message):
    with pytest.raises(ModelError, match=message):
        read(parse_model(f"g (float[3] x) => (y) {{ {body} }}"))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"dims": [1000], "raw_data": bytes(2000)}, "takes 4,000 bytes, but 2,000"),
        ({"dims": [3], "float_data": [1]}, "tensor 'w'"),
        ({"dims": [-1]}, "negative"),
        ({"dims": [1] * 33}, "rank 33"),
        ({"dims": [1 << 40]}, "the limit is"),
    ],
)
def test_malformed_and_oversized_tensors_are_model_errors(read, fields, message):
    with pytest.raises(ModelError, match=message):
        read(holding(TensorProto(name="w", data_type=1, **fields)).SerializeToString())


def test_functions_past_the_limits_are_refused_before_expansion(read):
    assert len(read(function_chain(MAX_NESTING, 1)).graph.nodes) == 1
    with pytest.raises(ModelError, match="nested more than 32"):
        read(function_chain(MAX_NESTING + 1, 1))
    with pytest.raises(ModelError, match="1,000,000 nodes"):
        read(function_chain(30, 4))
    recursive = function_chain(2, 1)
    recursive.functions[1].node[0].CopyFrom(helper.make_node("F0", ["v0"], ["v1"], domain="f"))
    with pytest.raises(ModelError, match="calls itself"):
        read(recursive)


def test_subgraphs_past_the_limit_are_refused(read):
    model = parse_model("g (bool go) => (y) {}")
    graph = model.graph
    for _ in range(MAX_NESTING + 1):
        node = graph.node.add(op_type="If", input=["go"], output=["y"])
        graph = node.attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
        graph.output.add(name="y")
    for source in (model, model.SerializeToString()):
        with pytest.raises(ModelError, match="nested"):
            read(source)


def test_an_opset_from_the_future_is_unsupported(read):
    with pytest.raises(UnsupportedError, match="opset 999"):
        read(node_model("Relu", X, opset=999))


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "empty"),
        (b"<!DOCTYPE html><html>Not found</html>", "not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (sample_models.convolution().SerializeToString()[:1500], "truncated"),
        (
            node_model("Relu", {"name": ramp(1)}).SerializeToString().replace(b"name", b"n\xffme"),
            "UTF-8",
        ),
    ],
    ids=["empty", "html", "lfs", "truncated", "encoding"],
)
def test_files_that_are_not_models_are_named(read, tmp_path, contents, message):
    (tmp_path / "bad.onnx").write_bytes(contents)
    with pytest.raises(ModelError, match=f"bad.onnx.*{message}"):
        read(tmp_path / "bad.onnx")


def test_sources_that_are_not_files(read, tmp_path):
    os.mkfifo(tmp_path / "pipe.onnx")
    for path in (tmp_path / "missing.onnx", tmp_path, tmp_path / "pipe.onnx", "nul\0.onnx"):
        with pytest.raises(ModelError):
            read(path)
    with pytest.raises(InputError, match="not int"):
        read(3)


def test_read_tensor(tmp_path):
    (tmp_path / "x.pb").write_bytes(numpy_helper.from_array(ramp(2, 3)).SerializeToString())
    np.testing.assert_array_equal(read_tensor(tmp_path / "x.pb"), ramp(2, 3), strict=True)
    (tmp_path / "x.pb").write_bytes(b"\xff\xff")
    with pytest.raises(InputError, match="not an ONNX tensor"):
        read_tensor(tmp_path / "x.pb")
