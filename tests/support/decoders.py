"""Tiny language models with random weights, their tokenizers, and an oracle for what they say."""

import json

import numpy as np
import onnx
import tokenizers

from tests.support.models import parse_model

SPECIALS = ["<s>", "</s>", "<pad>"]
BOS, EOS = 0, 1
WIDTH, HEADS, CONTEXT = 16, 2, 1024
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def _tokenizer(pieces, merges, *, byte_fallback=False, **parts):
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    first = {"SpecialToken": {"id": "<s>", "type_id": 0}}
    a, b = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    names = [*SPECIALS, *pieces, *(left + right for left, right in merges)]
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": index, "content": name, "special": True, **flags}
            for index, name in enumerate(SPECIALS)
        ],
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [first, a],
            "pair": [first, a, b],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [BOS], "tokens": ["<s>"]}},
        },
        "model": {
            "type": "BPE",
            "byte_fallback": byte_fallback,
            "vocab": {name: index for index, name in enumerate(names)},
            "merges": [list(pair) for pair in merges],
        },
        **parts,
    }


_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
_METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": True}
_WORD_MERGES = [("▁", "a"), ("a", "b"), ("▁a", "b"), ("▁", "▁")]
_LETTERS = [
    chr(code) for code in (*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100 + 68))
]

TOKENIZERS = {
    # The last two merges are the start of "€" after a blank, and its end before an "a".
    "byte_level": _tokenizer(
        _LETTERS,
        [("Ġ", "a"), ("a", "b"), ("Ã", "©"), ("Ġ", "â"), ("¬", "a")],
        pre_tokenizer=_BYTES,
        decoder=_BYTES,
    ),
    "byte_fallback": _tokenizer(
        [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁abé"],
        _WORD_MERGES,
        byte_fallback=True,
        pre_tokenizer=_METASPACE,
        decoder={
            "type": "Sequence",
            "decoders": [
                {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
                {"type": "ByteFallback"},
                {"type": "Fuse"},
                {"type": "Strip", "content": " ", "start": 1, "stop": 0},
            ],
        },
    ),
    "metaspace": _tokenizer(
        "▁abé€😀\n", _WORD_MERGES, pre_tokenizer=_METASPACE, decoder=_METASPACE
    ),
}
VOCABULARY = 272
"""A little more than any of the tokenizers has, as in real models."""


def library_tokenizer(kind="byte_level"):
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(TOKENIZERS[kind]))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def _weights():
    random = np.random.default_rng(0)
    shapes = {
        "words": (VOCABULARY, WIDTH),
        "places": (CONTEXT, WIDTH),
        **dict.fromkeys(("wq", "wk", "wv", "wo"), (WIDTH, WIDTH)),
        "head": (WIDTH, VOCABULARY),
    }
    return {name: random.normal(0, 0.7, shape).astype(np.float32) for name, shape in shapes.items()}


WEIGHTS = _weights()


def decoder_model(
    *,
    inputs="int64[B, T] attention_mask, int64[B, S] position_ids",
    at="at = Identity(position_ids)",
    logits="float",
    past="past_key_values.0.",
    present="present.0.",
):
    """One layer of attention with a cache. `at` makes the positions from the other `inputs`."""
    cache = f"float[B, {HEADS}, {{}}, {WIDTH // HEADS}]"

    def heads(name):
        return f"""{name}1 = MatMul(x, w{name}) {name}2 = Reshape({name}1, split)
            {name} = Transpose <perm = [0, 2, 1, 3]> ({name}2)"""

    text = f"""
        decoder (int64[B, S] input_ids, {inputs},
            {cache.format("P")} "{past}key", {cache.format("P")} "{past}value")
        => ({logits}[B, S, {VOCABULARY}] logits,
            {cache.format("T")} "{present}key", {cache.format("T")} "{present}value") {{
            {at}
            word = Gather(words, input_ids) place = Gather(places, at) x = Add(word, place)
            {heads("q")} {heads("k")} {heads("v")}
            "{present}key" = Concat <axis = 2> ("{past}key", k)
            "{present}value" = Concat <axis = 2> ("{past}value", v)
            keys = Transpose <perm = [0, 1, 3, 2]> ("{present}key")
            products = MatMul(q, keys) scores = Mul(products, scale)
            sizes = Shape("{present}key") total = Gather(sizes, two)
            before = Shape("{past}key") first = Gather(before, two)
            columns = Range(zero, total, one) row = Range(first, total, one)
            rows = Unsqueeze(row, last) visible = LessOrEqual(columns, rows)
            bias = Where(visible, nothing, hidden) masked = Add(scores, bias)
            shares = Softmax(masked) mixed = MatMul(shares, "{present}value")
            turned = Transpose <perm = [0, 2, 1, 3]> (mixed) joined = Reshape(turned, join)
            update = MatMul(joined, wo) small = Mul(update, scale) y = Add(x, small)
            wide = MatMul(y, head) logits = Cast <to = {10 if logits == "float16" else 1}> (wide)
        }}"""
    numbers = {"zero": 0, "one": 1, "two": 2, "last": [-1]}
    shapes = {"split": [0, 0, HEADS, WIDTH // HEADS], "join": [0, 0, WIDTH]}
    reals = {"scale": np.float32(0.125), "nothing": np.float32(0), "hidden": np.float32(-np.inf)}
    return parse_model(text, **WEIGHTS, **numbers, **shapes, **reals)


def logits_of(tokens, first_place=0):
    """At each position of a whole sequence, in numpy and with no cache."""
    w = {name: value.astype(np.float64) for name, value in WEIGHTS.items()}
    x = w["words"][tokens] + w["places"][first_place:][: len(tokens)]
    q, k, v = ((x @ w[f"w{n}"]).reshape(len(x), HEADS, -1).transpose(1, 0, 2) for n in "qkv")
    scores = np.where(np.tri(len(x), dtype=bool), q @ k.transpose(0, 2, 1) / 8, -np.inf)
    shares = np.exp(scores - scores.max(-1, keepdims=True))
    mixed = (shares / shares.sum(-1, keepdims=True)) @ v
    return (x + mixed.transpose(1, 0, 2).reshape(x.shape) @ w["wo"] / 8) @ w["head"]


def assert_greedy(prompt, tokens, tolerance=1e-3):
    """Each token was the likeliest, or in a near tie with it."""
    logits = logits_of([*prompt, *tokens[:-1]])[len(prompt) - 1 :]
    assert (logits.max(1) - logits[np.arange(len(tokens)), tokens]).max() <= tolerance


def write_folder(folder, model=None, *, file="model.onnx", tokenizer="byte_level", **configs):
    """The hub's layout. `configs` are JSON files by their stems, and None leaves one out."""
    usual = {
        "tokenizer": TOKENIZERS.get(tokenizer),
        "config": {"max_position_embeddings": CONTEXT},
        "tokenizer_config": {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE},
    }
    (folder / file).parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model or decoder_model(), folder / file)
    for stem, content in (usual | configs).items():
        if content is not None:
            (folder / f"{stem}.json").write_text(json.dumps(content), encoding="utf-8")
    return folder
