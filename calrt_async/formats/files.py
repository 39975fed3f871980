"""Getting at the bytes of model files without copying them."""

import contextlib
import mmap
import os
import stat
from pathlib import Path

from calrt_async.errors import ModelError

Contents = bytes | mmap.mmap
PathLike = str | os.PathLike[str]

# A small file is cheaper to read than to map, and is then immune to being overwritten.
_MAP_FROM_BYTES = 1 << 20


def map_file(path: Path) -> Contents:
    """The read-only contents of a regular file. A mapping lasts as long as any view of it."""
    try:
        # Checked before opening, because opening a named pipe would block.
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise ModelError(f"{str(path)!r} is not a regular file")
        with path.open("rb") as file:
            if status.st_size < _MAP_FROM_BYTES:
                return file.read()
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise ModelError(f"cannot read {str(path)!r}: {error.strerror}") from error
    except ValueError as error:
        raise ModelError(f"cannot read {str(path)!r}: {error}") from error


def release_pages(contents: Contents) -> None:
    """Stop counting what was read of a mapping as the process's memory. It can be read again."""
    if isinstance(contents, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        with contextlib.suppress(OSError):  # a process that locks its memory refuses
            contents.madvise(mmap.MADV_DONTNEED)
