"""Memory around a load: when garbage is collected, and when the system gets it back."""

import contextlib
import ctypes
import gc
from collections.abc import Iterator

_PATIENT_THRESHOLD = 200_000  # new objects between collections; Python's own is a few hundred


@contextlib.contextmanager
def collecting_seldom() -> Iterator[None]:
    """Imports and compilers spend a tenth of their time on searches for cycles that find none.

    The setting is the whole process's, so collection goes on, and a change by others is kept.
    """
    usual = gc.get_threshold()[0]
    if not 0 < usual < _PATIENT_THRESHOLD:
        yield
        return
    try:
        gc.set_threshold(_PATIENT_THRESHOLD)
        yield
    finally:
        if gc.get_threshold()[0] == _PATIENT_THRESHOLD:
            gc.set_threshold(usual)


def return_freed_memory() -> None:
    """glibc would keep what is free in the heaps of threads."""
    with contextlib.suppress(AttributeError, OSError, TypeError):  # on any other C library
        ctypes.CDLL(None).malloc_trim(0)
