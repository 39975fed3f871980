"""An encoder's graph as an embedder sees it: one text's tokens go in, and vectors come out."""

from collections.abc import Callable, Mapping
from functools import partial

import attrs
import numpy as np

from calrt_async.core.graph import Graph, ModelSource
from calrt_async.core.tensors import TensorInfo
from calrt_async.errors import ModelError, UnsupportedError
from calrt_async.formats.onnx_writer import export_onnx

POOLED = "sentence_embedding"
_BY_TOKEN = ("last_hidden_state", "token_embeddings")

Feed = Callable[[np.ndarray], np.ndarray]

_FEEDS: dict[str, Feed] = {
    "input_ids": lambda ids: ids,
    "attention_mask": np.ones_like,
    "token_type_ids": np.zeros_like,
    "position_ids": lambda ids: np.arange(len(ids)),
}


class Encoder:
    """It takes the graph's own pooled output, if there is one and it is not to be `by_token`."""

    def __init__(self, graph: Graph, *, by_token: bool) -> None:
        if all(info.name != "input_ids" for info in graph.inputs):
            raise UnsupportedError("the model is no text encoder: it has no input 'input_ids'")
        self._output = _choose_output(graph, by_token)
        self.is_pooled = self._output.name == POOLED
        self._rank = 2 if self.is_pooled else 3
        shape = self._output.shape or ()
        is_known = len(shape) == self._rank and isinstance(shape[-1], int) and shape[-1] > 0
        self.width = int(shape[-1] or 0) if is_known else None
        needed = (info for info in graph.inputs if info.name in _FEEDS or not info.optional)
        self._feeds = {info.name: _feed_for(info) for info in needed}

    def without_other_outputs(self, source: ModelSource) -> ModelSource:
        if len(source.graph.outputs) == 1:
            return source
        graph = attrs.evolve(source.graph, outputs=(self._output,))
        return attrs.evolve(source, graph=graph, original=partial(export_onnx, graph))

    def inputs(self, ids: np.ndarray) -> dict[str, np.ndarray]:
        return {name: feed(ids) for name, feed in self._feeds.items()}

    def vectors(self, outputs: Mapping[str, object]) -> np.ndarray:
        """Of a request for one text. Every text must give the same `width`."""
        output = outputs[self._output.name]
        is_numeric = isinstance(output, np.ndarray) and not output.dtype.hasobject
        shape = list(np.asarray(output).shape) if is_numeric else []
        if len(shape) == self._rank and shape[0] == 1 and all(shape):
            self.width = self.width or shape[-1]
            if shape[-1] == self.width:
                return np.asarray(output)[0]
        raise ModelError(
            f"the model's {self._output.name!r} should be numbers of the shape "
            f"[1, {'tokens, ' * (not self.is_pooled)}{self.width or 'width'}], not {shape}"
        )


def _choose_output(graph: Graph, by_token: bool) -> TensorInfo:
    outputs = {info.name: info for info in graph.outputs}
    if POOLED in outputs and not by_token:
        return outputs[POOLED]
    found = [outputs[name] for name in _BY_TOKEN if name in outputs][:1] or [
        info for info in graph.outputs if info.name != "logits" and len(info.shape or ()) == 3
    ]
    if len(found) == 1:
        return found[0]
    if POOLED in outputs:
        raise UnsupportedError(
            f"the model gives only its own {POOLED!r}, so its pooling cannot be changed"
        )
    advice = (
        ". A generator's folder is for `load_generator` or `calrt chat`, and a classifier's file "
        "for `load`"
    )
    raise UnsupportedError(
        f"the model is no text encoder: it needs an output {_BY_TOKEN[0]!r} or {POOLED!r}, "
        f"but gives {list(outputs)!r:.200}{advice * ('logits' in outputs)}"
    )


def _feed_for(info: TensorInfo) -> Feed:
    shape, dtype = info.shape, info.dtype or np.dtype(np.int64)
    if info.name.startswith("past_key_values.") and shape and len(shape) == 4:
        # An encoder that is made from a decoder is often exported with its cache.
        heads, depth = shape[1], shape[3]
        if isinstance(heads, int) and isinstance(depth, int):
            return lambda ids: np.zeros((1, heads, 0, depth), dtype)
    if info.name not in _FEEDS:
        raise UnsupportedError(
            f"an embedder cannot supply the model's input {info.name!r}; "
            f"it knows {', '.join(_FEEDS)}"
        )
    if shape is not None and (len(shape) != 2 or isinstance(shape[1], int)):
        raise UnsupportedError(
            f"an embedder cannot supply {info.name!r} in the shape {list(shape)}: "
            "it needs rank 2, and any length"
        )
    feed = _FEEDS[info.name]
    return lambda ids: feed(ids)[None]
