import importlib.util

import pytest

import calrt_async as calrt
from calrt_async.scheduler import supervisor
from tests.support.callback_backend import CallbackBackend
from tests.support.gated_backend import GatedBackend, until_sync

LOOPS = [pytest.param("asyncio"), pytest.param("trio")]
if importlib.util.find_spec("uvloop"):
    LOOPS.append(pytest.param(("asyncio", {"use_uvloop": True}), id="uvloop"))


@pytest.fixture(params=LOOPS)
def anyio_backend(request):
    return request.param


@pytest.fixture
def gated():
    """Makes a runtime with a gated backend, and holds the core to the promises of the hook spec."""
    made = []

    def make(threads=2, **settings):
        backend = GatedBackend(**settings)
        runtime = calrt.Runtime(threads=threads, plugins=[backend], entry_points=False)
        made.append((runtime, backend))
        return runtime, backend

    yield make
    for runtime, backend in made:
        for gate in backend.gates.values():
            gate.open()
        runtime.close()
        assert not backend.misuse
        assert not any(backend.configured.values())


@pytest.fixture
def carded():
    """Makes a runtime of one thread with a card that completes by callback."""
    made = []

    def make(kind=CallbackBackend, *, plugins=(), **settings):
        card = kind(**settings)
        runtime = calrt.Runtime(threads=1, plugins=[card, *plugins])
        made.append((runtime, card))
        return runtime, card

    yield make
    for runtime, card in made:
        card.drain()
        runtime.close()
        until_sync(lambda card=card: not card.configured)
        assert not card.misuse


@pytest.fixture
def impatient(monkeypatch):
    """Shortens the wait for a backend that does not let go."""
    monkeypatch.setattr(supervisor, "PATIENCE", 0.02)
