"""Makes a fork wait for a moment at which the child can use this package.

A child has none of its parent's other threads. What they had locked stays locked, and a module
that they were importing stays half made. The locks of numba, LLVM and the import system are not
ours to renew, so a fork waits until this package's threads hold none.
"""

import _imp
import contextlib
import logging
import os
import sys
import threading
import time
import traceback
from types import FrameType

log = logging.getLogger("calrt_async.runtime")

_PATIENCE = 30.0  # seconds; an import might be waiting for the very thread that forks
_LOCKING_PACKAGES = frozenset({"importlib", "_frozen_importlib", "llvmlite", "numba"})

_gate = threading.RLock()
_forking = threading.local()


def no_fork() -> contextlib.AbstractContextManager[object]:
    """A lock for work in numba or LLVM, which forks wait for. Never wait for others inside it."""
    return _gate


def _before_fork() -> None:
    deadline = time.monotonic() + _PATIENCE
    while time.monotonic() < deadline:
        with contextlib.ExitStack() as held:
            held.enter_context(_gate)
            _imp.acquire_lock()  # no import can begin between this look and the fork
            held.callback(_imp.release_lock)
            stacks = sys._current_frames()
            del stacks[threading.get_ident()]
            if not any(map(_holds_foreign_lock, stacks.values())):
                _forking.held = held.pop_all()
                return
        time.sleep(0.005)
    log.warning("forking while another thread imports or compiles; the child may hang")


def _holds_foreign_lock(innermost: FrameType) -> bool:
    """Whether this package's code has called one that takes locks.

    Imports and custom operators do so in too many places to put `no_fork` around each.
    """
    inside = False
    for frame, _ in traceback.walk_stack(innermost):
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if inside and package == "calrt_async":
            return True
        inside = inside or package in _LOCKING_PACKAGES
    return False


def _after_fork() -> None:
    if held := vars(_forking).pop("held", None):
        held.close()


def _in_child() -> None:
    global _gate
    _gate = threading.RLock()  # the wait may have been cut short, by Ctrl-C for one
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
