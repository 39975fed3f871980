"""Which fields are honoured, accepted and refused, and the form of errors."""

import json

import fastapi
import hypothesis
import pytest
from hypothesis import strategies as st
from starlette.testclient import TestClient

from calrt_async.serve import create_app

USER = {"role": "user", "content": "ab"}
GOOD = {
    "chat/completions": {"model": "chat", "messages": [USER], "max_tokens": 8, "seed": 1},
    "completions": {"model": "chat", "prompt": "ab", "max_tokens": 8, "seed": 1},
    "embeddings": {"model": "embed", "input": "ab"},
}
CHAT, COMPLETE, EMBED = GOOD


def post(client, route, **fields):
    return client.post(f"/v1/{route}", content=json.dumps(GOOD[route] | fields))


def texts(client, route=COMPLETE, **fields):
    response = post(client, route, **fields)
    assert response.status_code == 200, response.text
    return [
        x["message"]["content"] if route == CHAT else x["text"] for x in response.json()["choices"]
    ]


def assert_error(response, status, param=None):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert (error["param"], bool(error["message"])) == (param, True)


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        (CHAT, {"n": 1, "presence_penalty": 0, "frequency_penalty": 0.0, "logprobs": False}),
        (CHAT, {"tools": [], "tool_choice": "none", "parallel_tool_calls": True, "store": False}),
        (CHAT, {"response_format": {"type": "text"}, "user": "u", "temperature": 1, "top_p": 1}),
        (CHAT, {"stop": None, "stream": None, "audio": None, "new_field": None, "top_k": -1}),
        (CHAT, {"max_tokens": 100, "max_completion_tokens": 8, "stop": ""}),
        (CHAT, {"messages": [USER | {"content": [{"type": "text", "text": "ab"}], "name": "n"}]}),
        (COMPLETE, {"best_of": 1, "echo": False, "logit_bias": {}, "logprobs": None}),
        (COMPLETE, {"prompt": ["ab"], "stop": [], "stream_options": {"include_usage": True}}),
    ],
)
def test_what_means_the_default_changes_nothing(client, route, fields):
    assert texts(client, route, **fields) == texts(client, route)


@pytest.mark.parametrize(
    ("route", "fields", "param"),
    [
        (CHAT, {"tools": [{"type": "function"}]}, "tools"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"logprobs": True}, "logprobs"),
        (CHAT, {"logit_bias": {"5": 100}}, "logit_bias"),
        (CHAT, {"response_format": {"type": "json_object"}}, "response_format"),
        (CHAT, {"temprature": 0}, "temprature"),
        (CHAT, {"temperature": float("nan")}, "temperature"),
        (CHAT, {"max_tokens": 0}, "max_tokens"),
        (CHAT, {"stream_options": {"other": 1}}, "stream_options.other"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [USER, USER | {"role": "tool"}]}, "messages[1].role"),
        (CHAT, {"messages": [USER | {"tool_calls": [{}]}]}, "messages[0].tool_calls"),
        (
            CHAT,
            {"messages": [USER | {"content": [{"type": "image_url", "image_url": {}}]}]},
            "messages[0].content[0].type",
        ),
        (CHAT, {"model": "embed"}, "model"),
        (CHAT, {"model": "linear"}, "model"),
        (CHAT, {"model": None}, "model"),
        (COMPLETE, {"logprobs": 0}, "logprobs"),
        (COMPLETE, {"echo": True}, "echo"),
        (COMPLETE, {"prompt": [[0], [10**6]], "stream": True}, "prompt"),
        (COMPLETE, {"prompt": [True]}, "prompt"),
        (COMPLETE, {"prompt": ["a", "b"], "n": 65}, "prompt"),
        (EMBED, {"dimensions": 4}, "dimensions"),
        (EMBED, {"encoding_format": "int8"}, "encoding_format"),
        (EMBED, {"input": []}, "input"),
        (EMBED, {"input": ["a", "x" * 100]}, "input"),
        (EMBED, {"model": "chat"}, "model"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(client, route, fields, param):
    assert_error(post(client, route, **fields), 400, param)


def test_settings_reach_the_generator(client, served):
    settings = {"temperature": 1.5, "top_p": 0.9, "top_k": 50, "seed": 7, "max_tokens": 40}
    settings |= {"presence_penalty": 1, "frequency_penalty": 2, "ignore_eos": True}
    expected = served["chat"].generate_sync("ab", **settings).text
    assert texts(client, **settings) == [expected]
    stop = next(x for x in expected[3:] if x.isascii())
    assert texts(client, **settings, stop=stop) == [expected.partition(stop)[0]]
    assert texts(client, top_p=0) == texts(client, temperature=0) != texts(client)


def test_a_negative_seed_gives_the_same_different_choices(client):
    first = texts(client, seed=-1, n=3, ignore_eos=True)
    assert first == texts(client, seed=-1, n=3, ignore_eos=True)
    assert len(set(first)) == 3


def test_every_error_under_v1_has_openais_form(client, served):
    assert_error(post(client, CHAT, model="missing"), 404, "model")
    assert_error(client.post("/v1/responses"), 404)
    assert_error(client.get("/v1/completions"), 405)
    assert_error(client.post("/v1/completions", content=b"{"), 400)
    assert_error(post(client, COMPLETE, user="x" * (1 << 20)), 413)
    assert_error(post(client, COMPLETE, prompt="x" * (1 << 14), n=128), 413)
    outer = fastapi.FastAPI()
    outer.mount("/v1", create_app(served))
    assert_error(TestClient(outer).get("/v1/v1/nothing"), 404)
    message = TestClient(outer).get("/v1/v2/nothing").json()["error"]
    assert message.startswith("there is no route '/v2/nothing'; text goes to /v1/chat/completions")


def test_a_model_of_text_has_no_tensors(client):
    assert client.get("/v2/models/chat/ready").status_code == 200
    for response in (client.get("/v2/models/chat"), client.post("/v2/models/embed/infer")):
        assert (response.status_code, "/v1" in response.json()["error"]) == (400, True)


FIELDS = """model messages prompt input n stream stream_options include_usage temperature top_p
    top_k seed stop max_completion_tokens presence_penalty frequency_penalty logprobs tools
    dimensions encoding_format role content name type text response_format ignore_eos"""
KEYS = st.sampled_from(FIELDS.split())
VALUES = st.recursive(
    st.sampled_from(
        [None, True, False, 0, 1, 2, -1, 5e-324, 2**63, 10**400, "text", "\ud800", USER]
    )
    | st.floats()
    | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=5,
)


@hypothesis.settings(max_examples=300, deadline=None, derandomize=True, database=None)
@hypothesis.given(
    route=st.sampled_from(list(GOOD)),
    fields=st.dictionaries(KEYS, VALUES, max_size=2),
    in_message=st.booleans(),
)
def test_fuzzed_requests_never_get_a_500(client, route, fields, in_message):
    if in_message and route == CHAT:
        fields = {"messages": [USER | fields]}
    response = post(client, route, **fields)
    assert response.status_code in (200, 400, 404), response.text
    if response.status_code != 200:
        assert response.json()["error"]["message"]
    elif fields.get("stream"):
        assert response.text.endswith("data: [DONE]\n\n")
