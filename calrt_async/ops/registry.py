"""Finding the operator for a node, by domain, name and opset."""

import importlib
import inspect
import pkgutil
from collections.abc import Iterable
from functools import cache

import attrs

from calrt_async import ops
from calrt_async.core.graph import Node
from calrt_async.errors import InputError, ModelError, UnsupportedError
from calrt_async.ops.base import Operator
from calrt_async.ops.signature import signature_of

_Table = dict[tuple[str, str], list[type[Operator]]]

# The compiler imports these families anyway. The others wait for the first name not found here.
_COMMON_FAMILIES = (
    "activations",
    "attention",
    "block_quantization",
    "cast",
    "control",
    "conv",
    "einsum",
    "elementwise",
    "group_query_attention",
    "layout",
    "matmul",
    "multi_head_attention",
    "normalization",
    "pooling",
    "quantization",
    "recurrent",
    "reductions",
    "resize",
    "rotary",
    "shapes",
    "slicing",
    "softmax",
    "tokens",
    "views",
)


@attrs.frozen
class OperatorInfo:
    """One operator, from opset `since` on. A maximum of None means that the node decides."""

    domain: str
    name: str
    since: int
    min_inputs: int
    max_inputs: int | None
    max_outputs: int | None
    custom: bool


class OperatorRegistry:
    """The built-in operators, overridden or extended by `custom` ones.

    A class that is malformed, or that has the domain, name and opset of another custom one, is an
    `InputError`.
    """

    def __init__(self, custom: Iterable[type[Operator]] = ()) -> None:
        self._custom: _Table = {}
        for cls in custom:
            _check_class(cls)
            versions = self._custom.setdefault((cls.domain, cls.op_type), [])
            if twin := next((other for other in versions if other.since == cls.since), None):
                raise InputError(
                    f"operator {_full_name(cls.domain, cls.op_type)} (opset {cls.since}) is "
                    f"registered twice: by {twin.__qualname__} and by {cls.__qualname__}"
                )
            versions.append(cls)

    def find(self, domain: str, op_type: str, opset: int) -> type[Operator] | None:
        """The newest class that is not newer than `opset`. Custom ones go before built-in ones."""
        key = (domain, op_type)
        custom = _newest(self._custom.get(key, ()), opset)
        return custom or _newest(_built_in_versions(key), opset)

    def implements(self, domain: str, op_type: str, opset: int) -> bool:
        return self.find(domain, op_type, opset) is not None

    def is_custom(self, node: Node) -> bool:
        """Whether an application or a plugin decides what this node means."""
        return _newest(self._custom.get((node.domain, node.op_type), ()), node.opset) is not None

    def describe(self) -> tuple[OperatorInfo, ...]:
        """Every operator that a node can get, sorted by domain, name and opset."""
        described = []
        for key in sorted(_built_in().keys() | self._custom.keys()):
            custom = self._custom.get(key, [])
            built_in = [cls for cls in _built_in().get(key, ()) if not _newest(custom, cls.since)]
            for cls in sorted(built_in + custom, key=lambda cls: cls.since):
                signature = signature_of(cls)
                arity = (signature.min_inputs, signature.max_inputs, signature.max_outputs)
                described.append(
                    OperatorInfo(cls.domain, cls.op_type, cls.since, *arity, cls in custom)
                )
        return tuple(described)

    def create(self, node: Node) -> Operator:
        """Construct the node's operator, once its arity and attributes are found to fit."""
        cls = self.find(node.domain, node.op_type, node.opset)
        if cls is None:
            name = _full_name(node.domain, node.op_type)
            raise UnsupportedError(f"operator {name} (opset {node.opset}) is not implemented")
        signature = signature_of(cls)
        signature.check_arity(node)
        try:
            return cls(**signature.arguments(node))
        except (TypeError, ValueError) as error:  # as attrs' validators and converters raise
            raise ModelError(f"an attribute is not acceptable: {error}") from error


def is_built_in(cls: type[Operator]) -> bool:
    """Whether the class is itself one of ours, and so may be folded and merged. No subclass is."""
    return bool(cls.op_type) and cls in _built_in_versions((cls.domain, cls.op_type))


def _built_in_versions(key: tuple[str, str]) -> list[type[Operator]]:
    if key[0] == "com.microsoft" or key == ("", "SimplifiedLayerNormalization"):
        return _common().get(key, [])  # ONNX Runtime's own are common ones, or else are expanded
    return _common().get(key) or _built_in().get(key, [])


def _newest(classes: Iterable[type[Operator]], opset: int) -> type[Operator] | None:
    fitting = [cls for cls in classes if cls.since <= opset]
    return max(fitting, key=lambda cls: cls.since, default=None)


def _full_name(domain: str, op_type: str) -> str:
    return f"{domain}.{op_type}" if domain else op_type


def _check_class(cls: object) -> None:
    if not (isinstance(cls, type) and issubclass(cls, Operator)):
        raise InputError(f"a custom operator must be a subclass of Operator, not {cls!r}")
    if not (cls.op_type and isinstance(cls.op_type, str) and isinstance(cls.since, int)):
        raise InputError(f'{cls.__qualname__} needs a name: decorate it with @operator("Name")')
    if cls.compute is Operator.compute:
        raise InputError(f"{cls.__qualname__} has no compute method")
    for stage in ("optimize", "check", "infer_types", "compute", "close"):
        if inspect.iscoroutinefunction(getattr(cls, stage)):
            raise InputError(f"{cls.__qualname__}.{stage} runs on a worker, and cannot be async")


@cache
def _common() -> _Table:
    return _collect(f"{ops.__name__}.{family}" for family in _COMMON_FAMILIES)


@cache
def _built_in() -> _Table:
    return _collect(info.name for info in pkgutil.walk_packages(ops.__path__, f"{ops.__name__}."))


def _collect(modules: Iterable[str]) -> _Table:
    found: _Table = {}
    for module in modules:
        for cls in vars(importlib.import_module(module)).values():
            if isinstance(cls, type) and issubclass(cls, Operator) and vars(cls).get("op_type"):
                versions = found.setdefault((cls.domain, cls.op_type), [])
                if cls not in versions:
                    versions.append(cls)
    return found
