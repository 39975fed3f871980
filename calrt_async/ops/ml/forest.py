"""Decision trees as flat arrays, walked for all rows and trees at once."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import islice
from typing import Final, NamedTuple

import attrs
import numpy as np

from calrt_async.core.limits import check_size
from calrt_async.errors import ModelError
from calrt_async.ops.checks import require_choice

COMPARISONS: Final[dict[str, np.ufunc]] = {
    "BRANCH_LEQ": np.less_equal,
    "BRANCH_LT": np.less,
    "BRANCH_GTE": np.greater_equal,
    "BRANCH_GT": np.greater,
    "BRANCH_EQ": np.equal,
    "BRANCH_NEQ": np.not_equal,
}
MEMBERSHIP: Final = len(COMPARISONS)
AGGREGATES: Final = ("AVERAGE", "SUM", "MIN", "MAX")
MAX_DEPTH: Final = 2000

_UFUNCS: Final = tuple(COMPARISONS.values())
_CHUNK_ELEMENTS: Final = 1 << 18


class Votes(NamedTuple):
    leaves: np.ndarray
    targets: np.ndarray
    weights: np.ndarray


@attrs.frozen(kw_only=True, eq=False)
class Forest:
    """A position of 0 or more is a branch; leaf `i` has position `~i`."""

    roots: np.ndarray
    children: np.ndarray  # [2, branches]: where to go if the test fails, and if it holds
    features: np.ndarray
    modes: np.ndarray  # the place of the test in COMPARISONS, or MEMBERSHIP
    thresholds: np.ndarray
    missing_holds: np.ndarray  # whether NaN passes the test
    members: Mapping[int, np.ndarray] = attrs.field(factory=dict)
    leaves: int
    targets: int
    votes: Votes
    aggregate: str

    def __attrs_post_init__(self) -> None:
        require_choice("aggregate_function", self.aggregate, AGGREGATES)
        if not self.roots.size or (self.features < 0).any():
            raise ModelError("there are no trees, or a feature index is negative")
        if not self._used_modes <= set(range(MEMBERSHIP + 1)):
            raise ModelError("a branch has an unknown mode")
        for positions in (self.roots, self.children):
            if ((positions < -self.leaves) | (positions >= len(self.features))).any():
                raise ModelError("a tree refers to a node that does not exist")
        if any(True for _ in islice(levels(self.roots, self.children), MAX_DEPTH, None)):
            raise ModelError(f"a tree has a cycle, or is more than {MAX_DEPTH} deep")
        if len({len(each) for each in self.votes}) > 1:
            raise ModelError("the lists that describe the leaves differ in length")
        check_size((max(self.targets, 0),), 8)
        targets = self.votes.targets
        if self.targets < 1 or ((targets < 0) | (targets >= self.targets)).any():
            raise ModelError(f"a leaf votes for a target that is not one of the {self.targets}")

    def tally(self, size: int, places: np.ndarray) -> np.ndarray:
        """A table with each vote in its place. Elsewhere it has what the aggregate passes over."""
        table = np.full(size, np.nan if self.aggregate in ("MIN", "MAX") else 0.0)
        table[places] = 0
        np.add.at(table, places, self.votes.weights.astype(np.float64))
        return table

    @cached_property
    def _vote_table(self) -> np.ndarray:
        check_size(shape := (self.leaves, self.targets), 8)
        places = self.votes.leaves * self.targets + self.votes.targets
        return self.tally(self.leaves * self.targets, places).reshape(shape)

    @cached_property
    def _used_modes(self) -> set[int]:
        return set(np.unique(self.modes).tolist())

    def require_features(self, count: int) -> None:
        if (self.features >= count).any():
            raise ModelError(f"the trees read feature {self.features.max()} of only {count}")

    def scores(self, x: np.ndarray) -> np.ndarray:
        """A row of targets for each row of features."""
        rows = np.atleast_2d(x)
        scores = np.empty((len(rows), self.targets))
        step = max(_CHUNK_ELEMENTS // (len(self.roots) * self.targets), 1)
        combine = {"MIN": np.fmin, "MAX": np.fmax}.get(self.aggregate, np.add)
        for start in range(0, len(rows), step):
            votes = self._vote_table[self._leaves(rows[start : start + step])]
            scores[start : start + step] = combine.reduce(votes, axis=1)
        return np.nan_to_num(scores) / (len(self.roots) if self.aggregate == "AVERAGE" else 1)

    def _leaves(self, rows: np.ndarray) -> np.ndarray:
        positions = np.tile(self.roots, len(rows))
        (walking,) = np.nonzero(positions >= 0)
        while walking.size:
            at = positions[walking]
            holds = self._test(at, rows[walking // len(self.roots), self.features[at]])
            positions[walking] = reached = self.children[holds.astype(np.intp), at]
            walking = walking[reached >= 0]
        return ~positions.reshape(len(rows), len(self.roots))

    def _test(self, at: np.ndarray, values: np.ndarray) -> np.ndarray:
        holds = np.isnan(values) & self.missing_holds[at]
        modes, thresholds = self.modes[at], self.thresholds[at]
        for mode in self._used_modes - {MEMBERSHIP}:
            holds |= (modes == mode) & _UFUNCS[mode](values, thresholds)
        for branch in np.unique(at[modes == MEMBERSHIP]) if self.members else ():
            here = at == branch
            holds[here] |= np.isin(values[here], self.members[branch])
        return holds


def levels(roots: np.ndarray, children: np.ndarray) -> Iterator[np.ndarray]:
    """The branches at each depth in turn. It never ends if they form a cycle."""
    level = roots
    while (level := np.unique(level[level >= 0])).size:
        yield level
        level = children[:, level]
