"""A step of a session, as it goes from the scheduler to whoever keeps the state."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple, Protocol

import attrs
import numpy as np

_COMPARED_ELEMENTS = 8


@attrs.frozen(eq=False, kw_only=True)
class Carry:
    """Which of a model's inputs are state. Sessions that agree on that share one object."""

    sources: Mapping[str, str | None]
    """For each state input, the output that feeds it. With None, it stays as it was last fed."""
    returned: tuple[str, ...]
    """The outputs that go back to the caller, in graph order."""
    batch_axes: Mapping[str, int]
    """Of those state inputs that have one."""
    settings: frozenset[str]
    """The inputs of fixed shape, which all rows of a batch have to share."""
    skips_blanks: bool = False
    """Whether an output of no rows leaves its state as it was, as merged decoders expect."""

    def key_of(self, inputs: Mapping[str, Any], names: Iterable[str]) -> Hashable | None:
        """Equal for steps in which the named inputs could be joined. None if they never can."""
        key: list[Hashable] = []
        for name in names:
            if type(x := inputs[name]) is not np.ndarray:
                return None
            key += (name, x.dtype, x.shape)
            if name in self.settings and x.size <= _COMPARED_ELEMENTS:
                key.append(x.tobytes())
        return tuple(key)


class State(Protocol):
    """What a session has reached. It never changes, and its memory goes with its last reference."""

    def batch_key(self, inputs: Mapping[str, Any]) -> Hashable | None:
        """Equal for steps that may run as one batch; None for one that runs alone. Be quick."""

    def read(self, name: str) -> np.ndarray:
        """What a state input would be fed. Only backends call this, and leave it unchanged."""

    def prefix(self, positions: int) -> "State | None":
        """The state as it was after that many positions of its cache, if that can be had."""


class Step(NamedTuple):
    carry: Carry
    inputs: Mapping[str, Any]
    """Checked, and private to the step. A state input is here only if it is being set."""
    state: Any
    """The `State` to start from. None at the start, when every state input is being set."""

    def value(self, name: str) -> Any:
        """Any of the model's inputs."""
        return self.inputs[name] if name in self.inputs else self.state.read(name)
