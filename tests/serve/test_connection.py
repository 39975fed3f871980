"""Clients that stall, and shutdown, against the real server on a thread with short limits."""

import contextlib
import http.client
import json
import logging
import select
import socket
import threading

import numpy as np
import pytest

import calrt_async as calrt
from calrt_async.serve import answers, budget, server
from calrt_async.serve.connection import MAX_HEADER_BYTES, Connection
from tests.serve import models

HOST = "127.0.0.1"
TIMEOUT = 30
PATIENCE = 0.5
LIVE = b"GET /v2/health/live HTTP/1.1\r\n\r\n"


def post(model, request):
    body = json.dumps(request).encode()
    head = f"POST /v2/models/{model}/infer HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n"
    return head.encode() + body


ENDLESS = post("count", models.count_request(2**60))
LARGE = post("fill", models.fill_request(4 << 20))


class Running:
    def __init__(self, served, listener):
        self.server = server.Server(served)
        self.thread = threading.Thread(target=self.server.run, args=([listener],), daemon=True)
        self.dropped = threading.Semaphore(0)
        self.clients = contextlib.ExitStack()
        self._address = listener.getsockname()

    def connect(self, first_bytes=b""):
        client = self.clients.enter_context(socket.socket())
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 64 << 10)
        client.settimeout(TIMEOUT)
        client.connect(self._address)
        client.sendall(first_bytes)
        return client

    def reader(self, client):
        return self.clients.enter_context(client.makefile("rb"))

    def ask(self, request):
        return read_answer(self.reader(self.connect(request)))

    def stop(self, force=False):
        self.server.force_exit, self.server.should_exit = force, True
        self.thread.join(TIMEOUT)
        assert not self.thread.is_alive()


def read_head(reader):
    status = int(reader.readline().split()[1])
    return status, int(http.client.parse_headers(reader)["Content-Length"])


def read_answer(reader):
    status, length = read_head(reader)
    return status, reader.read(length)


def assert_last_error(reader, status, cause):
    answer = read_answer(reader)
    assert answer[0] == status
    assert cause in json.loads(answer[1])["error"]
    with contextlib.suppress(ConnectionResetError):
        assert reader.read() == b""


@pytest.fixture
def running(served, monkeypatch, caplog):
    def connection_lost(self, error, original=Connection.connection_lost):
        original(self, error)
        running.dropped.release()

    monkeypatch.setattr(Connection, "connection_lost", connection_lost)
    monkeypatch.setattr(answers, "ANSWER_BYTES_HELD", 16 << 20)
    with server.listen(HOST, 0) as listener:
        running = Running(served, listener)
        running.thread.start()
        with running.clients:
            yield running
        running.stop()
    assert not [r for r in caplog.get_records("call") if r.levelno >= logging.WARNING]


@pytest.fixture
def impatient(running, monkeypatch):
    monkeypatch.setattr(budget, "PATIENCE_SECONDS", PATIENCE)
    return running


@pytest.fixture
def submitted(monkeypatch):
    """Released each time that the server has submitted an inference."""
    semaphore = threading.Semaphore(0)

    def submit(self, feed, original=calrt.Model.submit):
        future = original(self, feed)
        semaphore.release()
        return future

    monkeypatch.setattr(calrt.Model, "submit", submit)
    return semaphore


def test_a_client_that_sends_nothing_is_dropped(impatient):
    assert impatient.connect().recv(1) == b""


@pytest.mark.parametrize("earlier", [0, 2])
def test_dripping_headers_answers_408(impatient, earlier):
    client = impatient.connect(LIVE * earlier)
    reader = impatient.reader(client)
    assert [read_answer(reader)[0] for _ in range(earlier)] == [200] * earlier
    client.sendall(b"GET /v2 HTTP/1.1\r\nName: ")
    for _ in range(1000):
        if select.select([client], [], [], PATIENCE / 10)[0]:
            break
        client.sendall(b"a")
    else:
        pytest.fail("every byte renewed the wait")
    assert_last_error(reader, 408, "headers took")


def test_dripping_a_body_that_was_refused_ends(impatient):
    client = impatient.connect(b"POST /nowhere HTTP/1.1\r\nContent-Length: 9999\r\n\r\n")
    assert read_answer(impatient.reader(client))[0] == 404
    client.sendall(b"a")
    assert impatient.dropped.acquire(timeout=TIMEOUT)


def test_headers_have_a_size_limit(running):
    head = b"GET /v2 HTTP/1.1\r\nName: "
    assert running.ask(head.ljust(MAX_HEADER_BYTES - 4, b"a") + b"\r\n\r\n")[0] == 200
    client = running.connect(head.ljust(MAX_HEADER_BYTES + 1, b"a"))
    assert_last_error(running.reader(client), 431, "65,536 bytes")


