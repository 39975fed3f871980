"""Pools with a sick member, and devices that are away for a moment."""

import logging

import pytest

import calrt_async as calrt
from calrt_async.scheduler import slots
from tests.support.gated_backend import DOUBLE, PATIENCE, assert_answers, tagged, until_sync
from tests.support.simulators import dense_model, rows

FAULTS = {
    "corrupt": lambda card: card.corrupt(times=None),
    "stall": lambda card: card.stall(times=None),
    "late": lambda card: card.stall(0.002, times=None),
    "memory": lambda card: card.exhaust_memory(times=None),
    "unplug": lambda card: card.unplug(after=5),
    "loose": lambda card: card.randomize(unplug=1.0),
    "all": lambda card: card.randomize(unplug=0.3, stall=0.3, corrupt=0.7, exhaust_memory=0.3),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("backend", ["pcie_sim", "usb_sim", "emu", "zynqmp"])
def test_one_failing_card_of_two_fails_no_request(backend, fault):
    options = {backend: {"count": 2, "watchdog": 0.01}}
    with calrt.Runtime(threads=2, options=options) as runtime:
        model = runtime.load_sync(dense_model(), device=backend)
        expected = [model.infer_sync(rows(seed))["y"] for seed in range(10)]
        simulator = runtime.device(f"{backend}:0").simulator
        FAULTS[fault](simulator)
        futures = [model.submit(rows(index % 10)) for index in range(1000)]
        for index, future in enumerate(futures):
            assert (future.result(PATIENCE)["y"] == expected[index % 10]).all()
        assert sum(simulator.stats().faults.values())


@pytest.fixture
def pool(carded):
    """Two cards, the first of which fails while `card.sick` is set."""
    runtime, card = carded(count=2)
    card.sick, card.visits = OSError("bad link"), []

    def finish(ticket):
        card.visits.append(ticket.device.name)
        if ticket.tags == [13]:
            ticket.settle(ValueError("unlucky"))
        elif card.sick and ticket.device.name == "card:0":
            ticket.settle(card.sick)
        else:
            ticket.complete()

    card.drain(finish)
    return runtime, card, runtime.load_sync(DOUBLE, device="card")


def test_a_card_that_keeps_failing_is_taken_out_until_a_reset(pool, monkeypatch, caplog):
    monkeypatch.setattr(slots, "FIRST_PROBE_DELAY", 3600)
    runtime, card, model = pool
    for tag in range(12):
        assert_answers(model.infer_sync(tagged(tag)), tag)
    assert card.visits.count("card:0") == slots.MAX_STRIKES
    stats = model.stats()
    assert (stats.failed, stats.retried) == (0, slots.MAX_STRIKES)
    assert stats.health == runtime.stats().health == {"card:0": "out", "card:1": "healthy"}
    assert runtime.device("card:0").stats().health == {"card:0": "out"}
    (record,) = caplog.records
    assert record.levelno == logging.WARNING
    assert "card:0 is out" in record.message and "bad link" in record.message

    card.sick = None
    alone = runtime.load_sync(DOUBLE, device="card:0")  # has no choice
    runtime.device("card:0").reset().result(PATIENCE)
    assert model.stats().health["card:0"] == "healthy"
    assert_answers(alone.infer_sync(tagged(1)), 1)


def test_a_card_that_is_out_is_probed_and_comes_back(pool, monkeypatch, caplog):
    monkeypatch.setattr(slots, "FIRST_PROBE_DELAY", 0.001)
    _, card, model = pool

    def visits():
        assert model.infer_sync(tagged(1)).device == "card:1"
        return card.visits.count("card:0")

    until_sync(lambda: visits() > slots.MAX_STRIKES + 2)
    assert model.stats().health["card:0"] == "out"
    card.sick = None
    until_sync(lambda: model.infer_sync(tagged(1)).device == "card:0")
    assert model.stats().health["card:0"] == "healthy"
    assert caplog.messages[-1] == "card:0 is back in its pools"


def test_a_requests_own_fault_counts_against_no_card(pool):
    _, card, model = pool
    card.sick = calrt.InputError("too dark")
    outcomes = [model.submit(tagged(1)).exception(PATIENCE) for _ in range(10)]
    assert outcomes.count(card.sick) == 5 and model.stats().retried == 0
    card.sick = None
    for _ in range(10):  # One that fails everywhere is tried once on each.
        with pytest.raises(calrt.DeviceError, match="unlucky"):
            model.infer_sync(tagged(13))
    assert len(card.visits) == 30
    assert set(model.stats().health.values()) == {"healthy"}


def test_a_model_loads_on_a_pool_with_a_sick_card_but_not_on_that_card_alone():
    with calrt.Runtime(options={"usb_sim": {"count": 2}}) as runtime:
        simulator = runtime.device("usb_sim:0").simulator
        simulator.corrupt(times=None)
        with pytest.raises(calrt.DeviceError, match="corrupt"):
            runtime.load_sync(dense_model(), device="usb_sim:0")
        model = runtime.load_sync(dense_model(), device="usb_sim")
        assert model.info.node_count == len(model.placement) == 2
        assert model.infer_sync(rows(0)).device == "usb_sim:1"
        simulator.clear_faults()
        until_sync(lambda: model.infer_sync(rows(0)).device == "usb_sim:0")


def test_requests_outlast_a_loss_that_is_shorter_than_the_grace_period(gated):
    runtime, backend = gated()
    gate = backend.gate(0)
    patient, hasty = (runtime.load_sync(DOUBLE, grace_period=grace) for grace in (3600, 0))
    futures = [patient.submit(tagged(tag)) for tag in range(3)]
    gate.wait_reached()
    doomed = hasty.submit(tagged(9))
    backend.hosts["gated:0"].device_lost()
    futures.append(patient.submit(tagged(3)))
    assert isinstance(doomed.exception(0), calrt.DeviceLostError)
    assert patient.stats().health == {"gated:0": "lost"} and patient.stats().queued == 4
    backend.hosts["gated:0"].device_returned()
    for tag, future in enumerate(futures):
        assert_answers(future.result(PATIENCE), tag)


def test_once_the_grace_period_is_over_new_requests_fail_at_once(gated):
    runtime, backend = gated()
    model = runtime.load_sync(DOUBLE, grace_period=0.02)
    backend.hosts["gated:0"].device_lost()
    assert isinstance(model.submit(tagged(1)).exception(PATIENCE), calrt.DeviceLostError)
    assert isinstance(model.submit(tagged(2)).exception(0), calrt.DeviceLostError)


def test_a_loose_connector_fails_no_request_of_a_long_queue():
    with calrt.Runtime(threads=2) as runtime:
        model = runtime.load_sync(dense_model(), device="pcie_sim")
        simulator = runtime.device("pcie_sim").simulator
        simulator.randomize(seed=3, unplug=0.005)
        futures = [model.submit(rows(0)) for _ in range(1000)]
        assert [future.exception(PATIENCE) for future in futures] == [None] * 1000
        assert simulator.stats().faults["unplug"]
