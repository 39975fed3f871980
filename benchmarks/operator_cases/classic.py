"""Classic machine learning, and strings."""

from typing import Any

import numpy as np
from onnx import numpy_helper

from benchmarks.operator_cases.case import Case, Data, normal, whole, words

ROWS, FEATURES = 2000, 32
X, IDS, WORDS = normal(ROWS, FEATURES), whole(1000, 10_000), words(10_000)
NUMBERS, VOCABULARY = list(range(1000)), [f"w{index}" for index in range(1000)]
TREES, SPLITS = 50, 63
"""Each tree is full, so that node `n` has the children `2n + 1` and `2n + 2`."""


def _case(title: str, *inputs: Any, **attributes: Any) -> Case:
    return Case(f"ai.onnx.ml.{title}", *inputs, **attributes)


def _floats(count: int) -> list[float]:
    return np.random.default_rng(count).standard_normal(count).tolist()


def _forest(prefix: str) -> dict[str, Any]:
    trees, nodes = np.indices((TREES, 2 * SPLITS + 1)).reshape(2, -1)
    is_leaf = nodes >= SPLITS
    arrays = {
        "nodes_treeids": trees,
        "nodes_nodeids": nodes,
        "nodes_featureids": (trees + nodes) % FEATURES,
        "nodes_modes": np.where(is_leaf, "LEAF", "BRANCH_LEQ"),
        "nodes_values": _floats(nodes.size),
        "nodes_truenodeids": np.where(is_leaf, 0, 2 * nodes + 1),
        "nodes_falsenodeids": np.where(is_leaf, 0, 2 * nodes + 2),
        f"{prefix}_treeids": trees[is_leaf],
        f"{prefix}_nodeids": nodes[is_leaf],
        f"{prefix}_ids": trees[is_leaf] % 3,
        f"{prefix}_weights": _floats(is_leaf.sum()),
    }
    return {key: np.asarray(values).tolist() for key, values in arrays.items()}


def _forest_with_leaves_apart() -> dict[str, Any]:
    trees, nodes = np.indices((TREES, SPLITS)).reshape(2, -1)
    ends, leaves = nodes >= SPLITS // 2, TREES * (SPLITS + 1)
    first = 2 * nodes + 1 + np.where(ends, trees * (SPLITS + 1) - SPLITS, trees * SPLITS)
    return {
        "tree_roots": list(range(0, nodes.size, SPLITS)),
        "nodes_featureids": ((trees + nodes) % FEATURES).tolist(),
        "nodes_modes": numpy_helper.from_array(np.zeros(nodes.size, np.uint8)),
        "nodes_splits": numpy_helper.from_array(np.float32(_floats(nodes.size))),
        "nodes_truenodeids": first.tolist(),
        "nodes_falsenodeids": (first + 1).tolist(),
        "nodes_trueleafs": ends.astype(int).tolist(),
        "nodes_falseleafs": ends.astype(int).tolist(),
        "leaf_targetids": [0] * leaves,
        "leaf_weights": numpy_helper.from_array(np.float32(_floats(leaves))),
    }


_MACHINE = {
    "kernel_type": "RBF",
    "kernel_params": [0.03, 0.0, 3.0],
    "support_vectors": _floats(200 * FEATURES),
    "coefficients": _floats(200),
    "rho": [0.1],
}

CASES = [
    _case("TreeEnsembleClassifier", X, outputs=2, classlabels_int64s=[0, 1, 2], **_forest("class")),
    _case("TreeEnsembleRegressor", X, n_targets=3, **_forest("target")),
    _case("TreeEnsemble", X, version=5, n_targets=1, **_forest_with_leaves_apart()),
    _case("LinearClassifier", X, outputs=2, classlabels_ints=NUMBERS[:10], intercepts=_floats(10),
          coefficients=_floats(10 * FEATURES), post_transform="SOFTMAX"),
    _case("LinearRegressor", X, coefficients=_floats(FEATURES), intercepts=[0.5]),
    _case("SVMClassifier", X, outputs=2, classlabels_ints=[0, 1], vectors_per_class=[100, 100],
          **_MACHINE),
    _case("SVMRegressor", X, n_supports=200, **_MACHINE),
    _case("ArrayFeatureExtractor", X, NUMBERS[:FEATURES:2]),
    _case("Binarizer", X),
    _case("FeatureVectorizer", X, X, inputdimensions=[FEATURES] * 2),
    _case("Imputer", X, imputed_value_floats=_floats(FEATURES), replaced_value_float=np.nan),
    _case("Normalizer", X, norm="L2"),
    _case("Scaler", X, offset=_floats(FEATURES), scale=_floats(FEATURES)),
    _case("OneHotEncoder", whole(20, ROWS), cats_int64s=NUMBERS[:20]),
    _case("LabelEncoder", IDS, keys_int64s=NUMBERS, values_floats=_floats(1000)),
    _case("LabelEncoder strings", WORDS, keys_strings=VOCABULARY, values_int64s=NUMBERS),
    _case("CategoryMapper", WORDS, cats_strings=VOCABULARY, cats_int64s=NUMBERS),
    _case("ZipMap", normal(ROWS, 3), classlabels_int64s=[0, 1, 2]),
    _case("DictVectorizer", Data(lambda _: dict.fromkeys(VOCABULARY[::4], 1.0)),
          string_vocabulary=VOCABULARY),
    _case("CastMap", Data(lambda _: dict.fromkeys(NUMBERS, 1.0))),
    Case("com.microsoft.MurmurHash3", WORDS),
    Case("com.microsoft.Tokenizer", WORDS, mark=0, mincharnum=1, pad_value="#", tokenexp="[0-9]"),
    Case("RegexFullMatch", WORDS, pattern="w[1-5]+"),
    Case("StringConcat", WORDS, WORDS),
    Case("StringNormalizer", WORDS, case_change_action="UPPER", locale="C"),
    Case("StringSplit", WORDS, outputs=2, delimiter="1"),
    Case("TfIdfVectorizer", words(100, 100), mode="TF", min_gram_length=1, max_gram_length=1,
         max_skip_count=0, ngram_counts=[0], ngram_indexes=NUMBERS, pool_strings=VOCABULARY),
]  # fmt: skip
