"""The official `openai` client against `calrt serve` as a process of its own."""

import httpx
import numpy as np
import onnx
import openai
import pytest

from tests.serve import models
from tests.serve.clients import HOST, calrt_serve, metric, openai_client
from tests.support import decoders, embedders

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # as the client calls completions

MESSAGES = [{"role": "developer", "content": "Be brief"}, {"role": "user", "content": "Héllo €"}]
RENDERED = "<s>[system]Be brief</s>[user]Héllo €</s>[assistant]"
TOKENIZER = decoders.library_tokenizer()


def greedy(ids, count):
    tokens = list(ids)
    for _ in range(count):
        tokens.append(int(decoders.logits_of(tokens)[-1].argmax()))
    assert decoders.EOS not in tokens[len(ids) :]
    return TOKENIZER.decode(tokens[len(ids) :])


@pytest.fixture(scope="module")
def url(chat_folder, embed_folder, tmp_path_factory):
    onnx.save(models.linear(), linear := tmp_path_factory.mktemp("tensors") / "linear.onnx")
    sources = [chat_folder, f"acme/embed={embed_folder}", linear]
    with calrt_serve(*sources, "--threads=1", "--model-set=tiny-1.5.cache-mb=8") as server:
        yield f"http://{HOST}:{server.port}"


@pytest.fixture(scope="module")
def client(url):
    with openai_client(url) as client:
        yield client


def test_lists_the_models_of_text(client):
    assert [model.id for model in client.models.list()] == ["tiny-1.5", "acme/embed"]
    assert client.models.retrieve("acme/embed").id == "acme/embed"
    with pytest.raises(openai.NotFoundError) as caught:
        client.models.retrieve("linear")
    assert caught.value.code == "model_not_found"


def test_chats_whole_and_streamed(client):
    ids = TOKENIZER.encode(RENDERED, add_special_tokens=False).ids
    asked = {"model": "tiny-1.5", "messages": MESSAGES, "temperature": 0}
    whole = client.chat.completions.create(**asked, max_completion_tokens=12)
    type(whole).model_validate(whole.to_dict())
    (choice,) = whole.choices
    assert (choice.message.content, choice.finish_reason) == (greedy(ids, 12), "length")
    assert (whole.usage.prompt_tokens, whole.usage.total_tokens) == (len(ids), len(ids) + 12)

    options = {"max_tokens": 12, "stream_options": {"include_usage": True}}
    *chunks, last = client.chat.completions.create(**asked, **options, stream=True)
    for chunk in (*chunks, last):
        type(chunk).model_validate(chunk.to_dict())
    deltas = [chunk.choices[0].delta for chunk in chunks]
    assert deltas[0].role == "assistant"
    assert "".join(delta.content or "" for delta in deltas) == choice.message.content
    assert [chunk.choices[0].finish_reason for chunk in chunks[-2:]] == [None, "length"]
    assert (last.choices, last.usage.completion_tokens) == ([], 12)
    assert len({chunk.id for chunk in chunks}) == 1


def test_completes_a_list_of_prompts(client):
    prompts = [[0, 40, 41], [0, 70]]
    asked = {"model": "tiny-1.5", "prompt": prompts, "temperature": 0, "n": 2}
    expected = [greedy(ids, 16) for ids in prompts for _ in range(2)]
    whole = client.completions.create(**asked)
    type(whole).model_validate(whole.to_dict())
    assert [choice.text for choice in whole.choices] == expected
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (5, 64)
    texts = [""] * 4
    for chunk in client.completions.create(**asked, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == expected


@pytest.mark.parametrize("form", [{}, {"encoding_format": "float", "dimensions": embedders.WIDTH}])
@pytest.mark.parametrize("given", ["a €", ["one", "and another"], [0, 5, 1], [[0, 5, 1], [7]]])
def test_embeds(client, given, form):
    texts = given if isinstance(given, list) and not isinstance(given[0], int) else [given]
    answer = client.embeddings.create(model="acme/embed", input=given, **form)
    assert [each.index for each in answer.data] == list(range(len(texts)))
    vectors = [each.embedding for each in answer.data]
    np.testing.assert_allclose(vectors, embedders.expected_vectors(texts), atol=1e-5)
    assert answer.usage.total_tokens == sum(len(embedders.token_vectors(x)) for x in texts)


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_past_the_context_is_a_400(client, stream):
    messages = [{"role": "user", "content": "x" * decoders.CONTEXT}]
    with pytest.raises(openai.BadRequestError) as caught:
        client.chat.completions.create(model="tiny-1.5", messages=messages, stream=stream)
    assert (caught.value.param, caught.value.code) == ("messages", "context_length_exceeded")


def test_metrics_count_requests_and_tokens(client, url):
    names = ["prompt_tokens_total", "generated_tokens_total", "first_token_seconds_count"]
    with httpx.Client(base_url=url, trust_env=False) as web:

        def read():
            counts = [metric(web, f"calrt_{name}", "tiny-1.5") for name in names]
            return np.array([*counts, metric(web, "calrt_requests_total", "tiny-1.5", "200")])

        before = read()
        list(
            client.completions.create(model="tiny-1.5", prompt=[0, 70], temperature=0, stream=True)
        )
        assert list(read() - before) == [2, 16, 1, 1]
        assert web.get("/v2/health/ready").status_code == 200
