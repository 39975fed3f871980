import threading

import pytest

from calrt_async.kernels.team import load_count_down
from calrt_async.scheduler import relay
from calrt_async.scheduler.relay import Spinner
from tests.support.gated_backend import DOUBLE, PATIENCE, tagged, until_sync

FOR_EVER = 100 * PATIENCE


def prepared(seconds):
    spinner = Spinner(seconds)
    spinner.prepare(load_count_down())
    return spinner


def spins_among(chances, spinner, is_empty):
    spins = 0
    for _ in range(chances):
        if spinner.is_worth_it():
            spins += 1
            spinner.spin(Spinner(0), is_empty)
    return spins


@pytest.mark.parametrize("how", ["announce", "give_way", "spin"])
def test_a_sender_ends_a_spin(how):
    spinner, sender, looks = prepared(FOR_EVER), prepared(1e-6), []

    def is_empty():
        looks.append(None)
        return True

    thread = threading.Thread(target=spinner.spin, args=(sender, is_empty), daemon=True)
    thread.start()
    until_sync(lambda: looks)
    assert thread.is_alive()
    if how == "spin":
        sender.spin(spinner, lambda: True)
    else:
        getattr(spinner, how)()
    thread.join(PATIENCE)
    assert not thread.is_alive()


def test_spins_in_vain_become_rare_until_one_pays():
    spinner = prepared(1e-5)
    assert 20 < spins_among(1000, spinner, lambda: True) < 60
    looks = []

    def is_empty():
        looks.append(None)
        spinner.give_way()
        return len(looks) % 2 == 1  # before each spin, but not after

    assert spins_among(1000, spinner, is_empty) > 900


def test_nothing_spins_while_requests_need_every_cpu(gated, monkeypatch):
    monkeypatch.setattr("calrt_async.scheduler.workers.available_cpus", lambda: 2)
    monkeypatch.setattr(relay, "loops", Spinner(1e-6))
    runtime, backend = gated(slots=2)
    model = runtime.load_sync(DOUBLE)
    for tag, has_spare_cpu in [(1, True), (2, False)]:
        backend.gate(tag)
        model.submit(tagged(tag))
        assert relay.loops.is_worth_it() == has_spare_cpu
