"""The rules for classic machine learning, whose operators take a row of features at a time."""

import math
from collections.abc import Sequence

from calrt_async.compiler.row_independence.facts import BatchAxis, Entangled, Fact, NodeFacts
from calrt_async.compiler.row_independence.rules import Rule, along, with_batch_axes
from calrt_async.core.dtypes import STRING
from calrt_async.core.tensors import TensorType

_BY_VALUE = "Binarizer CategoryMapper LabelEncoder OneHotEncoder"
_BY_ROW = """
    Imputer LinearClassifier LinearRegressor Normalizer Scaler SVMClassifier SVMRegressor
    TreeEnsemble TreeEnsembleClassifier TreeEnsembleRegressor
"""

_by_value = along(lambda op, node: ())
_by_row = along(lambda op, node: [-1])


def _extractor(node: NodeFacts) -> BatchAxis | Sequence[BatchAxis | None]:
    """Classifiers also use it to look up each row's label, which puts the rows on the last axis."""
    if node[1].batch is None:
        return _by_row(node)
    node.require_fixed(but=(1,))
    batch = node.batch(1)
    inner = batch.inner * math.prod(node[1].type.shape[batch.axis + 1 :])
    return BatchAxis(len(node.shape) - 1, inner)


def _vectorizer(node: NodeFacts) -> BatchAxis:
    if any(fact and fact.type.rank < 2 for fact in node.inputs):
        raise Entangled("it takes a vector as one row")
    return with_batch_axes(node, dict.fromkeys(range(len(node.inputs)), 0))


def zipped(scores: Fact) -> Fact:
    """ZipMap's list of dictionaries, as if it were a vector of objects."""
    if scores.batch is None or scores.batch.axis or scores.type.rank != 2:
        raise Entangled("its scores are not a matrix with the rows first")
    return Fact(TensorType(STRING, scores.type.shape[:1]), scores.batch, scores.slope)


CLASSIC_RULES: dict[str, Rule] = {
    **{f"ai.onnx.ml.{name}": _by_value for name in _BY_VALUE.split()},
    **{f"ai.onnx.ml.{name}": _by_row for name in _BY_ROW.split()},
    "ai.onnx.ml.ArrayFeatureExtractor": _extractor,
    "ai.onnx.ml.FeatureVectorizer": _vectorizer,
    "com.microsoft.MurmurHash3": _by_value,
    "TfIdfVectorizer": _by_row,
}
