"""Ctrl-C at every moment that a signal handler could strike."""

import gc
import itertools
import sys

import pytest

from tests.support.callback_backend import ResidentBackend
from tests.support.gated_backend import DOUBLE, PATIENCE, assert_answers, tagged, until_sync


def interrupted(action, moment):
    """Raise at one function start, or return from C. False if the action has not that many."""
    moments, kept = itertools.count(), []

    def strike(frame, event, _):
        # A generator that is being discarded also counts as starting, but no handler runs there.
        if event in ("call", "c_return") and frame.f_code.co_name != "<genexpr>":  # noqa: SIM102
            if next(moments) == moment:
                raise KeyboardInterrupt

    gc.disable()  # Finalizers swallow what is raised in them.
    try:
        sys.setprofile(strike)
        kept.append(action())
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
        gc.enable()
    return next(moments) > moment


def assert_sound(model, card):
    """Nothing is stuck, and both slots and the only worker still serve."""
    card.drain()
    until_sync(lambda: not (model.stats().running or model.stats().queued))
    assert_answers(model.infer_sync(tagged(1), timeout=PATIENCE), 1)
    card.automatic = None
    futures = [model.submit(tagged(tag)) for tag in (2, 3)]
    until_sync(lambda: [ticket.tags for ticket in card.held] == [[2], [3]])
    card.drain()
    for future in futures:
        future.result(PATIENCE)


def at_every_moment(scene):
    moment = 0
    while scene(moment):
        moment += 1
    assert moment > 10


@pytest.mark.parametrize("options", [{}, {"max_batch": 2, "max_wait": 0}], ids=["plain", "batched"])
@pytest.mark.parametrize("call", ["infer_sync", "submit"])
def test_an_interrupted_call_loses_no_worker_or_slot(carded, call, options):
    runtime, card = carded(slots=2)
    model = runtime.load_sync(DOUBLE, device="card", **options)
    if options:  # Two requests would merge, and so show only one slot.
        witness = runtime.load_sync(DOUBLE, device="card")
    x = tagged(5)

    def scene(moment):
        card.drain()
        struck = interrupted(lambda: getattr(model, call)(x), moment)
        until_sync(lambda: not (model.stats().running or model.stats().queued))
        assert_sound(witness if options else model, card)
        return struck

    at_every_moment(scene)


@pytest.mark.parametrize("position", [0, 2], ids=["running", "queued"])
def test_an_interrupted_cancel_leaves_no_future_unsettled(carded, position):
    runtime, card = carded(slots=2)
    model = runtime.load_sync(DOUBLE, device="card")

    def scene(moment):
        card.automatic = None
        futures = [model.submit(tagged(tag)) for tag in range(4)]
        until_sync(lambda: len(card.held) == 2)
        struck = interrupted(futures[position].cancel, moment)
        assert_sound(model, card)
        for tag, future in enumerate(futures):
            if future.exception(PATIENCE) is None or tag != position:
                assert_answers(future.result(), tag)
        return struck

    at_every_moment(scene)


def test_interrupted_work_on_buffers_leaves_them_and_their_device_usable(carded):
    runtime, card = carded(ResidentBackend, slots=2)
    model = runtime.load_sync(DOUBLE, device="card")
    inputs = model.input_buffer({"x": (1, 2)})
    outputs = model.output_buffer(inputs, {"y": (1, 2)})
    card.drain()

    def round_trip():
        inputs["x"].write(tagged(4))
        model.infer_buffers_sync(inputs, outputs, timeout=PATIENCE)
        assert outputs["y"].read().tolist() == [[8, 8]]

    def scene(moment):
        struck = interrupted(round_trip, moment)
        until_sync(lambda: not (inputs.in_flight or outputs.in_flight))
        round_trip()
        return struck

    round_trip()
    at_every_moment(scene)
    runtime.device("card").reset().result(PATIENCE)


@pytest.mark.parametrize("call", ["load", "reset", "unload"])
def test_an_interrupted_chore_leaves_the_runtime_usable(carded, call):
    runtime, card = carded(slots=2)
    model, device = runtime.load_sync(DOUBLE, device="card"), runtime.device("card")

    def scene(moment):
        spare = runtime.load_sync(DOUBLE, device="card")
        actions = {
            "load": lambda: runtime.load_sync(DOUBLE, device="card"),
            "reset": device.reset_configuration,
            "unload": spare.unload,
        }
        struck = interrupted(actions[call], moment)
        spare.unload().result(PATIENCE)
        device.reset_configuration().result(PATIENCE)
        assert_sound(model, card)
        return struck

    at_every_moment(scene)


def test_a_done_callback_that_exits_takes_no_worker_with_it(gated):
    runtime, backend = gated(threads=1)
    gate = backend.gate(1)
    model = runtime.load_sync(DOUBLE)
    model.submit(tagged(1)).add_done_callback(lambda _: sys.exit())
    following = model.submit(tagged(3))
    following.add_done_callback(lambda _: sys.exit())
    gate.open()
    until_sync(following.done)
    assert_answers(model.infer_sync(tagged(2), timeout=PATIENCE), 2)
