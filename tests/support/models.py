"""Small ONNX models for tests, and the oracles that say what they should give."""

import numpy as np
import onnx
import onnx.parser
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator


def parse_model(text, *, opset=21, **constants):
    """A model from ONNX's text syntax, such as `g (float[N] x) => (float[N] y) { y = Relu(x) }`."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> {text}')
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()
    )
    return model


def graph_model(nodes, feed, outputs, *, constants=None, opset=21):
    """A model whose inputs have the types of the arrays in `feed`, with untyped outputs."""
    graph = helper.make_graph(
        nodes,
        "test",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feed.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [numpy_helper.from_array(np.asarray(x), name) for name, x in (constants or {}).items()],
    )
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)])


def node_model(op_type, feed, *, constants=None, inputs=None, outputs=1, opset=21, **attributes):
    """One node that reads `feed` and then `constants`, unless `inputs` names another order."""
    names = [f"y{index}" for index in range(outputs)]
    node = helper.make_node(op_type, inputs or [*feed, *(constants or {})], names, **attributes)
    return graph_model([node], feed, names, constants=constants, opset=opset)


def run_onnxruntime(model, feed):
    import onnxruntime  # not at the top: under qemu, where the kernel tests run too, it crashes

    onnxruntime.set_default_logger_severity(4)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feed)


def run_reference(model, feed):
    return ReferenceEvaluator(model).run(None, feed)


def run_compiled(model, feed, **options):
    """Run on the compiler alone, below the plugins and the scheduler."""
    from calrt_async.engine.executor import Executor
    from calrt_async.engine.program import compile_graph
    from calrt_async.formats.onnx_reader import read_onnx
    from calrt_async.kernels.team import Seat
    from calrt_async.ops.registry import OperatorRegistry

    operators = options.setdefault("operators", OperatorRegistry())
    program = compile_graph(read_onnx(model, implements=operators.implements).graph, **options)
    inputs = [np.asarray(feed[info.name], order="C") for info in program.inputs]
    return Executor(program).run(inputs, Seat())


def relabelling_model():
    """Takes a map with the keys 7 and 2, and gives a list of one with their names as keys."""
    return onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 21, "ai.onnx.ml": 1]>
        g (map(int64, float) x) => (seq(map(string, float)) y) {
            row = ai.onnx.ml.DictVectorizer<int64_vocabulary = [7, 2]>(x)
            y = ai.onnx.ml.ZipMap<classlabels_strings = ["seven", "two"]>(row)
        }""")
