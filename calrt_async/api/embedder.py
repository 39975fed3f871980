"""A loaded text encoder."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from calrt_async.core.arguments import whole_number
from calrt_async.core.graph import ModelSource
from calrt_async.errors import InputError, UnsupportedError
from calrt_async.scheduler.chores import Chores
from calrt_async.scheduler.future import Future, result_or_cancel
from calrt_async.text.embedding import Embedding, Embeddings, Pipeline
from calrt_async.text.encoder import Encoder
from calrt_async.text.folder import Files
from calrt_async.text.modules import Modules
from calrt_async.text.passages import PassageReader, Texts, accept_texts
from calrt_async.text.tokenizer import tokenizers_package

if TYPE_CHECKING:
    from calrt_async.api.model import Model
    from calrt_async.scheduler.stats import Stats

log = logging.getLogger(__name__)

_MAX_BATCH = 16
_TOKENIZING_THREADS = 2


class Embedder:
    """A text encoder with its tokenizer and pooling. `Runtime.load_embedder` makes it.

    Any thread and any event loop may use it, and all their texts are batched together. It stays
    loaded until `unload`, until its runtime closes, or until nothing refers to it any more.
    """

    def __init__(
        self, model: Model, encoder: Encoder, modules: Modules, reader: PassageReader
    ) -> None:
        if encoder.width is None:  # The file leaves it open, so a trial has to show it.
            encoder.vectors(model.infer_sync(encoder.inputs(np.zeros(2, np.int64))))
        width = encoder.width or 0
        pooling = modules.after_export() if encoder.is_pooled else modules.after_tokens(width)
        self._model = model
        self._unfinished: set[Future[Embeddings]] = set()
        self._pipeline = Pipeline(
            reader=reader,
            tokenizing=Chores("calrt-tokenize", _TOKENIZING_THREADS),
            submit=lambda ids: model._submit_item(0, encoder.inputs(ids)),
            pool=lambda outputs, prompt_length: pooling.apply(
                encoder.vectors(outputs), prompt_length
            ),
            dimensions=pooling.dimensions(width),
            slots=model._slots,
            most_requests=min(model._ample_concurrency, max(model._queue.capacity // 2, 1)),
        )

    @property
    def name(self) -> str:
        """That of its folder or repository."""
        return self._model.name

    @property
    def dimensions(self) -> int:
        """The length of a vector."""
        return self._pipeline.dimensions

    @property
    def max_tokens(self) -> int:
        """The most tokens in a text, special ones included."""
        return self._pipeline.reader.max_tokens

    @property
    def closed(self) -> bool:
        return self._model.closed

    @property
    def ready(self) -> bool:
        """Whether it is loaded, and has a device that is not lost."""
        return self._model.ready

    @property
    def queue_full(self) -> bool:
        """Whether `queue_size` calls wait behind the first. More may; this is for shedding load."""
        return len(self._unfinished) > self._model._queue.capacity

    async def embed(self, texts: Texts, *, truncate: bool = False) -> Embeddings:
        """A vector for each text. Cancelling the call stops the work.

        Args:
            texts: A list of strings, or of lists of token ids, which the model gets as they are.
            truncate: Cut a text that is too long, which otherwise raises `InputError`.
        """
        return await self._start(texts, truncate)

    def embed_sync(
        self, texts: Texts, *, truncate: bool = False, timeout: float | None = None
    ) -> Embeddings:
        """Like `embed`, but blocking. A timeout (`TimeoutError`) or Ctrl-C stops the work."""
        return result_or_cancel(self._start(texts, truncate), timeout)

    def stats(self) -> Stats:
        """Those of its model, to which each text is a request."""
        return self._model.stats()

    def unload(self) -> Future[None]:
        """End unfinished calls with `ClosedError`, and free the model.

        Await the future, or call its `result`, to wait until the memory is free.
        """
        return self._model.unload(cancel=True)

    def __repr__(self) -> str:
        return repr(self._model).replace("Model", "Embedder", 1)

    def _start(self, texts: Texts, truncate: bool) -> Future[Embeddings]:
        self._model._dispatcher.check_open(self._model._queue)
        if not isinstance(truncate, bool):
            raise InputError(f"truncate must be True or False, not {truncate!r:.80}")
        embedding = Embedding(self._pipeline, accept_texts(texts), truncate)
        embedding.result._listen(None, partial(self._unfinished.discard, embedding.result))
        self._unfinished.add(embedding.result)
        return embedding.start()


def load_embedder(
    source: str | os.PathLike[str],
    file: str | os.PathLike[str] | None,
    pooling: object,
    normalize: object,
    max_batch: object,
    read: Callable[[Path, str], ModelSource],
    load: Callable[..., Model],
) -> Embedder:
    max_batch = _MAX_BATCH if max_batch is None else whole_number("max_batch", max_batch)
    tokenizers_package()  # before any download
    files = Files(source, file)
    modules, reader = Modules(files, pooling, normalize), PassageReader(files)
    whole = read(files.fetch(files.file), files.name)
    encoder = Encoder(whole.graph, by_token=modules.departs_from_export(reader.prompt_length > 0))
    if not encoder.is_pooled:
        modules.modes()  # A folder that does not say should not cost a compilation.
    needed = encoder.without_other_outputs(whole)
    try:
        model = load(needed, max_batch=max_batch)
    except UnsupportedError as error:
        model = load(needed)  # This raises again if batching was not the cause.
        log.info("%r takes its texts singly: %r", files.name, str(error))
    try:
        return Embedder(model, encoder, modules, reader)
    except BaseException:
        model.unload()
        raise
