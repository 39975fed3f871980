"""Lays out a forest in the tables that `ForestRecord` describes."""

from typing import Any, NamedTuple

import numpy as np

from calrt_async.core.limits import check_size
from calrt_async.kernels.classic import (
    GROUP_TREES,
    NAN_KEY,
    TreeGroup,
    TreeTest,
    order_keys,
    scan_rows,
)
from calrt_async.kernels.table import SCRATCH_BYTES
from calrt_async.kernels.target import target
from calrt_async.ops.ml.forest import COMPARISONS, Forest, levels

_LEQ, _LT, _GTE, _GT, _EQ, _NEQ = range(len(COMPARISONS))
_HIGHEST = 2**64 - 1
_TESTS_FOR_A_STEP = 1.25  # for each lane: so many take a row as long as one step of a walk


class ForestTables(NamedTuple):
    arrays: tuple[np.ndarray, ...]
    """The record's sources, nodes, groups, votes and tests."""
    visits: int
    scans: int


class _Branches(NamedTuple):
    """Branches that all ask whether a key is above a bound. Positions are those of `Forest`."""

    children: np.ndarray
    features: np.ndarray
    bounds: np.ndarray
    nan_is_high: np.ndarray


def lay_out(forest: Forest, *, may_scan: bool) -> ForestTables | None:
    """None if a row has more keys and scores than fit in scratch memory."""
    branches = _as_bounds(forest)
    sides, keys = np.unique(2 * branches.features + branches.nan_is_high, return_inverse=True)
    sources = np.stack([sides >> 1, -(sides & 1)], axis=1, dtype=np.int64)
    row_bytes = 8 * (1 + len(sources) + forest.targets)
    if row_bytes > SCRATCH_BYTES:
        return None
    by_level = list(levels(forest.roots, branches.children))
    groups, roots, starts, votes = _group(forest, branches.children, by_level)
    tests = np.empty((0, len(TreeTest._fields)), np.int32)
    if may_scan and scan_rows() * (2 * row_bytes + 8 * GROUP_TREES) < SCRATCH_BYTES:
        first_tests, tests = _list_tests(branches, keys, by_level, groups.depth, roots, 8 * starts)
        groups = groups._replace(first_test=first_tests)

    # Each branch has a copy of its two children, so nodes may well be shared. The roots come last.
    held = np.concatenate([branches.children.T.ravel(), roots.ravel()])
    places = np.arange(len(held))
    numbers, is_leaf = 2 * places - places % 2, held < 0
    bounds = np.concatenate([branches.bounds.view(np.int64), 8 * starts[::-1]])[held]
    offsets = 8 * np.append(keys + 1, 0)[np.maximum(held, -1)]
    links = offsets | np.where(is_leaf, numbers, 4 * held) << 32
    nodes = np.hstack([bounds.reshape(-1, 2), links.reshape(-1, 2)], dtype=np.int64)
    table = np.hstack([np.stack(groups, axis=1), numbers[-roots.size :].reshape(roots.shape)])
    visits = GROUP_TREES * np.sum(groups.depth + groups.end_target - groups.first_target)
    arrays = sources, nodes, table.astype(np.int64), votes, tests
    return ForestTables(arrays, int(visits), int(np.count_nonzero(groups.first_test >= 0)))


def _unsigned_keys(numbers: np.ndarray) -> np.ndarray:
    return order_keys(numbers.astype(np.float64)).view(np.uint64) ^ np.uint64(1 << 63)


def _as_bounds(forest: Forest) -> _Branches:
    modes, thresholds = forest.modes, forest.thresholds
    holds_above = (modes == _GT) | (modes == _GTE)
    bounds = _unsigned_keys(thresholds) - ((modes == _LT) | (modes == _GTE)).astype(np.uint64)
    is_nan = np.isnan(thresholds)  # no number passes such a test
    bounds[is_nan], bounds[is_nan & holds_above] = 0, _HIGHEST - 1
    children = np.where(holds_above, forest.children, forest.children[::-1])
    nan_is_high = (forest.missing_holds == holds_above) & (modes < _EQ)

    added: list[tuple[int, int, int, int]] = []

    def search(feature: int, edges: list[int], outcomes: list[int]) -> int:
        """Add branches that find the outcome between two edges, and give the top one's position."""
        if not edges:
            return outcomes[0]
        middle = len(edges) // 2
        below = search(feature, edges[:middle], outcomes[: middle + 1])
        above = search(feature, edges[middle + 1 :], outcomes[middle + 1 :])
        added.append((below, above, feature, edges[middle]))
        return len(modes) + len(added) - 1

    for branch in np.flatnonzero(modes >= _EQ).tolist():
        search(forest.features[branch], *_stretches(forest, branch, int(bounds[branch])))
        children[0, branch], children[1, branch], _, bounds[branch] = added.pop()
    more = np.array([each[:3] for each in added], np.intp).reshape(-1, 3).T
    return _Branches(
        np.hstack([children, more[:2]]),
        np.concatenate([forest.features, more[2]]),
        np.concatenate([bounds, np.array([each[3] for each in added], np.uint64)]),
        np.pad(nan_is_high, (0, len(added))),
    )


