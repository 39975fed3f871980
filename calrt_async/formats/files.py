"""Getting at the bytes of model files without copying them."""

import contextlib
import contextvars
import mmap
import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from calrt_async.errors import ModelError

Contents = bytes | mmap.mmap
PathLike = str | os.PathLike[str]

# A small file is cheaper to read than to map, and is then immune to being overwritten.
_MAP_FROM_BYTES = 1 << 20

_copies = contextvars.ContextVar[dict[Path, Contents] | None]("copies", default=None)


@contextlib.contextmanager
def private_copies() -> Iterator[None]:
    """Within the block, this thread reads each file once, and maps a copy that has no name.

    A mapping shows whatever is written to its file later, and ends the process if that shrinks.
    """
    token = _copies.set({})
    try:
        yield
    finally:
        _copies.reset(token)


def map_file(path: Path) -> Contents:
    """The read-only contents of a regular file. A mapping lasts as long as any view of it."""
    if (copies := _copies.get()) is None:
        return _contents(path, _map)
    if (key := path.absolute()) not in copies:
        copies[key] = _contents(path, _map_copy)
    return copies[key]


def _contents(path: Path, map_large: Callable[[IO[bytes]], Contents]) -> Contents:
    try:
        # Checked before opening, because opening a named pipe would block.
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise ModelError(f"{str(path)!r} is not a regular file")
        with path.open("rb") as file:
            return file.read() if status.st_size < _MAP_FROM_BYTES else map_large(file)
    except OSError as error:
        raise ModelError(f"cannot read {str(path)!r}: {error.strerror}") from error
    except ValueError as error:
        raise ModelError(f"cannot read {str(path)!r}: {error}") from error


def _map(file: IO[bytes]) -> Contents:
    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _map_copy(file: IO[bytes]) -> Contents:
    try:
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(file, copy)
            copy.flush()
            return _map(copy)
    except OSError as error:
        raise ModelError(f"cannot copy {file.name!r} to the temporary folder: {error}") from error


def release_pages(contents: Contents) -> None:
    """Stop counting what was read of a mapping as the process's memory. It can be read again."""
    if isinstance(contents, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        with contextlib.suppress(OSError):  # a process that locks its memory refuses
            contents.madvise(mmap.MADV_DONTNEED)
