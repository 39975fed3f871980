"""Tree ensembles: the two ways in which ONNX writes them down, each read into a `Forest`."""

from collections.abc import Sized
from functools import cached_property

import attrs
import numpy as np

from calrt_async.core import dtypes
from calrt_async.core.tensors import TensorType
from calrt_async.errors import ModelError
from calrt_async.ops.base import Operator, operator
from calrt_async.ops.checks import require_choice
from calrt_async.ops.ml import DOMAIN
from calrt_async.ops.ml.forest import AGGREGATES, COMPARISONS, MEMBERSHIP, Forest, Votes
from calrt_async.ops.ml.scores import (
    TRANSFORMS,
    classifier_types,
    classify,
    count_rows,
    label_array,
)

Integers = tuple[int, ...]


@attrs.frozen(kw_only=True, eq=False)
class _Trees(Operator):
    nodes_falsenodeids: Integers
    nodes_featureids: Integers
    nodes_missing_value_tracks_true: Integers = ()
    nodes_truenodeids: Integers

    def __attrs_post_init__(self) -> None:
        self.forest  # noqa: B018 (builds it, so that damaged trees are refused at load)

    @cached_property
    def forest(self) -> Forest:
        return self._read_forest()

    def _read_forest(self) -> Forest:
        raise NotImplementedError

    def check(self, x: TensorType) -> None:
        count_rows(x)
        self.forest.require_features(x.shape[-1])

    def _missing_holds(self) -> np.ndarray:
        return np.array(
            self.nodes_missing_value_tracks_true or [0] * len(self.nodes_featureids), bool
        )

    def _require_one_a_node(self, *lists: Sized) -> None:
        shared = (self.nodes_falsenodeids, self.nodes_truenodeids, self._missing_holds())
        if any(len(items) != len(self.nodes_featureids) for items in (*shared, *lists)):
            raise ModelError("the lists that describe the nodes differ in length")


@operator("TreeEnsemble", domain=DOMAIN, since=5)
@attrs.frozen(kw_only=True, eq=False)
class TreeEnsemble(_Trees):
    aggregate_function: int = 1
    leaf_targetids: Integers
    leaf_weights: np.ndarray
    membership_values: np.ndarray | None = None
    n_targets: int = 1
    nodes_falseleafs: Integers
    nodes_hitrates: np.ndarray | None = None
    nodes_modes: np.ndarray
    nodes_splits: np.ndarray
    nodes_trueleafs: Integers
    post_transform: int = 0
    tree_roots: Integers

    def _read_forest(self) -> Forest:
        require_choice("aggregate_function", self.aggregate_function, range(len(AGGREGATES)))
        require_choice("post_transform", self.post_transform, range(len(TRANSFORMS)))
        modes, splits = self.nodes_modes.ravel(), self.nodes_splits.ravel()
        self._require_one_a_node(modes, splits, self.nodes_falseleafs, self.nodes_trueleafs)
        children = np.array([self.nodes_falsenodeids, self.nodes_truenodeids], np.intp)
        targets = np.array(self.leaf_targetids, np.intp)
        return Forest(
            roots=np.array(self.tree_roots, np.intp),
            children=np.where([self.nodes_falseleafs, self.nodes_trueleafs], ~children, children),
            features=np.array(self.nodes_featureids, np.intp),
            modes=modes,
            thresholds=splits,
            missing_holds=self._missing_holds(),
            members=self._members(np.flatnonzero(modes == MEMBERSHIP).tolist()),
            leaves=len(targets),
            targets=self.n_targets,
            votes=Votes(np.arange(len(targets)), targets, self.leaf_weights.ravel()),
            aggregate=AGGREGATES[self.aggregate_function],
        )

    def _members(self, branches: list[int]) -> dict[int, np.ndarray]:
        if not branches:
            return {}
        values = np.empty(0) if self.membership_values is None else self.membership_values.ravel()
        sets = np.split(values, np.flatnonzero(np.isnan(values)))
        if len(sets) < len(branches):
            raise ModelError(f"membership_values must hold {len(branches)} sets")
        return dict(zip(branches, sets, strict=False))

    def infer_types(self, x: TensorType) -> tuple[TensorType, ...]:
        return (TensorType(x.dtype, (count_rows(x), self.n_targets)),)

    def compute(self, x: np.ndarray) -> np.ndarray:
        transform = list(TRANSFORMS.values())[self.post_transform]
        return transform(self.forest.scores(x)).astype(x.dtype)


