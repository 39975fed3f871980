"""Semantic search with MiniLM inside a FastAPI app.

    pip install '.[text]' fastapi uvicorn
    uvicorn --app-dir examples semantic_search:app

    curl localhost:8000/documents -H 'Content-Type: application/json' \
        -d '["The ferry leaves at dawn.", "Knead the dough for ten minutes."]'
    curl 'localhost:8000/search?q=baking+bread'

The model is sentence-transformers' all-MiniLM-L6-v2 (Apache 2.0), in Xenova's ONNX export.
"""

import contextlib
from collections.abc import AsyncIterator
from typing import Annotated

import numpy as np
from fastapi import Body, FastAPI, Query
from pydantic import BaseModel, Field

import calrt_async as calrt

REPOSITORY = "Xenova/all-MiniLM-L6-v2"

Text = Annotated[str, Field(min_length=1, max_length=10_000)]


class Hit(BaseModel):
    text: str
    score: float


class Index:
    def __init__(self, embedder: calrt.Embedder) -> None:
        self.embedder = embedder
        self.texts: list[str] = []
        self.vectors = np.empty((0, embedder.dimensions), np.float32)

    async def add(self, texts: list[str]) -> None:
        added = await self.embedder.embed(texts, truncate=True)
        self.texts += texts
        self.vectors = np.vstack([self.vectors, added.vectors])

    async def search(self, query: str, limit: int) -> list[Hit]:
        # This waits for only a few batches of the documents that are being indexed.
        (vector,) = (await self.embedder.embed([query], truncate=True)).vectors
        scores = self.vectors @ vector
        return [Hit(text=self.texts[i], score=scores[i]) for i in np.argsort(-scores)[:limit]]


@contextlib.asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with calrt.Runtime() as runtime:
        embedder = await runtime.load_embedder(
            f"hf://{REPOSITORY}", file="onnx/model.onnx", pooling="mean", normalize=True
        )
        app.state.index = Index(embedder)
        yield


app = FastAPI(title="Semantic search", lifespan=lifespan)


@app.post("/documents")
async def add_documents(texts: Annotated[list[Text], Body(max_length=1000)]) -> dict[str, int]:
    await app.state.index.add(texts)
    return {"documents": len(app.state.index.texts)}


@app.get("/search")
async def search(q: Text, limit: Annotated[int, Query(ge=1, le=100)] = 5) -> list[Hit]:
    return await app.state.index.search(q, limit)
