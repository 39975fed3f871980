"""Which nodes ONNX Runtime lacks. It is asked to load each kind of node alone.

Its table of kernels would not do: it also runs nodes by expanding functions and inserting casts.
"""

from collections.abc import Hashable, Mapping
from functools import cache

import numpy as np
import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as status

from calrt_async.backend import Graph, Node, TensorInfo, write_onnx
from calrt_async.errors import ModelError, UnsupportedError
from calrt_onnxruntime import LOG_ONLY_FATAL

REFUSALS = (
    status.Fail,
    status.InvalidArgument,
    status.InvalidGraph,
    status.NotImplemented,
    status.RuntimeException,
)


def refuse_nodes(graph: Graph, provider: str) -> dict[Node, str]:
    types = {info.name: info for info in (*graph.outputs, *graph.types.values(), *graph.inputs)}
    types |= {name: TensorInfo(name, x.dtype, x.shape) for name, x in graph.constants.items()}
    types = {name: info for name, info in types.items() if info.dtype is not None}
    refused: dict[Node, str] = {}
    made_on_host: set[str] = set()
    loadable: set[Hashable] = set()
    for node in graph.nodes:
        untyped = [name for name in node.reads if name not in types]
        reason = None
        if from_host := made_on_host.intersection(untyped):
            reason = f"the dtype of {min(from_host)!r} is unknown, and ONNX needs it"
        elif untyped:  # they come from ONNX Runtime's own operators, which it infers itself
            reason = _unknown_operator(node)
        elif (kind := _kind(node, types)) not in loadable:
            # Weights are left out at first, to save copying them. A few operators need them.
            reason = _try_alone(node, types, {}, provider) and _try_alone(
                node, types, graph.constants, provider
            )
            if not reason:
                loadable.add(kind)
        if reason:
            refused[node] = reason
            made_on_host.update(node.outputs)
    return refused


def _kind(node: Node, types: Mapping[str, TensorInfo]) -> Hashable:
    """What decides whether there is a kernel. Lists of sizes and floats do not."""
    operands = [types.get(name) for name in (*node.inputs, *node.outputs)]
    choices = [(key, x) for key, x in node.attributes.items() if isinstance(x, int | str | Graph)]
    dtypes = [x and (x.dtype, x.sequence, x.optional) for x in operands]
    return node.domain, node.op_type, node.opset, tuple(dtypes), tuple(choices)


def _try_alone(
    node: Node, types: Mapping[str, TensorInfo], constants: Mapping[str, np.ndarray], provider: str
) -> str | None:
    """Why a model of this one node does not load, if it does not."""
    alone = Graph(
        inputs=tuple(types[name] for name in dict.fromkeys(node.reads) if name not in constants),
        outputs=tuple(TensorInfo(name, None, None) for name in node.outputs if name),
        nodes=(node,),
        constants={name: constants[name] for name in node.reads if name in constants},
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = LOG_ONLY_FATAL
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        onnxruntime.InferenceSession(
            write_onnx(alone), options, providers=[provider], enable_fallback=False
        )
    except REFUSALS as error:
        return str(error)
    except (ModelError, UnsupportedError):
        pass  # it cannot be written alone, which says nothing against the model as saved
    return None


def _unknown_operator(node: Node) -> str | None:
    for each in Graph((), (), (node,)).walk():
        if (each.domain, each.op_type) not in _operators():
            return f"ONNX Runtime has no operator {each.op_type} in domain {each.domain!r}"
    return None


@cache
def _operators() -> set[tuple[str, str]]:
    return {(schema.domain, schema.name) for schema in status.get_all_operator_schema()}