@attrs.frozen(kw_only=True, eq=False)
class _NumberedTrees(_Trees):
    """The older form: branches and leaves in one list, each named by a tree id and a node id."""

    base_values: tuple[float, ...] = ()
    base_values_as_tensor: np.ndarray | None = None
    nodes_hitrates: tuple[float, ...] = ()
    nodes_hitrates_as_tensor: np.ndarray | None = None
    nodes_modes: tuple[str, ...]
    nodes_nodeids: Integers
    nodes_treeids: Integers
    nodes_values: tuple[float, ...] = ()
    nodes_values_as_tensor: np.ndarray | None = None
    post_transform: str = "NONE"

    def _assemble(
        self,
        voters: tuple[Integers, Integers],
        targets: Integers,
        weights: np.ndarray,
        columns: int,
        aggregate: str,
    ) -> Forest:
        require_choice("post_transform", self.post_transform, TRANSFORMS)
        if len(self.base) not in (0, 1, columns):
            raise ModelError(f"expected {columns} base values, not {len(self.base)}")
        trees, splits = self.nodes_treeids, _floats(self.nodes_values, self.nodes_values_as_tensor)
        self._require_one_a_node(trees, splits, self.nodes_nodeids, self.nodes_modes)
        numbers = {"LEAF": -1} | {name: number for number, name in enumerate(COMPARISONS)}
        for mode in set(self.nodes_modes):
            require_choice("a node's mode", mode, numbers)
        modes = np.array([numbers[mode] for mode in self.nodes_modes])
        is_branch = modes >= 0
        positions = np.where(is_branch, is_branch.cumsum() - 1, -(~is_branch).cumsum())
        names = zip(trees, self.nodes_nodeids, strict=True)
        position_of = dict(zip(names, positions.tolist(), strict=True))

        def find(tree_ids: Integers, node_ids: Integers) -> np.ndarray:
            """A node that does not exist gets a position past the end, which `Forest` refuses."""
            keys = zip(tree_ids, node_ids, strict=False)
            return np.array([position_of.get(key, len(trees)) for key in keys], np.intp)

        leaves = ~find(*voters)
        if (leaves < 0).any():
            raise ModelError("a weight belongs to a node that is not a leaf")
        children = [find(trees, self.nodes_falsenodeids), find(trees, self.nodes_truenodeids)]
        return Forest(
            roots=positions[np.unique(trees, return_index=True)[1]],
            children=np.array(children)[:, is_branch],
            features=np.array(self.nodes_featureids, np.intp)[is_branch],
            modes=modes[is_branch],
            thresholds=splits[is_branch],
            missing_holds=self._missing_holds()[is_branch],
            leaves=int(np.count_nonzero(~is_branch)),
            targets=columns,
            votes=Votes(leaves, np.array(targets, np.intp), weights),
            aggregate=aggregate,
        )

    @cached_property
    def base(self) -> np.ndarray:
        return _floats(self.base_values, self.base_values_as_tensor)

    def _scores(self, x: np.ndarray) -> np.ndarray:
        return self.forest.scores(x) + (self.base if self.base.size else 0)


@operator("TreeEnsembleRegressor", domain=DOMAIN)
@attrs.frozen(kw_only=True, eq=False)
class TreeEnsembleRegressor(_NumberedTrees):
    aggregate_function: str = "SUM"
    n_targets: int = 1
    target_ids: Integers
    target_nodeids: Integers
    target_treeids: Integers
    target_weights: tuple[float, ...] = ()
    target_weights_as_tensor: np.ndarray | None = None

    def _read_forest(self) -> Forest:
        voters = (self.target_treeids, self.target_nodeids)
        weights = _floats(self.target_weights, self.target_weights_as_tensor)
        forest = self._assemble(
            voters, self.target_ids, weights, self.n_targets, self.aggregate_function
        )
        if self.n_targets != 1:
            return forest
        # skl2onnx repeats a leaf's number for each output of a tree whose path it gives, and
        # relies on ONNX Runtime to read only the first weight.
        firsts = np.unique(forest.votes.leaves, return_index=True)[1]
        return attrs.evolve(forest, votes=Votes(*[column[firsts] for column in forest.votes]))

    def infer_types(self, x: TensorType) -> tuple[TensorType, ...]:
        return (TensorType(dtypes.FLOAT32, (count_rows(x), self.n_targets)),)

    def compute(self, x: np.ndarray) -> np.ndarray:
        return TRANSFORMS[self.post_transform](self._scores(x)).astype(np.float32)


@operator("TreeEnsembleClassifier", domain=DOMAIN)
@attrs.frozen(kw_only=True, eq=False)
class TreeEnsembleClassifier(_NumberedTrees):
    """For two classes, exporters store only the second one's score, under either class id."""

    class_ids: Integers
    class_nodeids: Integers
    class_treeids: Integers
    class_weights: tuple[float, ...] = ()
    class_weights_as_tensor: np.ndarray | None = None
    classlabels_int64s: Integers = ()
    classlabels_strings: tuple[str, ...] = ()

    @cached_property
    def labels(self) -> np.ndarray:
        return label_array(self.classlabels_strings, self.classlabels_int64s)

    @cached_property
    def _has_one_score(self) -> bool:
        return len(self.labels) == 2 and len(set(self.class_ids)) == 1

    @cached_property
    def base(self) -> np.ndarray:
        given = _floats(self.base_values, self.base_values_as_tensor)
        return given[-1:] if self._has_one_score else given

    @cached_property
    def scores_probability(self) -> bool:
        """A forest's single score is a probability, where boosting's is a signed margin."""
        is_raw = self.post_transform == "NONE"
        return self._has_one_score and is_raw and not (self.forest.votes.weights < 0).any()

    def _read_forest(self) -> Forest:
        voters = (self.class_treeids, self.class_nodeids)
        weights = _floats(self.class_weights, self.class_weights_as_tensor)
        if self._has_one_score:
            return self._assemble(voters, (0,) * len(self.class_ids), weights, 1, "SUM")
        return self._assemble(voters, self.class_ids, weights, len(self.labels), "SUM")

    def infer_types(self, x: TensorType) -> tuple[TensorType, ...]:
        return classifier_types(x, self.labels)

    def compute(self, x: np.ndarray) -> tuple[np.ndarray, ...]:
        # Rounding first keeps a tied vote tied, though its weights are not exact fractions.
        scores = self._scores(x).astype(np.float32)
        if self.scores_probability:
            scores = np.hstack([1 - scores, scores])
        return classify(scores, self.labels, self.post_transform)


def _floats(listed: tuple[float, ...], tensor: np.ndarray | None) -> np.ndarray:
    return np.array(listed) if tensor is None else tensor.ravel()
