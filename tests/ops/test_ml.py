import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import calrt_async
from calrt_async.errors import InputError, ModelError
from tests.support.differential import assert_node_agrees, normal, positional_model, run_outputs

ML = {"domain": "ai.onnx.ml"}
ROWS = np.round(normal(30, 4), 1)
MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"]
TRANSFORMS = st.sampled_from(["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"])
SEEDS = st.integers(0, 99)


def forest(seed, prefix, targets, *, signed=True):
    """Three full trees of seven nodes, whose leaves each vote for every target."""
    rng = np.random.default_rng(seed)
    nodes = [(tree, node) for tree in range(3) for node in range(7)]
    votes = [(*name, target) for name in nodes if name[1] > 2 for target in range(targets)]
    trees, leaves, target_ids = zip(*votes, strict=True)
    return {
        "nodes_treeids": [tree for tree, _ in nodes],
        "nodes_nodeids": [node for _, node in nodes],
        "nodes_modes": [str(rng.choice(MODES)) if node < 3 else "LEAF" for _, node in nodes],
        "nodes_truenodeids": [2 * node + 1 if node < 3 else 0 for _, node in nodes],
        "nodes_falsenodeids": [2 * node + 2 if node < 3 else 0 for _, node in nodes],
        "nodes_featureids": rng.integers(0, 4, 21).tolist(),
        "nodes_values": rng.choice(ROWS.ravel(), 21).tolist(),
        "nodes_missing_value_tracks_true": rng.integers(0, 2, 21).tolist(),
        f"{prefix}_treeids": trees,
        f"{prefix}_nodeids": leaves,
        f"{prefix}_ids": target_ids,
        f"{prefix}_weights": rng.uniform(-0.3 * signed, 0.3, len(votes)).tolist(),
    }


@given(
    seed=SEEDS, targets=st.integers(1, 3), rule=st.sampled_from(["SUM", "AVERAGE", "MIN", "MAX"])
)
def test_tree_regressor_with_missing_values(seed, targets, rule):
    x = np.where(ROWS > 1, np.nan, ROWS)
    options = {"n_targets": targets, "aggregate_function": rule, "base_values": [0.5] * targets}
    assert_node_agrees(
        "TreeEnsembleRegressor", x, **forest(seed, "target", targets), **options, **ML
    )


@given(seed=SEEDS, transform=TRANSFORMS)
def test_tree_classifier(seed, transform):
    options = {"classlabels_strings": ["a", "b", "c"], "post_transform": transform, "outputs": 2}
    assert_node_agrees("TreeEnsembleClassifier", ROWS, **forest(seed, "class", 3), **options, **ML)


@pytest.mark.parametrize(("signed", "transform"), [(False, "NONE"), (True, "LOGISTIC")])
def test_two_classes_from_one_score(signed, transform):
    trees = forest(0, "class", 1, signed=signed)
    options = {"classlabels_int64s": [0, 1], "post_transform": transform, "outputs": 2}
    assert_node_agrees("TreeEnsembleClassifier", ROWS, **trees, **options, **ML)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("nodes_truenodeids", 0, "cycle"),
        ("nodes_truenodeids", 99, "does not exist"),
        ("nodes_featureids", 4, "feature 4"),
        ("target_ids", 1, "target"),
        ("target_nodeids", 0, "not a leaf"),
    ],
)
def test_damaged_trees_are_refused(name, value, message):
    trees = forest(0, "target", 1)
    trees[name] = [value, *trees[name][1:]]
    with pytest.raises(ModelError, match=message):
        run_outputs("TreeEnsembleRegressor", ROWS, n_targets=1, **trees, **ML)


@given(transform=TRANSFORMS)
def test_linear_models(transform):
    weights = {"coefficients": normal(12).tolist(), "intercepts": normal(3).tolist()}
    options = {"post_transform": transform, **weights, **ML}
    assert_node_agrees("LinearClassifier", ROWS, classlabels_ints=[5, 7, 9], outputs=2, **options)
    assert_node_agrees("LinearRegressor", ROWS, targets=3, **options)


KERNELS = ["LINEAR", "POLY", "RBF", "SIGMOID"]


