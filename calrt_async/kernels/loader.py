"""Kernels as machine code: compiled once for each level of CPU, then loaded without numba.

numba's own cache misses edits in other files, needs a writable folder at import, takes no lock
across processes, and costs a second of imports to read. This one keeps plain object files in a
folder named after the kernel sources, the compilers and the level.
"""

import contextlib
import gc
import hashlib
import importlib.util
import logging
import os
import time
from collections.abc import Collection, Hashable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import platformdirs

from calrt_async.core.atomic_files import atomic_writer
from calrt_async.core.forks import no_fork
from calrt_async.errors import InputError
from calrt_async.kernels.target import target, target_machine

logger = logging.getLogger("calrt_async.kernels")

_DIGEST_BYTES = 32

_used: set[Path] = set()


KernelName = tuple[Any, ...]
"""The arguments of `kernel`."""


def load_kernels(wanted: Collection[KernelName]) -> dict[KernelName, int]:
    """The address of each."""
    return {name: kernel(*name) for name in wanted}


@cache
def kernel(name: str, *parameters: Hashable) -> int:
    """The address of what `native/<module>.py`'s `<factory>(*parameters)` builds.

    `name` is "module.factory". Parameters must have a `repr` that tells them apart.
    """
    symbol = f"{name.replace('.', '_')}_{_digest(repr(parameters).encode()).hex()[:24]}"
    code = _object_code(name, parameters, symbol)
    with no_fork():
        from llvmlite.binding import ObjectFileRef

        engine = _engine()
        if not engine.get_function_address(symbol):  # another thread may have been quicker
            engine.add_object_file(ObjectFileRef.from_data(code))
            engine.finalize_object()
        return engine.get_function_address(symbol)


def check_cached() -> tuple[Path, int]:
    """The cache's folder, and how many kernels this process has used, all of which it must hold."""
    used = _used.copy()
    if missing := sum(not _read(path) for path in used):
        raise InputError(
            f"cannot write {missing} of {len(used)} kernels to {str(_folder())!r}; "
            "set CALRT_CACHE_DIR to a folder that can be written"
        )
    return _folder(), len(used)


def _object_code(name: str, parameters: tuple[Hashable, ...], symbol: str) -> bytes:
    path = _folder() / f"{symbol}.o"
    _used.add(path)
    if code := _read(path):
        return code
    with _one_compiler_at_a_time(path):
        if code := _read(path):
            return code
        logger.info("compiling kernel %s", name)
        start = time.perf_counter()
        with no_fork(), _collector_paused():
            from calrt_async.kernels.native.build import compile_object

            code = compile_object(name, parameters, symbol)
        logger.debug("compiled kernel %s in %.2f s", name, time.perf_counter() - start)
        try:
            path.unlink(missing_ok=True)  # a link in its place must not be written through
            with atomic_writer(path) as file:
                file.write(_seal(path, code) + code)
        except (OSError, InputError) as error:
            logger.debug("kernel %s is not cached: %s", name, error)
        return code


def _read(path: Path) -> bytes | None:
    try:
        content = path.read_bytes() if path.is_file() else b""  # reading a pipe would block
    except OSError:
        return None
    seal, code = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
    return code if seal == _seal(path, code) else None


def _seal(path: Path, code: bytes) -> bytes:
    """Covers the file's place too: sound code for another kernel, CPU or release would crash."""
    return _digest(f"{path.parent.name}/{path.name}".encode() + code)


@contextlib.contextmanager
def _one_compiler_at_a_time(path: Path) -> Iterator[None]:
    """Spare other threads and processes the same work. Going on without the lock is safe."""
    import filelock

    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            # Others may read it, since an image is often built by one user and run by another.
            path.parent.mkdir(mode=0o755, parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(path.with_suffix(".lock"), timeout=60))
        yield


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """numba makes so many objects that looking for cycles among them is a tenth of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@cache
def _folder() -> Path:
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    # The file that holds numba's version: reading it is far quicker than importing numba.
    numba = importlib.util.find_spec("numba")
    if numba and numba.origin:
        sources += Path(numba.origin).parent.glob("_version.py")
    identity = repr((target(), llvmlite.__version__)).encode()
    key = _digest(identity + b"".join(source.read_bytes() for source in sources))
    root = os.environ.get("CALRT_CACHE_DIR") or platformdirs.user_cache_dir("calrt-async")
    return Path(root) / "kernels" / key.hex()[:20]


@cache
def _engine() -> Any:
    from llvmlite import binding

    return binding.create_mcjit_compiler(binding.parse_assembly(""), target_machine())


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()
