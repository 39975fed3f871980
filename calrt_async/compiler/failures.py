"""Gives whatever goes wrong in an operator a type, and the name of its node."""

from typing import NoReturn

from calrt_async.core.graph import Node
from calrt_async.errors import CalrtError, DeviceMemoryError, InputError, Interrupted, ModelError

Blame = type[ModelError | InputError]
"""Shapes that do not fit are the model's fault while it loads, and the request's afterwards."""


def raise_for(node: Node, error: Exception, blame: Blame) -> NoReturn:
    """An error from inside a subgraph keeps the name of the innermost node."""
    if isinstance(error, Interrupted) or getattr(error, "names_node", False):
        raise error
    kind: type[CalrtError] = blame
    if isinstance(error, MemoryError):
        kind = DeviceMemoryError
    elif isinstance(error, CalrtError) and not isinstance(error, ModelError | InputError):
        kind = type(error)
    cause = str(error) if isinstance(error, CalrtError) else f"{type(error).__name__}: {error}"
    named = kind(f"{node.label}: {cause}")
    vars(named)["names_node"] = True
    raise named from error
