"""Saying which extra brings a library that is missing."""

import contextlib
from collections.abc import Iterator

from calrt_async.errors import UnsupportedError


class MissingExtra(UnsupportedError, ModuleNotFoundError):
    """Both, since it comes from calls and from imports."""


@contextlib.contextmanager
def needing_extra(extra: str, feature: str) -> Iterator[None]:
    """For a block of imports."""
    try:
        yield
    except MissingExtra:
        raise
    except ImportError as error:
        # Without --upgrade, pip takes the installed calrt-async and asks no index for it.
        advice = f"pip install 'calrt-async[{extra}]'"
        raise MissingExtra(f"{feature} needs an extra: {advice} ({error})") from error
