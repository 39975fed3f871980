"""What an operator is: the life cycle that built-in and custom operators share."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Protocol, TypeVar

import numpy as np

from calrt_async.core.tensors import TensorType


class Operator:
    """One node's behaviour. Subclasses are attrs classes whose fields are the node's attributes.

    The stages, in order: the constructor, `optimize` (both once, at load), `check` and
    `infer_types` (once for each set of input shapes), `compute` (each run, from any thread) and
    `close`. Each stage takes the node's inputs by position; an omitted optional input is None, or
    is left off the end. The signature of `compute` gives the operator's arity, and the fields'
    annotations the types of its attributes.

    Two field names are reserved. If declared, `opset` receives the model's version of the
    operator's domain and `output_count` the number of outputs that the node lists.

    Raise `UnsupportedError` for what is valid but not implemented, `ModelError` for what is
    malformed and `InputError` for bad run-time data. The compiler adds the node's name.
    """

    __slots__ = ()

    domain: ClassVar[str] = ""
    op_type: ClassVar[str] = ""
    since: ClassVar[int] = 1

    static_inputs: ClassVar[tuple[int, ...]] = ()
    """Inputs whose values decide the output shapes. `infer_types` finds them in `.value`."""

    dynamic: ClassVar[bool] = False
    """Output shapes are known only after `compute`, or a value is not a tensor.

    Such an operator runs between plans, and neither `check` nor `infer_types` is called.
    """

    pure: ClassVar[bool] = True
    """Equal inputs give equal outputs, so the node may be folded or merged with a twin."""

    def optimize(self, *constants: np.ndarray | None) -> "Operator":
        """Return the operator to run instead, given the inputs that are constant (else None)."""
        return self

    def check(self, *inputs: Any) -> None:
        """Refuse input types (`TensorType`s) that this operator cannot take."""

    def infer_types(self, *inputs: Any) -> tuple[TensorType, ...]:
        """Give the type of each output. By default, `compute` is tried once on zeros."""
        samples = [
            x if x is None else x.value if x.value is not None else _zeros(x) for x in inputs
        ]
        return tuple(TensorType(y.dtype, y.shape) for y in evaluate(self, samples))

    def compute(self, *inputs: Any) -> Any:
        """Return the output, or a tuple of outputs. Inputs must not be changed or kept."""
        raise NotImplementedError

    def close(self) -> None:
        """Release whatever the operator holds. Called once, when its model is unloaded."""


class Body(Protocol):
    """A compiled subgraph. Calling it raises `Interrupted` once the request is cancelled."""

    def __call__(self, *inputs: Any) -> list[Any]: ...


class ControlFlow(Operator):
    """An operator with subgraphs. `compute` takes them compiled, by name, before its inputs."""

    __slots__ = ()
    dynamic = True

    def compute(self, bodies: Mapping[str, Body], /, *inputs: Any) -> Any:
        raise NotImplementedError


OperatorT = TypeVar("OperatorT", bound=type[Operator])


def operator(op_type: str, *, domain: str = "", since: int = 1) -> Callable[[OperatorT], OperatorT]:
    """Name an operator class. It serves opsets from `since` until a newer class takes over."""

    def name(cls: OperatorT) -> OperatorT:
        cls.op_type, cls.since = op_type, since
        cls.domain = "" if domain == "ai.onnx" else domain
        return cls

    return name


def evaluate(op: Operator, inputs: list[Any]) -> tuple[Any, ...]:
    """Run `compute`, with IEEE results in place of numpy's warnings and arrays for its scalars."""
    with np.errstate(all="ignore"):
        result = op.compute(*inputs)
    results = result if isinstance(result, tuple) else (result,)
    return tuple(y if y is None or isinstance(y, list) else np.asarray(y) for y in results)


def _zeros(x: TensorType) -> np.ndarray:
    return np.broadcast_to(np.array("0" if x.dtype == object else 0).astype(x.dtype), x.shape)
