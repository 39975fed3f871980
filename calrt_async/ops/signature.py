"""What an operator class takes and gives, read from its constructor and its `compute`."""

import inspect
from collections.abc import Callable, Hashable, Mapping
from functools import lru_cache
from types import NoneType, UnionType
from typing import Any, Union, cast, get_args, get_origin

import attrs
import numpy as np

from calrt_async.core.graph import Graph, Node
from calrt_async.core.tensors import TensorInfo
from calrt_async.errors import ModelError
from calrt_async.ops.base import ControlFlow, Operator

_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


@attrs.frozen
class Signature:
    attributes: Mapping[str, inspect.Parameter]
    takes_any_attribute: bool
    inputs: tuple[inspect.Parameter, ...]
    further_inputs: inspect.Parameter | None
    min_inputs: int
    max_outputs: int | None

    @property
    def max_inputs(self) -> int | None:
        return None if self.further_inputs else len(self.inputs)

    def check_arity(self, node: Node) -> None:
        count, least, most = len(node.inputs), self.min_inputs, self.max_inputs
        if count < least or (most is not None and count > most):
            upper = " or more" if most is None else "" if most == least else f" to {most}"
            raise ModelError(f"the node has {count} inputs; expected {least}{upper}")
        for index, name in enumerate(node.inputs):
            parameter = self.inputs[index] if index < len(self.inputs) else self.further_inputs
            if not name and parameter and not _may_be_omitted(parameter):
                raise ModelError(f"input {index} ({parameter.name}) is required")
        if not node.outputs:
            raise ModelError("the node has no outputs")
        if self.max_outputs is not None and len(node.outputs) > self.max_outputs:
            raise ModelError(
                f"the node has {len(node.outputs)} outputs; expected at most {self.max_outputs}"
            )

    def arguments(self, node: Node) -> dict[str, Any]:
        """The node's attributes, checked, and the reserved fields that the class declares."""
        reserved = {"opset": node.opset, "output_count": len(node.outputs)}
        arguments = {name: value for name, value in reserved.items() if name in self.attributes}
        for name, value in node.attributes.items():
            parameter = None if name in reserved else self.attributes.get(name)
            if parameter is None and not self.takes_any_attribute:
                if name.startswith("_"):  # a tool's private note
                    continue
                known = ", ".join(sorted(self.attributes.keys() - reserved.keys())) or "none"
                raise ModelError(f"unknown attribute {name!r}; the operator has: {known}")
            if parameter and not _fits(value, parameter.annotation):
                wanted = inspect.formatannotation(parameter.annotation).removesuffix(" | None")
                raise ModelError(f"attribute {name!r} must be {wanted}, but is {_kind(value)}")
            arguments.setdefault(name, value)
        for name, parameter in self.attributes.items():
            if parameter.default is parameter.empty and name not in arguments:
                raise ModelError(f"attribute {name!r} is required")
        return arguments


def signature_of(cls: type[Operator]) -> Signature:
    return _read(cast(Hashable, cls))


@lru_cache(maxsize=1024)
def _read(cls: Any) -> Signature:
    has_constructor = cls.__init__ is not object.__init__
    fields = list(_inspect(cls.__init__).parameters.values())[1:] if has_constructor else []
    compute = _inspect(cls.compute)
    parameters = list(compute.parameters.values())
    if not isinstance(inspect.getattr_static(cls, "compute"), staticmethod | classmethod):
        parameters = _without_first(parameters)
    if issubclass(cls, ControlFlow):
        parameters = _without_first(parameters)
    inputs = tuple(p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))
    return Signature(
        attributes={p.name: p for p in fields if p.kind not in _VARIADIC},
        takes_any_attribute=any(p.kind is p.VAR_KEYWORD for p in fields),
        inputs=inputs,
        further_inputs=next((p for p in parameters if p.kind is p.VAR_POSITIONAL), None),
        min_inputs=sum(p.default is p.empty for p in inputs),
        max_outputs=_count_outputs(compute.return_annotation),
    )


def _inspect(function: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(function, eval_str=True)
    except NameError:
        # Names imported only for type checkers. The annotations stay strings, and go unchecked.
        return inspect.signature(function)


def _without_first(parameters: list[inspect.Parameter]) -> list[inspect.Parameter]:
    return [p for index, p in enumerate(parameters) if index or p.kind in _VARIADIC]


def _count_outputs(annotation: Any) -> int | None:
    if get_origin(annotation) is tuple and ... not in get_args(annotation):
        return len(get_args(annotation))
    return 1 if np.ndarray in (annotation, get_origin(annotation)) else None


def _may_be_omitted(parameter: inspect.Parameter) -> bool:
    if parameter.default is not parameter.empty or NoneType in get_args(parameter.annotation):
        return True
    return parameter.kind in _VARIADIC and parameter.annotation in (Any, parameter.empty)


def _fits(value: object, annotation: Any) -> bool:
    """Whether an attribute has its annotated type. Types that ONNX lacks are left to the class."""
    origin, members = get_origin(annotation), get_args(annotation)
    if origin in (UnionType, Union):
        return any(_fits(value, member) for member in members)
    if origin is tuple:
        # The elements of an ONNX list all have one type.
        return isinstance(value, tuple) and all(_fits(item, members[0]) for item in value[:1])
    if annotation is float:
        return isinstance(value, int | float)
    if annotation in (int, str, tuple, np.ndarray, NoneType, Graph, TensorInfo):
        return isinstance(value, annotation)
    return True


def _kind(value: object) -> str:
    if isinstance(value, tuple) and value:
        return f"tuple[{_kind(value[0])}, ...]"
    return type(value).__name__
