"""Writing a file whole or not at all."""

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from calrt_async.errors import InputError


@contextlib.contextmanager
def atomic_writer(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A binary file that replaces `path` when the block ends, and leaves no trace if it fails.

    Whoever has the old file mapped keeps its contents.
    """
    refusal = f"cannot write {os.fspath(path)!r}"
    try:
        target = Path(os.path.realpath(path))
        old_mode = target.stat().st_mode if target.exists() else None
    except (OSError, ValueError) as error:
        raise InputError(f"{refusal}: {error}") from error
    if old_mode is not None and not stat.S_ISREG(old_mode):
        raise InputError(f"{refusal}: it is not a regular file")
    partial = target.parent / f".{os.urandom(8).hex()}.partial"
    try:
        with partial.open("xb") as file:
            if old_mode is not None:
                partial.chmod(stat.S_IMODE(old_mode))
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise InputError(f"{refusal}: {error.strerror}") from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
