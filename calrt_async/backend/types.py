"""The plain objects that cross the hooks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Literal, Protocol

import attrs

if TYPE_CHECKING:
    import numpy as np

    from calrt_async.kernels.team import Seat
    from calrt_async.ops.registry import OperatorRegistry
    from calrt_async.planning.plan import StepInfo

API_VERSION = 1

PowerMode = Literal["balance", "high_performance"]


@attrs.frozen(kw_only=True)
class BackendInfo:
    name: str
    api_version: int
    """Write the number that the plugin was tested against, not `API_VERSION`."""


@attrs.frozen(kw_only=True)
class DeviceInfo:
    name: str
    """`backend:index`, such as "pcie_sim:0"."""
    type: str = "host"
    """"host", "pcie", "usb", "emu", "fpga", or a word of the plugin's own."""
    path: str = ""
    description: str = ""
    simulated: bool = False
    priority: int = 0
    """The default device is the real one of highest priority. `xg` has 100."""
    slots: int | None = None
    """How many requests may run at once; None leaves it to the thread budget."""
    precision: Literal["float32", "float16", "int8"] = "float32"
    """The coarsest arithmetic that a float32 model meets here."""
    memory_bytes: int | None = None
    sram_bytes: int | None = None
    sram_mhz: float | None = None


@attrs.frozen
class MemoryUsage:
    used: int
    peak: int


@attrs.frozen
class DeviceTensor:
    """A contiguous tensor at the start of an allocation."""

    address: int
    dtype: np.dtype
    shape: tuple[int, ...]


@attrs.frozen(kw_only=True)
class LoadOptions:
    operators: OperatorRegistry
    disable: frozenset[str] = frozenset()
    """Compiler optimisations to leave out."""
    precision: Literal["float32", "bfloat16"] = "float32"
    """The coarsest in which products of float32 may be taken. A backend is free to ignore it."""


class Host(Protocol):
    """What the core offers to an open device. Any thread may call it."""

    @property
    def threads(self) -> int:
        """The runtime's thread budget."""

    def device_lost(self) -> None:
        """The device went away, with its memory. The core still releases its models."""

    def device_returned(self) -> None:
        """The device is back, empty. The core configures its models again when they are used."""


class OnStep(Protocol):
    def __call__(
        self, step: StepInfo, start: float, end: float, /, *, modelled: float | None = None
    ) -> None:
        """Takes a step's `perf_counter` start and end, and its part of `modelled_time` if any."""


class Request(Protocol):
    """One running request. A backend fills in the times that it knows, in seconds."""

    inputs: Sequence[Any]
    """In graph order, checked, C-contiguous and private to the request. Leave them unchanged."""
    seat: Seat
    """Pass it to `Executor.run`, or poll `seat.raise_if_cancelled()` between steps."""
    on_step: OnStep | None
    """Set while tracing. Pass it to `Executor.run`."""
    transfer_time: float
    """Measured time spent on copies. The rest of the call counts as compute."""
    modelled_time: float | None
    """What a simulated device would have taken."""
    not_before: float | None
    """A `time.monotonic()` until which the core holds back the result or error, threadlessly."""

    def on_cancel(self, callback: Callable[[], object]) -> AbstractContextManager[None]:
        """Have a cancellation call `callback`, once, from the cancelling thread.

        That holds until the end of the `with` block if there is one, and otherwise until the
        future of `calrt_submit` settles.
        """
