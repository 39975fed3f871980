"""ONNX's standard backend interface: `onnx_backend.prepare(model).run(inputs)`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from calrt_async.api.default_runtime import default_runtime
from calrt_async.api.model import Model
from calrt_async.errors import InputError, ModelError, UnsupportedError

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class _Prepared(base.BackendRep):
    def __init__(self, model: Model) -> None:
        self._model = model
        self._outputs = base.namedtupledict("Outputs", [info.name for info in model.outputs])

    def run(self, inputs: Any, **options: Any) -> tuple[Any, ...]:
        """Take inputs in graph order, by name, or as one array. Give outputs by index or name."""
        if isinstance(inputs, list | tuple):
            names = [info.name for info in self._model.inputs]
            if len(inputs) != len(names):
                raise InputError(f"the model takes {len(names)} inputs, not {len(inputs)}")
            inputs = dict(zip(names, inputs, strict=True))
        outputs = self._model.infer_sync(inputs)
        return self._outputs(*(outputs[info.name] for info in self._model.outputs))


def supports_device(device: str) -> bool:
    """Whether `device`, in ONNX's spelling, is the CPU. `Runtime` reaches other devices."""
    return device.partition(":")[0].upper() == "CPU"


def prepare(model: onnx.ModelProto, device: str = "CPU", **options: Any) -> base.BackendRep:
    """Load a model on the default runtime, for as long as the result is kept.

    ONNX's test runner passes `options` of its own, such as tolerances. They are ignored.
    """
    if not supports_device(device):
        raise UnsupportedError(f"device {device!r} is not supported; expected 'CPU'")
    return _Prepared(default_runtime().load_sync(model))


def is_compatible(model: onnx.ModelProto, device: str = "CPU", **options: Any) -> bool:
    """Whether `prepare` would succeed."""
    try:
        prepare(model, device)
    except (ModelError, UnsupportedError):
        return False
    return True


def run_model(
    model: onnx.ModelProto, inputs: Any, device: str = "CPU", **options: Any
) -> tuple[Any, ...]:
    """Prepare a model and run it once."""
    return prepare(model, device).run(inputs)


def run_node(
    node: onnx.NodeProto,
    inputs: Sequence[Any] | Mapping[str, Any],
    device: str = "CPU",
    outputs_info: object = None,
    *,
    opset_version: int | None = None,
    **options: Any,
) -> tuple[Any, ...]:
    """Run one node on tensors, as of the newest opset unless `opset_version` names another."""
    names = [name for name in node.input if name]
    if not isinstance(inputs, Mapping):
        if len(inputs) != len(names):
            raise InputError(f"the node takes {len(names)} inputs, not {len(inputs)}")
        inputs = dict(zip(names, inputs, strict=True))
    feed = {name: np.asarray(x) for name, x in inputs.items()}
    graph = helper.make_graph(
        [node],
        node.op_type,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feed.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in node.output if name],
    )
    newest = onnx.defs.C.schema_version_map().get(node.domain, (1, 1))[1]
    opset = helper.make_opsetid(node.domain, opset_version or newest)
    return run_model(helper.make_model(graph, opset_imports=[opset]), feed, device)
