"""Everything needed to write a custom operator. See docs/custom-operators.md."""

import sys

from calrt_async.core.tensors import TensorType
from calrt_async.errors import UnsupportedError
from calrt_async.ops.base import Operator, operator
from calrt_async.ops.checks import broadcast
from calrt_async.ops.registry import OperatorInfo, OperatorRegistry

__all__ = ["Operator", "OperatorInfo", "TensorType", "broadcast", "built_in", "operator"]


def built_in(name: str, *, domain: str = "", opset: int | None = None) -> type[Operator]:
    """The class of a built-in operator, for the newest opset unless one is given.

    A subclass keeps its name, attributes, checks and types, and replaces the stages it defines.
    """
    cls = OperatorRegistry().find(domain, name, sys.maxsize if opset is None else opset)
    if cls is None:
        raise UnsupportedError(f"there is no built-in operator {name!r} in domain {domain!r}")
    return cls
