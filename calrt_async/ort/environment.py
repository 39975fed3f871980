"""ONNX Runtime's functions that concern the whole process."""

import operator

from calrt_async import _version
from calrt_async.api.default_runtime import set_default_threads

__version__ = "1.32.0"
"""The release of ONNX Runtime whose interface this follows. Libraries compare it with theirs."""

seed: int | None = None
"""What `set_seed` was given."""


def set_global_thread_pool_sizes(intra_op_num_threads: int, inter_op_num_threads: int) -> None:
    """Set the one thread budget, before the first session. 0 means every CPU of the process.

    The second number has no effect.
    """
    set_default_threads(intra_op_num_threads or None)


def set_seed(value: int, /) -> None:
    """Seed the random operators of later sessions, where the model does not."""
    global seed
    seed = operator.index(value)


def get_device() -> str:
    return "CPU"


def get_version_string() -> str:
    return __version__


def get_build_info() -> str:
    return f"calrt-async {_version.__version__}, with the interface of ONNX Runtime {__version__}"


def set_default_logger_severity(severity: int, /) -> None:
    """No effect: the runtime logs through `logging`, under "calrt_async"."""


def set_default_logger_verbosity(verbosity: int, /) -> None:
    """No effect: the runtime logs through `logging`, under "calrt_async"."""


def disable_telemetry_events() -> None:
    """No effect: there is no telemetry."""


def enable_telemetry_events() -> None:
    """No effect: there is no telemetry."""


def preload_dlls(
    cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None
) -> None:
    """No effect: no provider needs a library."""
