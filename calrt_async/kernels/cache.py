"""Kernels as object files: compiled once for each level of CPU, then read without numba.

numba's own cache misses edits in other files, needs a writable folder at import, takes no lock
across processes, and costs a second of imports to read. This one keeps plain object files in a
folder named after the kernel sources, the compilers and the level.
"""

import contextlib
import hashlib
import importlib.util
import logging
import os
import time
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite

from calrt_async.core.atomic_files import atomic_writer
from calrt_async.core.collector import collecting_seldom
from calrt_async.core.forks import no_fork
from calrt_async.errors import InputError
from calrt_async.kernels.target import target

logger = logging.getLogger("calrt_async.kernels")

KernelName = tuple[Any, ...]
"""A name such as "module.factory", then the parameters, whose `repr` must tell them apart."""

_DIGEST_BYTES = 32
_PATIENCE = 60  # seconds to wait for another compiler, which may have been stopped


class Entry:
    """One kernel's place in the cache."""

    def __init__(self, kernel: KernelName) -> None:
        self.name, self.parameters = kernel[0], kernel[1:]
        digest = _digest(repr(self.parameters).encode()).hex()[:24]
        self.symbol = f"{self.name.replace('.', '_')}_{digest}"
        self._path = folder() / f"{self.symbol}.o"

    def read(self) -> bytes | None:
        try:
            # Reading a pipe would block.
            content = self._path.read_bytes() if self._path.is_file() else b""
        except OSError:
            return None
        seal, code = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
        return code if seal == self._seal(code) else None

    def get(self) -> bytes:
        """The code, from the cache or else the compiler."""
        return self.get_within(_PATIENCE) or self._compile()

    def get_within(self, timeout: float) -> bytes | None:
        """The same, but None if another thread or process is still compiling it by then."""
        import filelock

        with contextlib.ExitStack() as held:
            try:
                make_folder()
                lock = filelock.FileLock(self._path.with_suffix(".lock"))
                held.enter_context(lock.acquire(timeout, poll_interval=0.01))
            except filelock.Timeout:
                return None
            except OSError:
                pass  # the lock only spares work
            return self.read() or self._compile()

    def _compile(self) -> bytes:
        logger.info("compiling kernel %s", self.name)
        start = time.perf_counter()
        with no_fork(), collecting_seldom():
            from calrt_async.kernels.native.build import compile_object

            code = compile_object(self.name, self.parameters, self.symbol)
        logger.debug("compiled kernel %s in %.2f s", self.name, time.perf_counter() - start)
        try:
            self._path.unlink(missing_ok=True)  # a link in its place must not be written through
            with atomic_writer(self._path) as file:
                file.write(self._seal(code) + code)
        except (OSError, InputError) as error:
            logger.debug("kernel %s is not cached: %s", self.name, error)
        return code

    def _seal(self, code: bytes) -> bytes:
        """Covers the file's place too: sound code for another kernel or CPU would crash."""
        return _digest(f"{folder().name}/{self._path.name}".encode() + code)


@cache
def folder() -> Path:
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    # The file that holds numba's version: reading it is far quicker than importing numba.
    numba = importlib.util.find_spec("numba")
    if numba and numba.origin:
        sources += Path(numba.origin).parent.glob("_version.py")
    identity = repr((target(), llvmlite.__version__)).encode()
    key = _digest(identity + b"".join(source.read_bytes() for source in sources))
    return Path(os.environ.get("CALRT_CACHE_DIR") or _users_folder()) / "kernels" / key.hex()[:20]


def make_folder() -> None:
    # Others may read it, since an image is often built by one user and run by another.
    folder().mkdir(mode=0o755, parents=True, exist_ok=True)


def _users_folder() -> str:
    import platformdirs

    return platformdirs.user_cache_dir("calrt-async")


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()
