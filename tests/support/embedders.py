"""A tiny encoder's folder as sentence-transformers saves one, and an oracle for its vectors."""

import json

import numpy as np
from safetensors.numpy import save_file

from tests.support.decoders import BOS, EOS, TOKENIZERS, VOCABULARY, library_tokenizer, write_folder
from tests.support.models import parse_model

WIDTH, MAX_TOKENS = 8, 64

_RANDOM = np.random.default_rng(0)
_SHAPES = {
    "words": (VOCABULARY, WIDTH),
    "places": (2 * MAX_TOKENS, WIDTH),
    "kinds": (2, WIDTH),
    **dict.fromkeys(("wq", "wv"), (WIDTH, WIDTH)),
}
_WEIGHTS = {name: _RANDOM.normal(0, 0.5, x).astype(np.float32) for name, x in _SHAPES.items()}

_FIRST, _LAST = ({"SpecialToken": {"id": name, "type_id": 0}} for name in ("<s>", "</s>"))
_A, _B = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
TOKENIZER = TOKENIZERS["byte_level"] | {
    "post_processor": {
        "type": "TemplateProcessing",
        "single": [_FIRST, _A, _LAST],
        "pair": [_FIRST, _A, _B, _LAST],
        "special_tokens": {
            name: {"id": name, "ids": [token], "tokens": [name]}
            for name, token in (("<s>", BOS), ("</s>", EOS))
        },
    },
    # Published encoders are saved with these two, which must have no effect.
    "truncation": {"direction": "Right", "max_length": 5, "strategy": "LongestFirst", "stride": 0},
    "padding": {"strategy": {"Fixed": 5}, "direction": "Right", "pad_to_multiple_of": None}
    | {"pad_id": 2, "pad_type_id": 0, "pad_token": "<pad>"},
}


def encoder_model(
    *,
    inputs="",
    outputs=f"float[B, T, {WIDTH}] last_hidden_state",
    end="last_hidden_state = Identity(h)",
):
    """One layer of attention. `end` makes the `outputs` from its result `h`."""
    return parse_model(
        f"""encoder (int64[B, T] input_ids, int64[B, T] attention_mask,
            int64[B, T] token_type_ids {inputs}) => ({outputs}) {{
            sizes = Shape(input_ids) length = Gather(sizes, one) at = Range(zero, length, one)
            word = Gather(words, input_ids) place = Gather(places, at)
            kind = Gather(kinds, token_type_ids) placed = Add(word, place) x = Add(placed, kind)
            q = MatMul(x, wq) k = Transpose <perm = [0, 2, 1]> (x) scores = MatMul(q, k)
            shares = Softmax(scores) mixed = MatMul(shares, x) update = MatMul(mixed, wv)
            mask = Cast <to = 1> (attention_mask) kept = Unsqueeze(mask, last)
            y = Add(x, update) h = Mul(y, kept) {end}
        }}""",
        **_WEIGHTS,
        zero=0,
        one=1,
        last=[-1],
        second=[1],
    )


def ids_of(text):
    return [*library_tokenizer().encode(text).ids, EOS]


def token_vectors(text):
    """Of a string or of ids, in numpy."""
    ids = ids_of(text) if isinstance(text, str) else list(text)
    w = {name: value.astype(np.float64) for name, value in _WEIGHTS.items()}
    x = w["words"][ids] + w["places"][: len(ids)] + w["kinds"][0]
    shares = np.exp(x @ w["wq"] @ x.T)
    return x + (shares / shares.sum(1, keepdims=True)) @ x @ w["wv"]


def expected_vectors(texts):
    """What the usual folder gives: each mean, at length one."""
    means = np.array([token_vectors(text).mean(0) for text in texts])
    return means / np.linalg.norm(means, axis=1, keepdims=True)


def write_encoder_folder(folder, model=None, *, modules=None, file="onnx/model.onnx", **configs):
    """`modules` follow the encoder: each a kind, a config and perhaps weights.

    With none, there is no modules.json. `configs` are as for `write_folder`.
    """
    if modules is None:
        modules = [("Pooling", {"pooling_mode_mean_tokens": True}), ("Normalize", None)]
    listed = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, (kind, config, *weights) in enumerate(modules, 1):
        path = folder / f"{index}_{kind}"
        listed.append({"path": path.name, "type": f"sentence_transformers.models.{kind}"})
        if config is not None:
            path.mkdir(parents=True, exist_ok=True)
            (path / "config.json").write_text(json.dumps(config))
        for each in weights:
            save_file(each, path / "model.safetensors")
    usual = {
        "modules": listed if modules else None,
        "config": {"max_position_embeddings": 2 * MAX_TOKENS},
        "tokenizer_config": None,
        "sentence_bert_config": {"max_seq_length": MAX_TOKENS, "do_lower_case": False},
    }
    write_folder(folder, model or encoder_model(), file=file, **(usual | configs))
    (folder / "tokenizer.json").write_text(json.dumps(TOKENIZER))
    return folder
