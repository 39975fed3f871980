"""The kernels for trees, tables and n-grams, against plain Python."""

import operator
from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import numpy_helper

from calrt_async.errors import InputError
from tests.support.engine import (
    assert_plan_is_as_if_walked,
    compile_model,
    run_guarded,
    run_native,
)
from tests.support.models import node_model

TESTS = [operator.le, operator.lt, operator.ge, operator.gt, operator.eq, operator.ne]
MEMBER = len(TESTS)
EDGES = [-np.inf, -2.5, -1e-45, -0.0, 0.0, 0.1, 1.0, 2.0, 2.0 + 1e-12, 3.0, np.inf, np.nan]
SEEDS = st.integers(0, 2**16)


def ml_model(op_type, x, **attributes):
    for name, value in attributes.items():
        if isinstance(value, np.ndarray):
            attributes[name] = numpy_helper.from_array(value)
    model = node_model(op_type, {"x": x}, domain="ai.onnx.ml", **attributes)
    model.opset_import.add(domain="ai.onnx.ml", version=5)
    return model


def random_trees(rng, dtype, branches, targets):
    """Children are later branches or any leaves, so trees are lopsided and share their nodes."""
    modes = rng.integers(0, MEMBER + 1, branches, np.uint8)
    sets = {b: rng.choice(EDGES[:-1], rng.integers(6)) for b in np.flatnonzero(modes == MEMBER)}
    trees = {
        "nodes_modes": modes,
        "nodes_splits": rng.choice(EDGES, branches).astype(dtype),
        "nodes_featureids": rng.integers(0, 3, branches).tolist(),
        "nodes_missing_value_tracks_true": rng.integers(0, 2, branches).tolist(),
        "leaf_targetids": rng.integers(0, targets, 9).tolist(),
        "leaf_weights": rng.integers(-9, 9, 9).astype(dtype),
        "tree_roots": rng.integers(0, branches, rng.integers(1, 20)).tolist(),
        "n_targets": targets,
    }
    if sets:
        members = [value for each in sets.values() for value in (*each, np.nan)]
        trees["membership_values"] = np.array(members, dtype)
    for side in ("true", "false"):
        later = np.arange(branches) + rng.integers(1, 3, branches)
        is_leaf = (later >= branches) | (rng.random(branches) < 0.1)
        trees[f"nodes_{side}leafs"] = is_leaf.astype(int).tolist()
        trees[f"nodes_{side}nodeids"] = np.where(is_leaf, later % 9, later).tolist()
    return trees, {branch: each.astype(dtype).tolist() for branch, each in sets.items()}


def plain_trees(rng, dtype, branches, targets):
    """Trees that only compare and share no node, which is what a scan takes."""
    trees, _ = random_trees(rng, dtype, branches, targets)
    trees["nodes_modes"] %= 4
    trees.pop("membership_values", None)
    count = rng.integers(1, min(branches, 19) + 1)
    free = [(side, root) for root in range(count) for side in ("true", "false")]
    for branch in range(count, branches):
        side, parent = free.pop(rng.integers(len(free)))
        trees[f"nodes_{side}leafs"][parent], trees[f"nodes_{side}nodeids"][parent] = 0, branch
        free += ("true", branch), ("false", branch)
    for leaf, (side, parent) in enumerate(free):
        trees[f"nodes_{side}leafs"][parent], trees[f"nodes_{side}nodeids"][parent] = 1, leaf
    trees["leaf_targetids"] = rng.integers(0, targets, len(free)).tolist()
    trees["leaf_weights"] = rng.integers(-9, 9, len(free)).astype(dtype)
    return trees | {"tree_roots": range(count)}, {}


def leaf_of(trees, sets, node, row):
    while True:
        x, mode = row[trees["nodes_featureids"][node]], trees["nodes_modes"][node]
        holds = x in sets[node] if mode == MEMBER else TESTS[mode](x, trees["nodes_splits"][node])
        is_sent = np.isnan(x) and trees["nodes_missing_value_tracks_true"][node]
        side = "true" if holds or is_sent else "false"
        node, is_leaf = trees[f"nodes_{side}nodeids"][node], trees[f"nodes_{side}leafs"][node]
        if is_leaf:
            return node


@given(
    seed=SEEDS,
    dtype=st.sampled_from([np.float32, np.float64]),
    branches=st.sampled_from([1, 5, 40]),
    targets=st.integers(1, 4),
    aggregate=st.integers(0, 3),
    make=st.sampled_from([random_trees, plain_trees]),
)
def test_trees_of_every_mode_on_awkward_numbers(seed, dtype, branches, targets, aggregate, make):
    rng = np.random.default_rng(seed)
    trees, sets = make(rng, dtype, branches, targets)
    x = rng.choice(EDGES, (rng.choice([0, 1, 40]), 3)).astype(dtype)
    expected = np.zeros((len(x), targets), dtype)
    for row, scores in zip(x.tolist(), expected, strict=True):
        leaves = [leaf_of(trees, sets, root, row) for root in trees["tree_roots"]]
        for target in range(targets):
            votes = [
                trees["leaf_weights"][n] for n in leaves if trees["leaf_targetids"][n] == target
            ]
            choices = sum(map(float, votes)) / len(leaves), sum(votes)
            scores[target] = (*choices, min(votes, default=0), max(votes, default=0))[aggregate]
    model = ml_model("TreeEnsemble", x, aggregate_function=aggregate, **trees)
    np.testing.assert_array_equal(run_native(model, {"x": x}), expected, strict=True)


