"""Models that carry state, the loops that sessions must agree with, and a way to force batches."""

import contextlib

import numpy as np

import calrt_async as calrt
from tests.support.gated_backend import DOUBLE, GatedBackend, tagged
from tests.support.models import parse_model, run_onnxruntime

_rng = np.random.default_rng(0)


def weights(*shape):
    return (_rng.standard_normal(shape) / np.sqrt(shape[-1])).astype(np.float32)


# As in voice detectors: the state has its batch on axis 1, and a scalar picks a branch.
DETECTOR = parse_model(
    """g (float[?,6] x, float[1,?,5] h, int64 mode) => (float[?,1] y, float[?,?,?] next) {
        zero = Constant<value_ints=[0]>()
        one = Constant<value_int=1>()
        is_one = Equal(mode, one)
        bent = If(is_one) <
            then_branch = a () => (float[?,6] p) { p = Tanh(x) },
            else_branch = b () => (float[?,6] q) { q = Neg(x) }>
        frames = Unsqueeze(bent, zero)
        all, next = GRU<hidden_size=5, linear_before_reset=1>(frames, w, r, "", "", h)
        last = Squeeze(next, zero)
        y = MatMul(last, head)
    }""",
    w=weights(1, 15, 6),
    r=weights(1, 15, 5),
    head=weights(5, 1),
)
DETECTOR_STATE = {"h": "next"}


def detector_feed(seed, mode=1, rows=1):
    x = np.random.default_rng(seed).standard_normal((rows, 6), np.float32)
    return {"x": x, "mode": np.array(mode)}


def carried_by_hand(model, feeds, state, pairs):
    """Each step's outputs from ONNX Runtime, in the loop that a session stands for."""
    results = []
    for feed in feeds:
        names = [y.name for y in model.graph.output]
        outputs = dict(zip(names, run_onnxruntime(model, state | feed), strict=True))
        state = state | feed | {name: outputs[source] for name, source in pairs.items()}
        results.append(outputs)
    return results


def detector_answers(feeds):
    start = {"h": np.zeros((1, 1, 5), np.float32)}
    return [y["y"] for y in carried_by_hand(DETECTOR, feeds, start, DETECTOR_STATE)]


class OneWorker:
    """A runtime whose only worker a test can hold up, so that steps gather behind it."""

    def __init__(self, plugins=(), **options):
        self._backend = GatedBackend()
        self.runtime = calrt.Runtime(threads=1, plugins=[self._backend, *plugins], **options)
        self._blocker = self.runtime.load_sync(DOUBLE, device="gated")

    @contextlib.contextmanager
    def held(self):
        gate = self._backend.gate(7)
        self._blocker.submit(tagged(7))
        gate.wait_reached()
        try:
            yield
        finally:
            gate.open()

    def together(self, stepper, feeds, states):
        """The outputs of steps that all wait at the same time."""
        with self.held():
            futures = [stepper.submit(*each) for each in zip(feeds, states, strict=True)]
        return [future.result() for future in futures]