def test_trailers_have_the_same_limit(running):
    head = b"POST /v2/models/count/infer HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"
    with contextlib.suppress(ConnectionError):
        running.connect(head + b"1\r\n{\r\n0\r\nName: " + b"a" * 2 * MAX_HEADER_BYTES)
    assert running.dropped.acquire(timeout=TIMEOUT)


@pytest.mark.parametrize(
    "requests",
    [LARGE, LARGE * 3, post("fill", models.fill_request(60_000)) * 100],
    ids=["one", "pipelined", "pipelined and small"],
)
def test_a_client_that_stops_reading_is_dropped(impatient, requests):
    impatient.connect(requests)
    assert impatient.dropped.acquire(timeout=TIMEOUT)


def test_a_client_that_reads_a_trickle_is_dropped(impatient):
    client = impatient.connect(LARGE)
    assert any(
        client.recv(1000) and impatient.dropped.acquire(timeout=PATIENCE / 10) for _ in range(1000)
    )


def test_a_slow_steady_client_gets_all_of_its_answer(impatient):
    reader = impatient.reader(impatient.connect(LARGE))
    status, length = read_head(reader)
    content = b""
    for _ in range(0, length, budget.STEP_BYTES):
        assert not impatient.dropped.acquire(timeout=PATIENCE / 8)
        content += reader.read(min(budget.STEP_BYTES, length - len(content)))
    assert status == 200
    assert content.endswith(b"}" + b"\x07" * (4 << 20))


def test_a_long_inference_is_no_stall(impatient, submitted):
    impatient.connect(ENDLESS + LIVE + b"GET")
    assert submitted.acquire(timeout=TIMEOUT)
    assert not impatient.dropped.acquire(timeout=2 * PATIENCE)


def test_unread_answers_fill_the_budget_and_small_requests_carry_on(running):
    readers = [running.reader(running.connect(LARGE))]
    while (head := read_head(readers[-1]))[0] == 200:
        assert len(readers) <= 4
        readers.append(running.reader(running.connect(LARGE)))
    assert head[0] == 429
    assert running.ask(post("count", models.count_request(3)))[0] == 200
    running.clients.close()
    assert all(running.dropped.acquire(timeout=TIMEOUT) for _ in range(len(readers) + 1))
    assert running.ask(LIVE)[0] == 200
    assert running.ask(post("fill", models.fill_request(20 << 20)))[0] == 200


@pytest.mark.parametrize("seed", range(3))
def test_pipelined_requests_are_answered_in_order(running, seed):
    paddings = np.random.default_rng(seed).choice([0, 0, 0, 0, 5000, 17_000, 300_000], 100)
    requests = [
        post("count", models.count_request(n) | {"padding": " " * padding})
        for n, padding in enumerate(paddings)
    ]
    client = running.connect()
    sender = threading.Thread(target=client.sendall, args=(b"".join(requests),))
    sender.start()
    reader = running.reader(client)
    for n in range(len(requests)):
        assert json.loads(read_answer(reader)[1])["outputs"][0]["data"] == [n]
    sender.join()


def test_pipelined_requests_are_not_read_without_limit(running):
    client = running.connect()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 64 << 10)
    reader = running.reader(client)
    requests, sent = LIVE * 10_000, 0
    for _ in range(5000):
        while select.select([], [client], [], 0)[1]:
            sent += client.send(requests[sent % len(LIVE) :])
            assert sent < 40 << 20  # past what the kernel buffers
        assert read_answer(reader)[0] == 200
    (connection,) = running.server.server_state.connections
    assert len(connection.pipeline) < 1000


def test_leaving_cancels_an_inference_with_requests_behind_it(running, served, submitted):
    before = served["count"].stats().cancelled
    client = running.connect(ENDLESS)
    assert submitted.acquire(timeout=TIMEOUT)
    client.sendall(ENDLESS * 2)
    client.close()
    assert running.dropped.acquire(timeout=TIMEOUT)
    running.stop()
    assert served["count"].stats().cancelled == before + 1


@pytest.mark.parametrize("force", [False, True], ids=["time is up", "second Ctrl-C"])
def test_shutdown_answers_json_and_logs_nothing(running, served, submitted, monkeypatch, force):
    monkeypatch.setattr(server, "DRAIN_SECONDS", 2 * TIMEOUT if force else 0.01)
    before = served["count"].stats().cancelled
    idle, stalled = running.connect(), running.reader(running.connect(LARGE))
    _, length = read_head(stalled)
    assert submitted.acquire(timeout=TIMEOUT)
    unfinished = [running.connect(data) for data in (ENDLESS[:-1], ENDLESS, ENDLESS * 2)]
    assert all(submitted.acquire(timeout=TIMEOUT) for _ in range(2))
    running.stop(force)
    for client in unfinished:
        assert_last_error(running.reader(client), 500, "shut down")
    assert idle.recv(1) == b""
    assert len(stalled.read()) < length
    assert served["count"].stats().cancelled == before + 2
