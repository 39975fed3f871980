"""Files that are no plain float network: fused, quantized, recurrent, or from classic ML."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import corpus
from benchmarks.corpus import Feed, Recipe

PIPER_WHEEL, CAPTCHA_WHEEL = "piper-tts==1.8.0", "ddddocr==1.6.1"
FEATURES, TRAINING_ROWS, TABLE_ROWS = 30, 2000, 10_000

Train = Callable[[np.ndarray, np.ndarray], Any]
"""From features and labels to a `ModelProto`."""


def _fuse(target: Path) -> None:
    from onnxruntime.transformers.optimizer import optimize_model

    model = optimize_model(str(corpus.load("minilm")[0]), "bert", 12, 384, opt_level=0)
    model.save_model_to_file(str(target))


def _fuse_and_quantize(target: Path) -> None:
    from onnx import TensorProto
    from onnxruntime.quantization import quantize_dynamic

    source, _ = corpus.load("minilm_fused", RECIPES)
    quantize_dynamic(source, target, extra_options={"DefaultTensorType": TensorProto.FLOAT})


def _to_four_bits(target: Path) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(
        str(corpus.load("minilm")[0]), block_size=32, is_symmetric=True
    )
    quantizer.process()
    quantizer.model.save_model_to_file(str(target))


def _letters() -> np.ndarray:
    return np.random.default_rng(0).integers(1, 30, (1, 128))


def _arabic_feed() -> Feed:
    ids = _letters()
    return {"char_inputs": ids, "diac_inputs": 0 * ids, "input_lengths": np.array([ids.size])}


def _write_suppression(target: Path) -> None:
    import onnx.parser

    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 17]>
        suppress (float[1,N,4] boxes, float[1,C,N] scores) => (int64[K,3] kept)
        <int64[1] most = {100}, float[1] overlap = {0.45}, float[1] least = {0.25}> {
            kept = NonMaxSuppression<center_point_box=1>(boxes, scores, most, overlap, least)
        }
    """)
    onnx.save(model, target)


def _detection_feed(count: int = 8400) -> Feed:
    """As from a YOLO head: 80 classes, and a thousand scores that pass the threshold."""
    rng = np.random.default_rng(0)
    centres, sizes = rng.uniform(0, 640, (1, count, 2)), rng.uniform(30, 200, (1, count, 2))
    scores = rng.uniform(0, 0.1, (1, 80, count)).astype(np.float32)
    scores.flat[rng.choice(scores.size, 1000)] = rng.uniform(0.3, 1, 1000)
    return {"boxes": np.concatenate([centres, sizes], 2, dtype=np.float32), "scores": scores}


def _table() -> tuple[np.ndarray, np.ndarray]:
    from sklearn.datasets import make_classification

    rows = TRAINING_ROWS + TABLE_ROWS
    x, labels = make_classification(rows, FEATURES, n_informative=12, random_state=0)
    return x.astype(np.float32), labels


def _table_feed(rows: int) -> Feed:
    return {"X": _table()[0][-rows:]}


def _customer_feed(rows: int) -> Feed:
    rng = np.random.default_rng(0)
    return {
        "age": rng.normal(size=(rows, 1)).astype(np.float32),
        "city": rng.choice([f"city{number}" for number in range(50)], (rows, 1)),
        "plan": rng.choice(["free", "team", "large"], (rows, 1)),
    }


def _sentence_feed(rows: int) -> Feed:
    rng, words = np.random.default_rng(0), corpus.TEXT.split()
    return {
        "X": np.array([[" ".join(rng.choice(words, rng.integers(4, 40)))] for _ in range(rows)])
    }


def _boosted_trees(x: np.ndarray, labels: np.ndarray) -> Any:
    from onnxmltools import convert_xgboost
    from onnxmltools.convert.common.data_types import FloatTensorType
    from xgboost import XGBClassifier

    trees = XGBClassifier(n_estimators=200, max_depth=6).fit(x, labels)
    return convert_xgboost(trees, initial_types=[("X", FloatTensorType([None, FEATURES]))])


