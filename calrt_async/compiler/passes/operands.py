"""What patterns ask about the operands of a call."""

from collections.abc import Iterator

from calrt_async.compiler.draft import Call, Editor
from calrt_async.ops.elementwise import Div


def either_way(call: Call) -> Iterator[tuple[str, str]]:
    first, second = call.inputs
    yield first, second
    if type(call.op) is not Div:
        yield second, first


def number(edit: Editor, name: str) -> float | None:
    """A constant that cannot change the shape of what it meets."""
    return edit.scope.scalar(name) if edit.scope.shape(name) in ((), (1,)) else None
