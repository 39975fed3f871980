"""SmolLM2-135M as ONNX Runtime GenAI exports it, and the same weights for llama.cpp."""

import ctypes
import shutil
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.corpus import FOLDER
from benchmarks.family_recipes import DECODER

PRECISIONS = ("int4", "fp32")


def genai_folder(precision: str = "int4") -> Path:
    return _built(f"smollm2_genai_{precision}", partial(_export, precision))


def gguf_file(precision: str) -> Path:
    whole = _built("smollm2.gguf", _write_gguf)
    return whole if precision == "fp32" else _built("smollm2.q4_0.gguf", partial(_quantize, whole))


def _built(name: str, build: Callable[[Path], None]) -> Path:
    path, unfinished = FOLDER / name, FOLDER / f"unfinished-{name}"
    if not path.exists():
        print(f"building {name} in {FOLDER}", file=sys.stderr, flush=True)
        FOLDER.mkdir(parents=True, exist_ok=True)
        shutil.rmtree(unfinished, ignore_errors=True)
        build(unfinished)
        unfinished.rename(path)
    return path


def _export(precision: str, folder: Path) -> None:
    from huggingface_hub import snapshot_download

    weights = snapshot_download(DECODER, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-e", "cpu"]
    command = [*builder, "-p", precision, "-i", weights, "-o", folder, "-c", folder / "scratch"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def _write_gguf(path: Path) -> None:
    """For timing only: it has no tokenizer, and keeps the order of the rotary pairs."""
    import gguf
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(DECODER, dtype="float32")
    sizes, writer = model.config, gguf.GGUFWriter(path, "llama")
    for add, value in (
        (writer.add_block_count, sizes.num_hidden_layers),
        (writer.add_context_length, sizes.max_position_embeddings),
        (writer.add_embedding_length, sizes.hidden_size),
        (writer.add_feed_forward_length, sizes.intermediate_size),
        (writer.add_head_count, sizes.num_attention_heads),
        (writer.add_head_count_kv, sizes.num_key_value_heads),
        (writer.add_layer_norm_rms_eps, sizes.rms_norm_eps),
        (writer.add_vocab_size, sizes.vocab_size),
        (writer.add_tokenizer_model, "none"),
    ):
        add(value)
    renaming = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, sizes.num_hidden_layers)
    for name, weight in model.named_parameters():
        writer.add_tensor(renaming.get_name(name, (".weight",)), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _quantize(whole: Path, path: Path) -> None:
    import llama_cpp

    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype, options.pure = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0, True
    if llama_cpp.llama_model_quantize(bytes(whole), bytes(path), ctypes.byref(options)):
        sys.exit(f"llama.cpp could not quantize {whole}")
