"""Puts kernels' machine code into this process, and compiles those that the cache lacks."""

import gc
from collections.abc import Collection, Hashable, Iterable
from functools import cache
from pathlib import Path
from typing import Any

from calrt_async.core.forks import no_fork
from calrt_async.errors import InputError
from calrt_async.kernels.cache import Entry, KernelName, folder
from calrt_async.kernels.target import target_machine

RUNNER = (("runner.run_steps",), ("runner.assist",))
"""The kernels that call all others."""
SPIN = ("spin.count_down",)
_MANY_KERNELS = 4  # take several times as long to compile as a full collection does

_addresses: dict[KernelName, int] = {}


def kernel(name: str, *parameters: Hashable) -> int:
    """The address of what `native/<module>.py`'s `<factory>(*parameters)` builds.

    `name` is "module.factory". Parameters must have a `repr` that tells them apart.
    """
    wanted = (name, *parameters)
    _load([wanted])
    return _addresses[wanted]


def load_kernels(wanted: Collection[KernelName]) -> dict[KernelName, int]:
    """The address of each kernel of a program. They compile in parallel, with the threads' own."""
    _load([*wanted, *RUNNER, SPIN])
    return {name: _addresses[name] for name in wanted}


def check_cached() -> tuple[Path, int]:
    """The cache's folder, and how many kernels this process has used, all of which it must hold."""
    used = _addresses.copy()
    if missing := sum(not Entry(name).read() for name in used):
        raise InputError(
            f"cannot write {missing} of {len(used)} kernels to {str(folder())!r}; "
            "set CALRT_CACHE_DIR to a folder that can be written"
        )
    return folder(), len(used)


def _load(wanted: Iterable[KernelName]) -> None:
    cached = {name: Entry(name).read() for name in wanted if name not in _addresses}
    codes = {name: code for name, code in cached.items() if code}
    if missing := [name for name in cached if name not in codes]:
        from calrt_async.kernels.parallel import compile_all

        codes |= compile_all(missing)
        if len(missing) >= _MANY_KERNELS:
            # What compiling leaves makes a full collection due, which would stall a request.
            gc.collect()
    if codes:
        _link(codes)


def _link(codes: dict[KernelName, bytes]) -> None:
    with no_fork():
        from llvmlite.binding import ObjectFileRef

        engine = _engine()
        for name, code in codes.items():
            symbol = Entry(name).symbol
            if not engine.get_function_address(symbol):  # another thread may have been quicker
                engine.add_object_file(ObjectFileRef.from_data(code))
                engine.finalize_object()
            _addresses[name] = engine.get_function_address(symbol)


@cache
def _engine() -> Any:
    from llvmlite import binding

    return binding.create_mcjit_compiler(binding.parse_assembly(""), target_machine())
