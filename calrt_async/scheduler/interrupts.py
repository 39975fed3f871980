"""Keeping the scheduler's state whole under Ctrl-C.

A signal handler can raise on the main thread whenever a function starts, a call returns or a loop
turns. So a change that an application's thread makes either has one step that commits it, or can be
made twice and goes through `to_the_end`.
"""

from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


def to_the_end(change: Callable[..., T], *arguments: Any) -> T:
    """If something cuts the change short, make it again before letting that through."""
    try:
        return change(*arguments)
    except BaseException:
        change(*arguments)
        raise
