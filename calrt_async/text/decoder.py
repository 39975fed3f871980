"""A decoder's graph as the scheduler sees it: tokens and a state go in, logits and a state out."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from calrt_async.core.graph import Graph
from calrt_async.core.tensors import TensorInfo
from calrt_async.errors import UnsupportedError
from calrt_async.kernels.pages import POSITIONS
from calrt_async.text.chunking import Chunking, turning_length

if TYPE_CHECKING:
    from calrt_async.scheduler.future import Future
    from calrt_async.scheduler.outputs import Outputs
    from calrt_async.scheduler.steps import Stepper


@attrs.frozen
class _Role:
    """An input that decoders take."""

    ranks: tuple[int, ...]
    """Those that it may have, the usual one first."""
    values: Callable[[Sequence[int], int], Any]
    """From the new tokens, and how many came before them."""


def _positions(tokens: Sequence[int], past: int) -> np.ndarray:
    return np.arange(past, past + len(tokens))


_ROLES = {
    "input_ids": _Role((2,), lambda tokens, past: tokens),
    "attention_mask": _Role((2,), lambda tokens, past: np.ones(past + len(tokens), np.int64)),
    "position_ids": _Role((2,), _positions),
    "cache_position": _Role((1,), _positions),
    "use_cache_branch": _Role((1, 0), lambda tokens, past: past > 0),
    "num_logits_to_keep": _Role((0, 1), lambda tokens, past: 1),
    "logits_to_keep": _Role((0, 1), lambda tokens, past: 1),
}


class Signature:
    """What a graph's inputs and outputs are for. `names` has those with other than the usual."""

    def __init__(self, graph: Graph, names: Mapping[str, str]) -> None:
        self._inputs = {info.name: info for info in graph.inputs}
        self._roles = {names.get(name, name): role for name, role in _ROLES.items()}
        self.logits = names.get("logits", "logits")
        outputs = {info.name: info for info in graph.outputs}
        ids = names.get("input_ids", "input_ids")
        if ids not in self._inputs or self.logits not in outputs:
            raise UnsupportedError(
                f"the model is no text decoder: it needs an input {ids!r} and an output "
                f"{self.logits!r}, but goes from {_listed(self._inputs)} to {_listed(outputs)}. "
                "An encoder's folder is for `load_embedder` or `calrt serve`, and any model's "
                "file for `load`, `calrt run` or `calrt bench`"
            )
        width = (outputs[self.logits].shape or (None,))[-1]
        self.vocabulary = width if isinstance(width, int) else None
        self.pairs = _state_pairs(names, self._inputs)
        """Each state input with the output that feeds it. None leaves that to the usual names."""
        # A branch for steps with a cache was traced on one token, often without its causal mask.
        has_branch = names.get("use_cache_branch", "use_cache_branch") in self._inputs
        self.chunking = Chunking(not has_branch, turning_length(graph))

    def feeds(self, state: Collection[str]) -> list[tuple[str, _Role, np.dtype, int]]:
        """The name, role, dtype and rank of each input that a step has to give."""
        rest = [info for name, info in self._inputs.items() if name not in state]
        if unknown := [x.name for x in rest if x.name not in self._roles and not x.optional]:
            raise UnsupportedError(
                f"a generator cannot supply the model's inputs {_listed(unknown)}; "
                f"besides the cache, it knows {', '.join(self._roles)}"
            )
        return [self._feed(info) for info in rest if info.name in self._roles]

    def _feed(self, info: TensorInfo) -> tuple[str, _Role, np.dtype, int]:
        role = self._roles[info.name]
        rank = role.ranks[0] if info.shape is None else len(info.shape)
        is_fixed = info.shape is not None and rank == 2 and isinstance(info.shape[1], int)
        if rank not in role.ranks or is_fixed:
            raise UnsupportedError(
                f"a generator cannot supply {info.name!r} in the shape {list(info.shape or ())}: "
                f"it needs rank {role.ranks[0]}, and any length"
            )
        return info.name, role, info.dtype or np.dtype(np.int64), rank


class Decoder:
    def __init__(self, stepper: Stepper, signature: Signature) -> None:
        self._stepper = stepper
        self._feeds = signature.feeds(stepper.carry.sources)
        self._logits, self.chunking = signature.logits, signature.chunking
        self._nbytes = functools.cache(stepper.nbytes)  # It adds up every layer.

    def nbytes(self, positions: int) -> int:
        """About what the state of so many positions takes."""
        return self._nbytes(-(-positions // POSITIONS) * POSITIONS)

    def step(self, tokens: Sequence[int], past: int, state: Any) -> Future[Outputs]:
        inputs = {
            name: np.array(role.values(tokens, past), dtype, ndmin=rank, copy=None)
            for name, role, dtype, rank in self._feeds
        }
        return self._stepper.submit(inputs, state)

    def batch_of(self, outputs: Outputs) -> tuple[object, int]:
        """The batch that a step ran in, and about its size, until a member takes its next step."""
        cohort = outputs._state.cohort
        return cohort, cohort.awaited

    def last_logits(self, outputs: Outputs) -> np.ndarray:
        logits = outputs[self._logits]
        return logits.reshape(-1, logits.shape[-1])[-1]


def _state_pairs(names: Mapping[str, str], inputs: Collection[str]) -> dict[str, str] | None:
    """By a GenAI config's patterns, such as `past_%d`, unless those are the usual ones."""
    pairs = {}
    for role in filter(re.compile("past.*_names").fullmatch, names):
        past, present = names[role], names.get(role.replace("past", "present", 1), "")
        for layer in map(str, range(len(inputs))):
            pairs[past.replace("%d", layer)] = present.replace("%d", layer)
    pairs = {past: present for past, present in pairs.items() if past in inputs}
    return None if all(name.startswith("past_key_values.") for name in pairs) else pairs


def _listed(names: Collection[str], most: int = 6) -> str:
    return ", ".join(map(repr, list(names)[:most])) + ", ..." * (len(names) > most)