def machine(kernel, vectors, classes):
    return {
        "kernel_type": kernel,
        "kernel_params": [0.3, 0.5, 2.0],
        "support_vectors": normal(4 * vectors).tolist(),
        "coefficients": normal(vectors * (classes - 1), seed=1).tolist(),
        "rho": normal(classes * (classes - 1) // 2).tolist(),
        **ML,
    }


@pytest.mark.parametrize("one_class", [0, 1])
@pytest.mark.parametrize("kernel", KERNELS)
def test_support_vector_regression(kernel, one_class):
    options = machine(kernel, vectors=5, classes=2)
    assert_node_agrees("SVMRegressor", ROWS, n_supports=5, one_class=one_class, **options)


@given(kernel=st.sampled_from(KERNELS), classes=st.integers(2, 4), calibrated=st.booleans())
def test_support_vector_classification(kernel, classes, calibrated):
    counts = [2, 1, 3, 2][:classes]
    options = machine(kernel, sum(counts), classes) | {"classlabels_ints": range(classes)}
    if calibrated:
        slopes, shifts = normal(2, len(options["rho"]), seed=2)
        options |= {"prob_a": (-1 - np.abs(slopes)).tolist(), "prob_b": shifts.tolist()}
    assert_node_agrees("SVMClassifier", ROWS, vectors_per_class=counts, outputs=2, **options)


def test_near_neighbours_far_from_the_origin_do_not_cancel():
    vectors = 5000 + 1000 * normal(70, 4)
    x, weights = vectors[::7] + normal(10, 4), normal(70)
    options = {"kernel_type": "RBF", "kernel_params": [0.25, 0.0, 0.0], "rho": [0.0], **ML}
    options |= {"support_vectors": vectors.ravel().tolist(), "coefficients": weights.tolist()}
    (y,) = run_outputs("SVMRegressor", x, n_supports=70, **options)
    squares = np.square(x[:, None].astype(float) - vectors).sum(axis=2)
    np.testing.assert_allclose(y[:, 0], np.exp(-0.25 * squares) @ weights, rtol=1e-5)


WORDS = np.array([["b", "z"], ["a", "b"]], object)
GAPS = np.where(ROWS > 1, np.nan, ROWS)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes"),
    [
        ("ArrayFeatureExtractor", [ROWS[0], [[3], [0]]], {}),
        ("Scaler", [ROWS], {"offset": [1.0, 2.0, 3.0, 4.0], "scale": [2.0, 1.0, 0.5, 3.0]}),
        ("Imputer", [GAPS], {"imputed_value_floats": [7.0], "replaced_value_float": np.nan}),
        (
            "Imputer",
            [[[1, 2], [2, 1]]],
            {"imputed_value_int64s": [7, 8], "replaced_value_int64": 1},
        ),
        *(("Normalizer", [ROWS], {"norm": norm}) for norm in ("MAX", "L1", "L2")),
        ("FeatureVectorizer", [ROWS, normal(30, 5)], {"inputdimensions": [3, 6]}),
        ("OneHotEncoder", [WORDS], {"cats_strings": ["a", "b"]}),
        ("OneHotEncoder", [[3, 9, 1]], {"cats_int64s": [1, 3]}),
        ("CategoryMapper", [WORDS], {"cats_strings": ["a", "b"], "cats_int64s": [4, 6]}),
        ("LabelEncoder", [WORDS], {"classes_strings": ["a", "b"]}),
        ("LabelEncoder", [[1, 5, -1]], {"classes_strings": ["a", "b"]}),
        ("ArrayFeatureExtractor", [ROWS, [3, 0]], {}),
        ("Binarizer", [ROWS], {"threshold": 0.5}),
        ("Imputer", [ROWS], {"imputed_value_floats": [1.0, 2, 3, 4], "replaced_value_float": 0.5}),
        ("Normalizer", [ROWS * (ROWS[:, :1] > 0)], {"norm": "L2"}),
        ("FeatureVectorizer", [ROWS, normal(30, 5)], {"inputdimensions": [4, 5]}),
        ("CategoryMapper", [[6, 5]], {"cats_strings": ["a", "b"], "cats_int64s": [4, 6]}),
    ],
)
def test_feature_steps(op_type, inputs, attributes):
    assert_node_agrees(op_type, *inputs, **attributes, **ML)


@pytest.mark.parametrize(
    ("op_type", "x", "attributes"),
    [
        ("Scaler", ROWS[:, :1], {"offset": [1.0, 2.0], "scale": [1.0, 2.0]}),
        ("Imputer", ROWS[:, :1], {"imputed_value_floats": [1.0, 2.0]}),
        ("Normalizer", ROWS[None], {}),
        ("LinearRegressor", ROWS[None], {"coefficients": [1.0] * 4}),
    ],
)
def test_features_that_would_broadcast_are_refused(op_type, x, attributes):
    with pytest.raises(ModelError, match=r"do not fit|rank"):
        run_outputs(op_type, x, **attributes, **ML)


@pytest.mark.parametrize("dtype", [np.float64, np.int64, np.int32])
def test_models_take_other_numbers_and_single_rows(dtype):
    x, labels = (3 * ROWS).astype(dtype), {"classlabels_int64s": [5, 7, 9], "outputs": 2}
    options = forest(0, "class", 3) | labels | ML
    assert_node_agrees("TreeEnsembleClassifier", x, **options)
    table, row = (run_outputs("TreeEnsembleClassifier", rows, **options)[1] for rows in (x, x[0]))
    np.testing.assert_array_equal(row, table[:1], strict=True)


def test_probit():
    options = {"coefficients": [1.0], "post_transform": "PROBIT", **ML}
    (y,) = run_outputs("LinearRegressor", np.float32([[0.5], [0.975]]), **options)
    np.testing.assert_allclose(y, [[0], [1.959964]], atol=1e-5)


def test_unknown_category():
    with pytest.raises(InputError, match="'z'"):
        run_outputs("OneHotEncoder", WORDS, cats_strings=["a", "b"], zeros=0, **ML)


@pytest.mark.parametrize("rows", [0, 1, 20])
@pytest.mark.parametrize("classes", [1, 3, 20])
def test_scores_are_named(rows, classes):
    scores, labels = normal(rows, classes), range(5, 5 + classes)
    (named,) = run_outputs("ZipMap", scores, classlabels_int64s=labels, **ML)
    assert named == [dict(zip(labels, row, strict=True)) for row in scores.tolist()]


def test_class_probabilities_reach_the_caller_as_dictionaries():
    scores = np.float32([[0.25, 0.75], [1, 0]])
    model, feed = positional_model("ZipMap", [scores], classlabels_strings=["no", "yes"], **ML)
    with calrt_async.Runtime(threads=1) as runtime:
        outputs = runtime.load_sync(model).infer_sync(feed)
    assert outputs["y0"] == [{"no": 0.25, "yes": 0.75}, {"no": 1, "yes": 0}]


def test_a_leaf_that_repeats_its_only_target_counts_once():
    trees = forest(0, "target", 2)
    trees["target_ids"] = [0] * len(trees["target_ids"])
    assert_node_agrees("TreeEnsembleRegressor", ROWS, **trees, n_targets=1, **ML)
