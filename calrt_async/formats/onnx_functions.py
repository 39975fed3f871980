"""The functions that an ONNX model defines for itself, and the opsets that its nodes follow."""

from collections.abc import Collection, Iterable, Mapping

import onnx

from calrt_async.core.limits import MAX_NESTING, MAX_NODES
from calrt_async.errors import ModelError, UnsupportedError
from calrt_async.formats.onnx_order import subgraphs
from calrt_async.formats.onnx_types import text

_Key = tuple[str, str, str]


def read_domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else text(domain)


def read_opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    opsets: dict[str, int] = {}
    for entry in imports:
        domain = read_domain(entry.domain)
        if not 0 <= entry.version < 1 << 31:
            raise ModelError(f"{entry.version} is not a version of domain {domain!r}")
        opsets[domain] = max(entry.version, opsets.get(domain, 0))
    newest = onnx.defs.onnx_opset_version()
    if opsets.get("", 0) > newest:
        raise UnsupportedError(
            f"the model uses opset {opsets['']}, and the onnx package knows only up to {newest}"
        )
    return opsets


def newest_opset(domain: str) -> int:
    """What ONNX Runtime takes for a domain that a model uses and does not import."""
    if domain == "ai.onnx.ml":
        return onnx.defs.onnx_ml_opset_version()
    return 1 if domain else onnx.defs.onnx_opset_version()


def with_arguments(
    node: onnx.NodeProto, arguments: Mapping[str, onnx.AttributeProto], omitted: Collection[str]
) -> onnx.NodeProto:
    """A node of a function's body, with the caller's attributes and without its omitted inputs."""
    bound = onnx.NodeProto()
    bound.CopyFrom(node)
    bound.input[:] = ["" if name in omitted else text(name) for name in node.input]
    _bind(bound, arguments)
    return bound


def _bind(node: onnx.NodeProto, arguments: Mapping[str, onnx.AttributeProto]) -> None:
    for graph in subgraphs(node):
        for inner in graph.node:
            _bind(inner, arguments)
    for index, attribute in reversed(list(enumerate(node.attribute))):
        if attribute.ref_attr_name in arguments:
            name = text(attribute.name)
            attribute.CopyFrom(arguments[attribute.ref_attr_name])
            attribute.name = name
        elif attribute.ref_attr_name:
            del node.attribute[index]


class LocalFunctions:
    """A model's own functions. Construction refuses a model that would expand past the limits."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._functions = {
            (read_domain(function.domain), function.name, function.overload): function
            for function in model.functions
        }
        self._sizes: dict[_Key, int] = {}
        nodes = model.graph.node
        check_node_count(self._expanded_size(nodes, 0) if self._functions else len(nodes))

    def find(self, node: onnx.NodeProto) -> onnx.FunctionProto | None:
        return self._functions.get(_called(node))

    def _expanded_size(self, nodes: Iterable[onnx.NodeProto], nesting: int) -> int:
        check_nesting(nesting)
        size = 0
        for node in nodes:
            key = _called(node)
            if key in self._functions and key not in self._sizes:
                self._sizes[key] = self._expanded_size(self._functions[key].node, nesting + 1)
            size += 1 + self._sizes.get(key, 0)
            size += sum(self._expanded_size(graph.node, nesting + 1) for graph in subgraphs(node))
        return size


def check_nesting(nesting: int) -> None:
    if nesting > MAX_NESTING:
        raise ModelError(
            f"subgraphs and functions are nested more than {MAX_NESTING} deep, "
            "or a function calls itself"
        )


def check_node_count(count: int) -> None:
    if count > MAX_NODES:
        raise ModelError(f"the model expands to more than the limit of {MAX_NODES:,} nodes")


def _called(node: onnx.NodeProto) -> _Key:
    return read_domain(node.domain), node.op_type, node.overload
