"""The output types of `ai.onnx.ml` operators, where the onnx package leaves them open."""

from collections.abc import Mapping
from typing import Final

import numpy as np

from calrt_async.core.dtypes import FLOAT32
from calrt_async.core.graph import Node
from calrt_async.core.tensors import Dimension, TensorInfo

ML_DOMAIN: Final = "ai.onnx.ml"
_UNKNOWN: Final = TensorInfo("", None, None)


def first_output(node: Node, types: Mapping[str, TensorInfo]) -> TensorInfo | None:
    """What holds if the node is valid: the operator itself refuses any other."""
    x = types.get(next(iter(node.inputs), ""), _UNKNOWN)
    rows = None if not x.shape else x.shape[0] if len(x.shape) > 1 else 1
    attribute = node.attributes.get
    match node.op_type:
        case "Scaler" | "Normalizer":
            return _tensor(FLOAT32, x.shape)
        case "Imputer":
            return _tensor(x.dtype, x.shape)
        case "SVMRegressor":
            return _tensor(FLOAT32, (rows, 1))
        case "LinearRegressor" | "TreeEnsembleRegressor":
            return _tensor(FLOAT32, (rows, attribute("targets", attribute("n_targets", 1))))
        case "FeatureVectorizer":
            return _tensor(FLOAT32, (rows, sum(attribute("inputdimensions", ()))))
        case "ArrayFeatureExtractor" if x.shape and len(x.shape) == 1:  # onnx leaves out an axis
            return _tensor(x.dtype, (1, None))
        case "DictVectorizer" if x.map_of:
            vocabulary = attribute("string_vocabulary") or attribute("int64_vocabulary", ())
            return _tensor(x.map_of[1], (1, len(vocabulary)))
    return None


def _tensor(dtype: np.dtype | None, shape: tuple[Dimension, ...] | None) -> TensorInfo:
    sizes = shape and tuple(None if isinstance(n, int) and n < 0 else n for n in shape)
    return TensorInfo("", dtype, sizes)
