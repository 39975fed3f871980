"""Models from families that the main corpus lacks, and how to export each."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import corpus
from benchmarks.corpus import Feed, Recipe

DECODER = "HuggingFaceTB/SmolLM2-135M-Instruct"
DINO = "facebook/dinov2-small"
T5 = "google-t5/t5-small"
VOICE = ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
WHISPER = "openai/whisper-tiny"
PROMPT = "A lighthouse keeper's day begins with"


def _photo_feed(dtype: str = "float32") -> Feed:
    return {"pixel_values": corpus.photos()[corpus.PHOTOS[0]].astype(dtype)}


def _sweep_feed() -> Feed:
    """The spectrogram of a rising tone, five seconds long."""
    from transformers import AutoFeatureExtractor

    rate = 16000
    seconds = np.arange(5 * rate) / rate
    wave = 0.3 * np.sin(2 * np.pi * 200 * seconds * (1 + seconds))
    extractor = AutoFeatureExtractor.from_pretrained(WHISPER)
    return dict(extractor(wave, sampling_rate=rate, return_tensors="np"))


def _phoneme_feed() -> Feed:
    """Forty phonemes, spoken without the noise that no two runtimes would draw alike."""
    ids = np.random.default_rng(0).integers(14, 60, (1, 40))
    return {
        "input": ids,
        "input_lengths": np.array([40]),
        "scales": np.array([0, 1, 0], np.float32),
    }


def _decoder_feed(batch: int = 1, past: int = 0) -> Feed:
    """The prompt, and a cache that holds `past` positions."""
    from transformers import AutoConfig, AutoTokenizer

    config = AutoConfig.from_pretrained(DECODER)
    ids = np.array(AutoTokenizer.from_pretrained(DECODER)([PROMPT] * batch)["input_ids"], np.int64)
    feed = {"input_ids": ids, "attention_mask": np.ones((batch, past + ids.shape[1]), np.int64)}
    shape = (batch, config.num_key_value_heads, past, config.head_dim)
    for layer in range(config.num_hidden_layers):
        feed[f"past.{layer}.key"] = np.zeros(shape, np.float32)
        feed[f"past.{layer}.value"] = np.zeros(shape, np.float32)
    return feed


def _export(
    model: Any,
    forward: Callable[..., Any],
    sample: Feed,
    target: Path,
    *,
    axes: Mapping[str, Any],
    outputs: list[str],
    opset: int,
) -> None:
    import torch

    class Wrapper(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, *inputs: torch.Tensor) -> Any:
            return forward(self.model, *inputs)

    torch.onnx.export(
        Wrapper().eval(),
        tuple(torch.tensor(x) for x in sample.values()),
        target,
        input_names=list(sample),
        output_names=outputs,
        dynamic_shapes=(tuple(axes[name] for name in sample),),
        opset_version=opset,
        external_data=False,
        verbose=False,
    )


def _export_decoder(opset: int, target: Path) -> None:
    """From opset 23 on, attention and its norms are single nodes instead of spelt out."""
    from transformers import AutoModelForCausalLM, DynamicCache

    def forward(model: Any, ids: Any, mask: Any, *past: Any) -> tuple[Any, ...]:
        cache = DynamicCache(zip(past[::2], past[1::2], strict=True))
        logits = model(input_ids=ids, attention_mask=mask, past_key_values=cache).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))

    # The exporter would take a size of zero or one for a constant.
    sample = _decoder_feed(batch=2, past=3)
    axes = {name: {0: "batch", 2: "past"} for name in sample}
    axes |= {"input_ids": {0: "batch", 1: "new"}, "attention_mask": {0: "batch", 1: "total"}}
    outputs = ["logits", *(name.replace("past", "present") for name in list(sample)[2:])]
    model = AutoModelForCausalLM.from_pretrained(DECODER, dtype="float32")
    _export(model, forward, sample, target, axes=axes, outputs=outputs, opset=opset)


def _encoder(auto_class: str, repo: str, make_feed: Callable[[], Feed], part: str = "") -> Recipe:
    """A model of one input, whose dtype sets that of the weights."""

    def write_model(target: Path) -> None:
        import transformers

        ((name, x),) = make_feed().items()
        whole = getattr(transformers, auto_class).from_pretrained(repo, dtype=x.dtype.name)
        _export(
            whole.get_submodule(part),
            lambda model, batch: model(batch)[0],
            {name: np.concatenate([x, x])},
            target,
            axes={name: {0: "batch"}},
            outputs=["out"],
            opset=20,
        )

    return Recipe(write_model, make_feed)


RECIPES = {
    "dinov2": _encoder("AutoModel", DINO, _photo_feed),
    "dinov2_fp16": _encoder("AutoModel", DINO, partial(_photo_feed, "float16")),
    "piper": Recipe(partial(corpus.copy_from_hub, *VOICE), _phoneme_feed),
    "whisper_encoder": _encoder("AutoModel", WHISPER, _sweep_feed, part="encoder"),
    "t5_encoder": corpus.exported(
        "T5EncoderModel", T5, partial(corpus.token_feed, T5, 200), dynamo=False
    ),
    "smollm2": Recipe(partial(_export_decoder, 20), _decoder_feed),
    "smollm2_opset23": Recipe(partial(_export_decoder, 23), _decoder_feed),
}
