"""Published models on which nothing was tuned, and how to get each."""

from functools import partial

import numpy as np

from benchmarks.corpus import TEXT, Feed, Recipe, copy_from_wheel, exported, photo_feed, token_feed

MAGIKA_WHEEL = "magika==0.6.2"


def _tone_feed() -> Feed:
    """Three seconds of a rising tone."""
    seconds = np.arange(3 * 16000) / 16000
    return {"input_values": np.sin(2 * np.pi * 200 * seconds * (1 + seconds), dtype="f4")[None]}


def _file_feed() -> Feed:
    return {"bytes": np.resize(np.frombuffer(TEXT.encode(), np.uint8), (1, 2048)).astype(np.int32)}


def _text(auto_class: str, repo: str, length: int, *, dynamo: bool) -> Recipe:
    return exported(auto_class, repo, partial(token_feed, repo, length), dynamo=dynamo)


_image = partial(exported, "AutoModelForImageClassification", make_feed=photo_feed)

RECIPES = {
    "resnet18": _image("microsoft/resnet-18", dynamo=True),
    "vit": _image("google/vit-base-patch16-224", dynamo=False),
    "bert_ner": _text("AutoModelForTokenClassification", "dslim/bert-base-NER", 48, dynamo=False),
    "mpnet": _text("AutoModel", "sentence-transformers/all-mpnet-base-v2", 96, dynamo=False),
    "roberta": _text("AutoModel", "FacebookAI/roberta-base", 200, dynamo=False),
    "wav2vec2": exported(
        "AutoModelForCTC", "facebook/wav2vec2-base-960h", _tone_feed, dynamo=False
    ),
    "magika": Recipe(partial(copy_from_wheel, MAGIKA_WHEEL, "model.onnx"), _file_feed),
}