@pytest.mark.parametrize("make", [random_trees, plain_trees])
def test_a_row_scores_alike_in_any_table(make):
    rng = np.random.default_rng(0)
    trees, _ = make(rng, np.float32, 40, 2)
    trees["leaf_weights"] = rng.standard_normal(len(trees["leaf_targetids"]), np.float32)
    rows = rng.choice(EDGES, (7, 3)).astype(np.float32)
    model = ml_model("TreeEnsemble", rows, **trees)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "N"
    program = compile_model(model)
    alone = np.vstack([run_guarded(program, {"x": row[None]})[0][0] for row in rows])
    for count in (2, 1001, 300_003):
        picked = rng.integers(0, 7, count)
        np.testing.assert_array_equal(
            run_guarded(program, {"x": rows[picked]})[0][0], alone[picked]
        )
        assert_plan_is_as_if_walked(program, [rows[picked]])


@given(
    seed=SEEDS,
    key_type=st.sampled_from([np.float32, np.float64, np.int32, np.int64]),
    value_type=st.sampled_from([np.float32, np.int64]),
    shape=st.sampled_from([(), (1,), (9,), (4, 5)]),
)
def test_numbers_are_looked_up(seed, key_type, value_type, shape):
    rng = np.random.default_rng(seed)
    if np.dtype(key_type).kind == "f":
        pool = np.array(EDGES, key_type)
    else:
        bounds = np.iinfo(key_type)
        pool = np.array([bounds.min, -7, -1, 0, 1, 5, bounds.max - 1, bounds.max], key_type)
    keys, x = rng.choice(pool, rng.integers(1, 10)), np.asarray(rng.choice(pool, shape))
    if seed % 2:  # keys that lie close together are found without a search
        keys = rng.integers(-7, 6, len(keys)).astype(key_type)
    values, default = np.arange(len(keys)).astype(value_type), np.array([-3], value_type)
    places = {str(key + 0): place for place, key in enumerate(keys.tolist())}
    expected = [places.get(str(key + 0), -3) for key in x.ravel().tolist()]
    tables = {"keys_tensor": keys, "values_tensor": values, "default_tensor": default}
    y = run_native(ml_model("LabelEncoder", x, **tables), {"x": x})
    np.testing.assert_array_equal(y, np.array(expected, value_type).reshape(shape), strict=True)


def test_an_unknown_number_is_refused_where_the_model_says_so():
    x = np.array([3, 4])
    with pytest.raises(InputError, match="OneHotEncoder"):
        run_native(ml_model("OneHotEncoder", x, cats_int64s=[1, 3], zeros=0), {"x": x})


@given(seed=SEEDS, length=st.integers(0, 9), skips=st.sampled_from([0, 1, 2**40]))
def test_n_grams_are_counted(seed, length, skips):
    rng = np.random.default_rng(seed)
    pools = [[g for g in product(range(3), repeat=n) if rng.random() < 0.5] for n in (1, 2, 3)]
    pools[2] = pools[2] or [(0, 1, 2)]
    grams, x = [gram for pool in pools for gram in pool], rng.integers(0, 4, (3, length))
    expected = np.zeros((3, len(grams)), np.float32)
    for (row, tokens), (column, gram) in product(enumerate(x.tolist()), enumerate(grams)):
        gaps = range(1, min(skips, length) + 2) if len(gram) > 1 else [1]
        spelt = [tuple(tokens[at::gap][: len(gram)]) for gap in gaps for at in range(length)]
        expected[row, column] = spelt.count(gram)
    model = node_model(
        "TfIdfVectorizer", {"x": x}, mode="TF", min_gram_length=1, max_gram_length=3,
        max_skip_count=skips, pool_int64s=[token for gram in grams for token in gram],
        ngram_counts=[0, len(pools[0]), len(pools[0]) + 2 * len(pools[1])],
        ngram_indexes=range(len(grams)),
    )  # fmt: skip
    np.testing.assert_array_equal(run_native(model, {"x": x}), expected)


def test_the_parts_of_a_split_booster_add_up_in_float64():
    feed = {
        name: np.array([1, 1e-12]) * factor for name, factor in zip("abc", (1, 2, 4), strict=True)
    }
    feed["a"] += 1e-10
    np.testing.assert_allclose(run_native(node_model("Sum", feed), feed), sum(feed.values()), 1e-15)
