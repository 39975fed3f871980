"""Telling an encoder's folder from a generator's."""

import os

from calrt_async.formats.sources import read_model
from calrt_async.text.folder import Files
from calrt_async.text.tokenizer import tokenizers_package


def holds_encoder(source: str | os.PathLike[str], file: str | os.PathLike[str] | None) -> bool:
    """Whether it is for `load_embedder`. The model is read only if no config tells."""
    tokenizers_package()  # Either kind needs it, so its lack should not cost a download.
    files = Files(source, file)
    if files.nearest("modules.json"):  # first, since some encoders are made from decoders
        return True
    if files.nearest("genai_config.json") or files.nearest("generation_config.json"):
        return False
    # transformers calls a network without a head `...Model`.
    match files.setting("config", "architectures"):
        case [str(name)] if name.endswith("Model") and not name.endswith("HeadModel"):
            return True
    graph = read_model(files.fetch(files.file), implements=lambda *operator: True).graph
    return all(info.name != "logits" for info in graph.outputs)
