"""Clients that leave, stall or crowd in, with the app driven as an ASGI server would."""

import json
import threading

import anyio
import pytest

from calrt_async.serve import budget, create_app
from calrt_async.text.generation import Generation
from calrt_async.text.passages import PassageReader
from calrt_async.text.pieces import MAX_UNREAD
from tests.support.gated_backend import PATIENCE, until

pytestmark = pytest.mark.anyio
LONG = {"model": "m", "prompt": [0], "max_tokens": 1000, "ignore_eos": True, "seed": 0}


class Call:
    """A client, which reads only the start of its answer until `reading` is set."""

    def __init__(self, app, body, route="completions"):
        self._app, self._route = app, route
        self._incoming = [{"type": "http.request", "body": json.dumps(body).encode()}]
        self.left, self.reading, self.sent = anyio.Event(), anyio.Event(), []

    async def run(self):
        scope = {"type": "http", "method": "POST", "path": f"/v1/{self._route}", "headers": []}
        await self._app(scope, self._receive, self._send)
        return self.sent[0]["status"], b"".join(message["body"] for message in self.sent[1:])

    async def _receive(self):
        if self._incoming:
            return self._incoming.pop()
        await self.left.wait()
        return {"type": "http.disconnect"}

    async def _send(self, message):
        if len(self.sent) > 1:
            await self.reading.wait()
        self.sent.append(message)


@pytest.fixture
def generator(runtime, chat_folder):
    return runtime.load_generator_sync(chat_folder, queue_size=2)


@pytest.fixture
def app(generator):
    return create_app({"m": generator})


@pytest.fixture
def gate(monkeypatch):
    """No token is chosen, and no passage read, until it is set."""
    gate = threading.Event()
    gate.reached = threading.Event()

    def held(original):
        def call(*arguments):
            gate.reached.set()
            assert gate.wait(PATIENCE)
            return original(*arguments)

        return call

    monkeypatch.setattr(Generation, "extend", held(Generation.extend))
    monkeypatch.setattr(PassageReader, "read", held(PassageReader.read))
    yield gate
    gate.set()


@pytest.mark.parametrize("stream", [False, True])
async def test_a_full_queue_answers_429_and_disconnects_empty_it(app, generator, gate, stream):
    calls = [Call(app, LONG | {"stream": stream}) for _ in range(3)]
    async with anyio.create_task_group() as tasks:
        for waiting, call in enumerate(calls):
            tasks.start_soon(call.run)
            await until(gate.reached.is_set)  # The scheduler now admits no other.
            await until(lambda count=waiting: generator._waiting_and_running() == (count, 1))
        status, body = await (refused := Call(app, LONG)).run()
        assert (status, json.loads(body)["error"]["code"]) == (429, "rate_limit_exceeded")
        assert (b"retry-after", b"1") in refused.sent[0]["headers"]
        for call in calls:
            call.left.set()
    gate.set()
    assert (await Call(app, LONG | {"max_tokens": 1}).run())[0] == 200
    assert generator.stats().completed <= 3


async def test_the_same_holds_for_embeddings(runtime, embed_folder, gate):
    embedder = runtime.load_embedder_sync(embed_folder, queue_size=1)
    app, asked = create_app({"m": embedder}), {"model": "m", "input": ["a", "b"]}
    calls = [Call(app, asked, "embeddings") for _ in range(2)]
    async with anyio.create_task_group() as tasks:
        for call in calls:
            tasks.start_soon(call.run)
        await until(lambda: embedder.queue_full)
        assert (await Call(app, asked, "embeddings").run())[0] == 429
        for call in calls:
            call.left.set()
    gate.set()
    assert (await Call(app, asked, "embeddings").run())[0] == 200
    assert embedder.stats().submitted == 2


@pytest.mark.parametrize("ending", ["leaves", "is dropped"])
async def test_a_slow_reader_holds_up_nobody(app, generator, monkeypatch, ending):
    slow = Call(app, LONG | {"stream": True, "n": 2})
    if ending == "is dropped":
        monkeypatch.setattr(budget, "PATIENCE_SECONDS", 0.2)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(slow.run)
        await until(lambda: slow.sent)
        assert (await Call(app, LONG | {"max_tokens": 20}).run())[0] == 200
        if ending == "leaves":
            slow.left.set()
    assert generator._waiting_and_running() == (0, 0)
    assert generator.stats().completed < 3 * MAX_UNREAD
    assert slow.sent[-1]["more_body"]  # so that it does not look whole


async def test_an_error_in_mid_stream_is_the_last_event(app, generator):
    call = Call(app, LONG | {"stream": True})

    async def interrupt():
        await until(lambda: call.sent)
        generator.unload()
        call.reading.set()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(interrupt)
        status, body = await call.run()
    *chunks, last = [json.loads(x.removeprefix(b"data: ")) for x in body.split(b"\n\n")[:-1]]
    assert (status, call.sent[-1]["more_body"]) == (200, False)
    assert all("choices" in chunk for chunk in chunks)
    assert last["error"]["type"] == "server_error"
    assert (await Call(app, LONG | {"stream": True}).run())[0] == 503
