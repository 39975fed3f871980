import runpy
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from fastapi.testclient import TestClient
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

EXAMPLE = Path(__file__).parents[2] / "examples" / "semantic_search.py"
DOCUMENTS = {
    "baking bread": "Knead the dough for ten minutes, then let it rise.",
    "when does the boat depart": "The ferry leaves the harbour at dawn.",
    "my laptop will not turn on": "If the computer has no power, check its battery and charger.",
}


@pytest.mark.download
def test_finds_documents_by_meaning():
    example = runpy.run_path(EXAMPLE)
    try:
        vocabulary = hf_hub_download(example["REPOSITORY"], "tokenizer.json")
        path = hf_hub_download(example["REPOSITORY"], "onnx/model.onnx")
    except OSError as error:
        pytest.skip(f"cannot fetch MiniLM: {error}")
    oracle = onnxruntime.InferenceSession(path)
    tokenizer = Tokenizer.from_file(vocabulary)
    tokenizer.padding = None
    tokenizer = tokenizer.compile()

    def embed(text):
        ids = np.int64([tokenizer.encode(text).ids])
        feed = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        vector = oracle.run(None, feed)[0][0].mean(0)
        return vector / np.linalg.norm(vector)

    with TestClient(example["app"]) as client:
        assert client.get("/search", params={"q": "anything"}).json() == []
        assert client.post("/documents", json=list(DOCUMENTS.values())).json() == {"documents": 3}
        for query, document in DOCUMENTS.items():
            (hit,) = client.get("/search", params={"q": query, "limit": 1}).json()
            assert hit["text"] == document
            assert hit["score"] == pytest.approx(embed(query) @ embed(document), abs=1e-4)
        assert client.post("/documents", json=["word " * 2000]).json() == {"documents": 4}
        assert client.post("/documents", json=[]).json() == {"documents": 4}
        assert client.get("/search", params={"q": ""}).status_code == 422
