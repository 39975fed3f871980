"""The limits on answers that the app keeps by itself, under any ASGI server."""

import json

import anyio
import pytest

from calrt_async.serve import answers, budget, create_app
from tests.serve import models

pytestmark = pytest.mark.anyio
MIB = 1 << 20


@pytest.fixture
def app(served, monkeypatch):
    monkeypatch.setattr(answers, "ANSWER_BYTES_HELD", 8 * MIB)
    return create_app(served)


async def fill(app, size, *, binary=True, stall=False, task_status=anyio.TASK_STATUS_IGNORED):
    """Return the status, and how many bytes the client took."""
    body = json.dumps(models.fill_request(size, binary)).encode()
    incoming, sent = [{"type": "http.request", "body": body}], []

    async def receive():
        return incoming.pop() if incoming else await anyio.sleep_forever()

    async def send(message):
        if stall and sent:
            task_status.started()
            await anyio.sleep_forever()
        sent.append(message)

    scope = {"type": "http", "method": "POST", "path": "/v2/models/fill/infer", "headers": []}
    await app(scope, receive, send)
    return sent[0]["status"], sum(len(message["body"]) for message in sent[1:])


async def test_one_answer_may_pass_the_limit_but_not_two(app):
    async with anyio.create_task_group() as tasks:
        await tasks.start(
            lambda task_status: fill(app, 9 * MIB, stall=True, task_status=task_status)
        )
        assert (await fill(app, 9 * MIB))[0] == 429
        assert (await fill(app, MIB // 2))[0] == 200
        assert (await fill(app, MIB // 2, binary=False))[0] == 429
        tasks.cancel_scope.cancel()
    status, taken = await fill(app, 9 * MIB)
    assert status == 200
    assert taken > 9 * MIB


async def test_an_answer_that_nobody_takes_is_given_up(app, monkeypatch):
    monkeypatch.setattr(budget, "PATIENCE_SECONDS", 0.1)
    for _ in range(2):
        assert await fill(app, 9 * MIB, stall=True) == (200, 0)