def _stretches(forest: Forest, branch: int, own_key: int) -> tuple[list[int], list[int]]:
    """For a test of equality or membership: the keys after which it changes, and its outcomes.

    NaN has key 0 here.
    """
    outside, inside = forest.children[:, branch].tolist()
    takes_nan = forest.missing_holds[branch]
    if forest.modes[branch] == _NEQ:
        outside, inside, takes_nan = inside, outside, False
    keys = [own_key] if own_key else []
    if branch in forest.members:
        members = forest.members[branch]
        keys = np.unique(_unsigned_keys(members[~np.isnan(members)])).tolist()
    edges = [edge for key in keys for edge in (key - 1, key)]
    outcomes = [outside, *[inside, outside] * len(keys)]
    if takes_nan or not keys:
        return [0, *edges], [inside if takes_nan else outside, *outcomes]
    return edges, outcomes


def _group(
    forest: Forest, children: np.ndarray, by_level: list[np.ndarray]
) -> tuple[TreeGroup, np.ndarray, np.ndarray, np.ndarray]:
    """Puts together trees of like depth that vote for the same targets.

    Gives the groups' fields, their roots, where each leaf's target 0 would lie, and the votes.
    """
    votes, count = forest.votes, children.shape[1] + forest.leaves + 1
    # These are indexed by position, so leaves count from the back. One more fills the last group.
    depth, first, end = np.zeros(count, int), np.full(count, forest.targets), np.zeros(count, int)
    np.minimum.at(first, ~votes.leaves, votes.targets)
    np.maximum.at(end, ~votes.leaves, votes.targets + 1)
    for level in reversed(by_level):
        below = children[:, level]
        depth[level] = 1 + depth[below].max(axis=0)
        first[level], end[level] = first[below].min(axis=0), end[below].max(axis=0)
    roots = forest.roots[np.lexsort((depth[forest.roots], first[forest.roots]))]
    roots = np.pad(roots, (0, -len(roots) % GROUP_TREES), constant_values=~forest.leaves)
    roots = roots.reshape(-1, GROUP_TREES)
    ends = end[roots].max(axis=1)
    firsts = np.minimum(first[roots].min(axis=1), ends)
    groups = TreeGroup(depth[roots].max(axis=1), firsts, ends, np.full(len(roots), -1))

    for bounds, widen, of_groups in ((first, np.minimum, firsts), (end, np.maximum, ends)):
        widen.at(bounds, roots.ravel(), np.repeat(of_groups, GROUP_TREES))
        for level in by_level:
            widen.at(bounds, children[:, level].ravel(), np.tile(bounds[level], 2))
    leaves = ~np.arange(forest.leaves + 1)
    widths = np.maximum(end[leaves] - first[leaves], 0)
    starts = widths.cumsum() - widths - first[leaves]
    check_size((int(widths.sum()),), 8)
    table = forest.tally(int(widths.sum()), starts[votes.leaves] + votes.targets)
    return groups, roots, starts, table


def _list_tests(
    branches: _Branches,
    keys: np.ndarray,
    by_level: list[np.ndarray],
    depths: np.ndarray,
    roots: np.ndarray,
    offsets: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Each group's `first_test`, and the tests. `offsets` are those of the leaves' votes."""
    children, trees = branches.children, roots.ravel()
    count = children.shape[1] + len(offsets)
    first_leaf, size = np.zeros(count, int), np.zeros(count, int)
    first_leaf[~np.arange(len(offsets))] = offsets
    # A scan tells leaves apart by their votes, so it cannot take a tree that shares any node.
    uses = np.bincount(np.append(children, trees) % count, minlength=count)
    is_unfit = (uses > 1) | (first_leaf >= 2**31)
    for level in reversed(by_level):
        below = children[:, level]
        first_leaf[level], size[level] = first_leaf[below[0]], 1 + size[below].sum(axis=0)
        is_unfit[level] |= is_unfit[below].any(axis=0)
    is_unfit[~np.arange(len(offsets))] = offsets >= 2**31  # a tree of one leaf has no tests
    is_small = size[roots].sum(axis=1) <= _TESTS_FOR_A_STEP * GROUP_TREES * target().lanes * depths
    is_scanned = is_small & ~is_unfit[roots].any(axis=1)

    (chosen,), tree_of = np.nonzero(np.repeat(is_scanned, GROUP_TREES)), np.full(count, -1)
    tree_of[trees[chosen]] = chosen
    for level in by_level:
        tree_of[children[:, level]] = tree_of[level]
    listed = np.concatenate([np.empty(0, int), *by_level])
    listed, tops = listed[tree_of[listed] >= 0], trees[chosen]
    heads = TreeTest(key=0 * tops, bound=size[tops], below=first_leaf[tops], above=0 * tops)
    bodies = TreeTest(
        key=keys[listed],
        bound=_narrow_bounds(branches.bounds[listed]),
        below=first_leaf[listed],
        above=first_leaf[children[1, listed]],
    )
    owners = np.append(chosen, tree_of[listed])
    order = np.argsort(owners, kind="stable")
    first_tests = np.searchsorted(owners[order], GROUP_TREES * np.arange(len(roots)))
    tests = np.hstack([heads, bodies]).T[order].astype(np.int32)
    return np.where(is_scanned, first_tests, -1), tests


def _narrow_bounds(bounds: np.ndarray) -> Any:
    """The int32 keys that the same float32s are above."""
    finite = bounds.clip(*_unsigned_keys(np.array([-np.inf, np.inf])))
    signed = (finite ^ np.uint64(1 << 63)).view(np.int64)
    with np.errstate(over="ignore", under="ignore"):
        nearest = np.where(signed < 0, signed ^ NAN_KEY, signed).view(np.float64).astype(np.float32)
    bits = np.where(nearest == 0, 0, nearest.view(np.int32))
    return np.where(bits < 0, bits ^ 2**31 - 1, bits) - (_unsigned_keys(nearest) > bounds)
