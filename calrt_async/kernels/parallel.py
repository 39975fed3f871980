"""Fills the cache from several processes, since numba compiles one function at a time in each.

All go down one list, and the cache's locks share it out. A helper that fails, or never starts,
only leaves more for the others.
"""

import contextlib
import gc
import os
import pickle
import subprocess
import sys
from collections.abc import Collection
from pathlib import Path

from calrt_async.core.cpu_budget import available_cpus
from calrt_async.kernels.cache import Entry, KernelName, folder, logger, make_folder

_MOST_HELPERS = 3  # each holds numba in memory, and more would wait for the slowest kernel anyway

# Rough times to compile, in those of an element-wise formula.
_COSTS = {
    "attention.attention": 18,
    "tile.tile": 11,
    "narrow.tile": 11,
    "winograd.convolve": 10,
    "gemm.gemm": 7,
    "slide.slide": 5,
    "attention_stream.stream": 5,
    "attention_product.product": 5,
    "recurrent.recur": 4,
    "runner.run_steps": 4,
    "runner.assist": 4,
    "sweep.sweep": 4,
}
_HELPER_COST = 16  # twice what it takes to start one


def compile_all(missing: Collection[KernelName]) -> dict[KernelName, bytes]:
    """The code of each, which also goes into the cache if that can be written."""
    kernels = sorted(missing, key=_cost, reverse=True)  # so that all finish at about the same time
    count = min(sum(map(_cost, kernels)) // _HELPER_COST, available_cpus() - 1, _MOST_HELPERS)
    with contextlib.ExitStack() as helpers:
        try:
            for _ in range(count if _can_start_python() else 0):
                _start_helper(kernels, helpers)
        except OSError as error:
            logger.debug("no helper compiles kernels: %s", error)
        untaken = {kernel: Entry(kernel).get_within(0) for kernel in kernels}
        return {kernel: code or Entry(kernel).get() for kernel, code in untaken.items()}


def _cost(kernel: KernelName) -> int:
    return _COSTS.get(kernel[0], 1)


def _can_start_python() -> bool:
    """In an application that embeds or freezes Python, `sys.executable` is the application."""
    return not hasattr(sys, "frozen") and Path(sys.executable or "").name.startswith("python")


def _start_helper(kernels: list[KernelName], helpers: contextlib.ExitStack) -> None:
    make_folder()
    if not os.access(folder(), os.W_OK):
        raise PermissionError("the cache cannot be written")
    settings = {
        "PYTHONPATH": os.pathsep.join(map(str, sys.path)),
        "CALRT_CACHE_DIR": str(folder().parents[1]),
        "OPENBLAS_NUM_THREADS": "1",  # or importing numpy starts a thread for each CPU
    }
    logger.info("compiling %d kernels with a helper process", len(kernels))
    helper = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        env=os.environ | settings,
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    helpers.enter_context(helper)
    helpers.callback(helper.kill)  # by then it has nothing left to do, though it may be importing
    assert helper.stdin is not None
    with helper.stdin:
        pickle.dump(kernels, helper.stdin)


def _help() -> None:
    gc.disable()
    kernels = pickle.load(sys.stdin.buffer)
    import calrt_async.kernels.native.build  # noqa: F401  # before taking a lock that others wait for

    for kernel in kernels:
        Entry(kernel).get_within(0)


if __name__ == "__main__":
    _help()