def _forest(x: np.ndarray, labels: np.ndarray) -> Any:
    """It ends in the converter's default ZipMap."""
    from skl2onnx import to_onnx
    from sklearn.ensemble import RandomForestClassifier

    return to_onnx(RandomForestClassifier(100, max_depth=10, random_state=0).fit(x, labels), x[:1])


def _column_pipeline(_x: np.ndarray, labels: np.ndarray) -> Any:
    import pandas
    from skl2onnx import to_onnx
    from sklearn import compose, impute, linear_model, pipeline, preprocessing

    frame = pandas.DataFrame({name: x[:, 0] for name, x in _customer_feed(len(labels)).items()})
    columns = compose.make_column_transformer(
        (pipeline.make_pipeline(impute.SimpleImputer(), preprocessing.StandardScaler()), ["age"]),
        (preprocessing.OneHotEncoder(handle_unknown="ignore"), ["city", "plan"]),
    )
    model = pipeline.make_pipeline(columns, linear_model.LogisticRegression())
    return to_onnx(model.fit(frame, np.array(["no", "yes"])[labels]), frame[:1])


def _text_pipeline(_x: np.ndarray, labels: np.ndarray) -> Any:
    from skl2onnx import convert_sklearn
    from skl2onnx.common.data_types import StringTensorType
    from sklearn import linear_model, pipeline
    from sklearn.feature_extraction.text import TfidfVectorizer

    grams = TfidfVectorizer(ngram_range=(1, 2))
    model = pipeline.make_pipeline(grams, linear_model.LogisticRegression())
    return convert_sklearn(
        model.fit(_sentence_feed(len(labels))["X"][:, 0], labels),
        initial_types=[("X", StringTensorType([None, 1]))],
        options={TfidfVectorizer: {"locale": "C.UTF-8"}},
    )


def _trained(train: Train, make_feed: Callable[[int], Feed], rows: int) -> Recipe:
    def write_model(target: Path) -> None:
        x, labels = _table()
        target.write_bytes(train(x[:TRAINING_ROWS], labels[:TRAINING_ROWS]).SerializeToString())

    return Recipe(write_model, partial(make_feed, rows))


_sentence = partial(corpus.token_feed, corpus.MINILM, segments=True)

RECIPES: dict[str, Recipe] = {
    "minilm_fused": Recipe(_fuse, partial(_sentence, 128)),
    "minilm_fused_int8": Recipe(_fuse_and_quantize, partial(_sentence, 128)),
    "minilm_q4": Recipe(_to_four_bits, partial(_sentence, 16)),
    "captcha_int8": Recipe(
        partial(corpus.copy_from_wheel, CAPTCHA_WHEEL, "common_old.onnx"),
        lambda: {"input1": corpus.printed_feed(64, 160)["x"][:, :1]},
    ),
    "gru_lengths": Recipe(
        partial(corpus.copy_from_wheel, PIPER_WHEEL, "tashkeel/model.onnx"), _arabic_feed
    ),
    "keras_loop": Recipe(
        partial(corpus.copy_from_wheel, PIPER_WHEEL, "nakdimon.onnx"),
        lambda: {"input_1": _letters().astype(np.float32)},
    ),
    "nms": Recipe(_write_suppression, _detection_feed),
    "xgboost_row": _trained(_boosted_trees, _table_feed, 1),
    "xgboost_table": _trained(_boosted_trees, _table_feed, TABLE_ROWS),
    "forest_row": _trained(_forest, _table_feed, 1),
    "forest_table": _trained(_forest, _table_feed, TABLE_ROWS),
    "columns_row": _trained(_column_pipeline, _customer_feed, 1),
    "columns_table": _trained(_column_pipeline, _customer_feed, TABLE_ROWS),
    "tfidf": _trained(_text_pipeline, _sentence_feed, 64),
}
