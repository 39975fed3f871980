"""Targets for what a text model's folder holds."""

import functools
import json
import re
import shutil

import numpy as np

from calrt_async import Runtime
from calrt_async.text import template
from calrt_async.text.kinds import holds_encoder
from calrt_async.text.tokenizer import Tokenizer
from calrt_async.text.transcript import Transcript
from tests.fuzz.mutations import damaged_json, mutate_bytes
from tests.support.decoders import TEMPLATE, TOKENIZERS, write_folder
from tests.support.embedders import WIDTH, write_encoder_folder

_CHAT = [{"role": "system", "content": "a b"}, {"role": "user", "content": "é €"}]
_PATIENCE = 30  # in seconds. A call that never ends uses no CPU, so the campaign would not see it.

_RICH_TEMPLATE = """{% macro say(m) %}{{ m.role | upper ~ ': ' + m['content'].strip()[:9] }}
{% endmacro %}{% set n = namespace(k=2 ** 3, s='') %}{% for m in messages[1:] if m.content %}
{% set n.s = n.s ~ '%3s' % loop.index %}{% generation %}{{ say(m) * 2 }}{% endgeneration %}
{{ m | tojson(indent=1) }}{% continue %}{% endfor %}{% filter center(8) %}{{ n.s }}{% endfilter %}
{{ range(3) | map('string') | join('{:>2}'.format(n.k)) }}{{ strftime_now('%Y') }}"""
_WORDS = [
    "999999",
    "9**99",
    "1e999",
    "-1",
    "none",
    "messages",
    "self",
    "recursive",
    "loop",
    "'\\x'",
]


def _folder_target(seeds, case, use):
    """`use` gets a runtime, and a copy of one of the seeds in which one file is damaged."""
    runtime = functools.cache(lambda: Runtime(threads=1))  # made in the process that runs cases

    def attempt(rng):
        shutil.rmtree(case, ignore_errors=True)
        shutil.copytree(rng.choice(seeds), case)
        path = rng.choice(sorted(x for x in case.rglob("*.*") if x.suffix != ".onnx"))
        if path.suffix == ".json" and rng.random() < 0.9:
            path.write_text(damaged_json(json.loads(path.read_bytes()), rng))
        else:
            path.write_bytes(mutate_bytes(path.read_bytes(), rng))
        shutil.copy(path, case.with_suffix(path.suffix))
        holds_encoder(case, None)
        use(runtime(), case)

    return attempt


def generator_folder(folder, *, wide):
    names = {
        "inputs": {"input_ids": "input_ids", "past_key_names": "past_key_values.%d.key"},
        "outputs": {"logits": "logits", "present_key_names": "present.%d.key"},
    }
    decoder = {"filename": "model.onnx", **names}
    configs = {
        "genai_config": {"model": {"context_length": 99, "eos_token_id": 1, "decoder": decoder}},
        "generation_config": {"eos_token_id": [1, 2]},
        "config": {"text_config": {"n_positions": 99}},
        "special_tokens_map": {"eos_token": {"content": "</s>"}},
    }
    named = {"bos_token": "<s>", "chat_template": [{"name": "default", "template": TEMPLATE}]}
    seeds = [write_folder(folder / kind, tokenizer=kind) for kind in TOKENIZERS]
    seeds.append(write_folder(folder / "genai", tokenizer_config=named, **configs))

    def use(runtime, case):
        generator = runtime.load_generator_sync(case)
        for prompt in ("ab é", _CHAT):
            generator.generate_sync(prompt, max_tokens=4, seed=0, timeout=_PATIENCE)

    return _folder_target(seeds, folder / "case", use)


def encoder_folder(folder, *, wide):
    dense = {"in_features": WIDTH, "bias": True, "activation_function": "torch.nn.Tanh"}
    weights = {"linear.weight": np.ones((2, WIDTH), "f"), "linear.bias": np.ones(2, "f")}
    pooling = {"pooling_mode": ["mean"], "include_prompt": False}
    prompts = {"prompts": {"q": "a"}, "default_prompt_name": "q", "truncate_dim": 2}
    seeds = [
        write_encoder_folder(folder / "usual"),
        write_encoder_folder(
            folder / "full",
            modules=[("Pooling", pooling), ("Dense", dense, weights), ("Normalize", None)],
            config_sentence_transformers=prompts,
            tokenizer_config={"model_max_length": 9, "truncation_side": "left"},
            sentence_bert_config={"do_lower_case": True},
        ),
    ]

    def use(runtime, case):
        embedder = runtime.load_embedder_sync(case)
        texts = ["ab é", "a" * 70, [5, 6]]
        vectors = embedder.embed_sync(texts, truncate=True, timeout=_PATIENCE).vectors
        assert vectors.shape == (len(texts), embedder.dimensions)

    return _folder_target(seeds, folder / "case", use)


def tokenizer(folder, *, wide):
    """Each kind of model that tokenizer.json has, from text to ids and back."""
    pieces = ["<s>", "</s>", "<pad>", "a", "##b", "▁", "é"]
    flags = dict.fromkeys(("clean_text", "handle_chinese_chars", "lowercase"), True)
    word_piece = TOKENIZERS["metaspace"] | {
        "normalizer": {"type": "BertNormalizer", "strip_accents": None, **flags},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "sep": ["</s>", 1], "cls": ["<s>", 0]},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {"type": "WordPiece", "unk_token": "<pad>", "continuing_subword_prefix": "##"}
        | {"max_input_chars_per_word": 9, "vocab": {x: at for at, x in enumerate(pieces)}},
    }
    unigram = TOKENIZERS["metaspace"] | {
        "normalizer": {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "},
        "model": {"type": "Unigram", "unk_id": 2, "vocab": [[x, -1.0] for x in pieces]},
    }
    seeds = [json.dumps(x) for x in (*TOKENIZERS.values(), word_piece, unigram)]

    def attempt(rng):
        (path := folder / "case.json").write_text(damaged_json(json.loads(rng.choice(seeds)), rng))
        reader = Tokenizer(path)
        transcript = Transcript(reader, (), None)
        for token in [*reader.encode("<s>ab  é€ ", framed=True), *range(8), reader.size]:
            transcript.add(token, last=False)

    return attempt


def chat_template(folder, *, wide):
    """A word or a sign is dropped, or gives way to another."""
    pieces = re.findall(r"\w+|\s+|\W", TEMPLATE + _RICH_TEMPLATE)
    words = sorted({*filter(str.isalnum, pieces)}) + _WORDS
    if not wide:
        template.ALLOWANCE = 1 << 21

    def attempt(rng):
        changed = list(pieces)
        for _ in range(rng.randint(1, 2)):
            at = rng.randrange(len(changed))
            changed[at] = rng.choice(words if changed[at].isalnum() else ["", *pieces])
        (folder / "case.jinja").write_text("".join(changed))
        template.ChatTemplate("".join(changed), {"bos_token": "<s>"}).render(_CHAT)

    return attempt
