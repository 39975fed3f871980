"""Keeping shared state whole under Ctrl-C.

A signal handler can raise on the main thread whenever a function starts, a call returns or a loop
turns. So a change that an application's thread makes either has one step that commits it, or can be
made twice and goes through `to_the_end`.
"""

import _thread
import threading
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


def start_daemon(name: str, target: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=target, name=name, daemon=True)
    if threading.get_ident() == threading.main_thread().ident:
        _thread.start_new_thread(thread.start, ())  # `start` waits, on locks that Ctrl-C can break
    else:
        thread.start()
    return thread
