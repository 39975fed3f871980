"""The kit passes a sound backend, and fails it for each fault that is put in on purpose."""

import threading

import numpy as np
import pytest

from calrt_async import backend
from calrt_async.backend import BackendInfo, DeviceInfo, hookimpl
from calrt_async.errors import InputError, UnsupportedError
from calrt_async.kit import cases
from tests.kit.running import FAILURE, run_kit_test
from tests.support.models import run_onnxruntime


class Flawed:
    """A small backend on the shared compiler, with the one flaw that it is given."""

    def __init__(self, flaw):
        self.flaw = flaw
        self.kept = {}
        self.finished = threading.Event()

    @hookimpl
    def calrt_backend(self):
        return BackendInfo(name="flawed", api_version=1)

    @hookimpl
    def calrt_discover(self, settings):
        if settings and self.flaw != "ignores settings":
            raise InputError(f"no settings {list(settings)}")
        return [DeviceInfo(name="flawed:0")]

    @hookimpl
    def calrt_open(self, info):
        if self.flaw == "leaves a thread":
            threading.Thread(target=self.finished.wait).start()
        return backend.DeviceMemory(info.name, 1 << 30)

    @hookimpl
    def calrt_memory_usage(self, device):
        return device.usage()

    @hookimpl
    def calrt_allocate(self, device, nbytes):
        return device.allocate(nbytes)

    @hookimpl
    def calrt_free(self, device, address):
        device.free(address)

    @hookimpl
    def calrt_copy_to_device(self, device, address, offset, data):
        device.view(address, 0 if self.flaw == "ignores offsets" else offset, data.size)[:] = data

    @hookimpl
    def calrt_copy_from_device(self, device, address, offset, out):
        out[:] = device.view(address, offset, out.size)

    @hookimpl
    def calrt_configure(self, device, model):
        if self.flaw == "refuses everything":
            raise UnsupportedError("not today")
        program = backend.compile_graph(model.graph)
        if self.flaw == "caches by name":
            program = self.kept.setdefault(model.name, program)
        if self.flaw == "keeps models":
            self.kept[len(self.kept)] = program
        return program, device.allocate(program.weights.nbytes)

    @hookimpl
    def calrt_release(self, device, configured):
        if self.flaw != "leaks weights":
            device.free(configured[1])

    @hookimpl
    def calrt_infer(self, device, configured, request):
        seat = backend.Seat() if self.flaw == "ignores cancellation" else request.seat
        outputs = backend.Executor(configured[0]).run(request.inputs, seat)
        match self.flaw:
            case "one wrong element":
                outputs[0].flat[-1] += 0.01
            case "gives NaN":
                outputs[0].flat[0] = np.nan
            case "overstates its precision":
                outputs = [y.astype(np.float16).astype(y.dtype) for y in outputs]
            case "reuses its output":
                self.kept.setdefault("y", outputs[0])[...] = outputs[0]
                outputs = [self.kept["y"]]
            case "returns twins as one":
                outputs[1] = outputs[0]
            case "returns its weight":
                outputs[2] = self.kept.setdefault("weight", outputs[2])
            case "changes inputs":
                request.inputs[0].fill(0)
            case "leaks scratch":
                device.allocate(64)
            case "keeps requests":
                self.kept[len(self.kept)] = outputs
        return outputs


def run_flawed(test, flaw):
    plugin = Flawed(flaw)
    try:
        run_kit_test(test, plugin)
    finally:
        plugin.finished.set()


ALIASING = "lifetime_of_outputs_is_apart_from_inputs_and_weights"


@pytest.mark.parametrize(
    ("flaw", "test", "message"),
    [
        ("one wrong element", "answers_are_right", "wrong answer"),
        ("gives NaN", "answers_are_right", "wrong answer"),
        ("overstates its precision", "answers_are_right", "wrong answer"),
        ("caches by name", "configure_keeps_models_apart", "wrong answer"),
        ("caches by name", "concurrency_gives_each_request_its_own_answer", "wrong answer"),
        ("refuses everything", "reset_leaves_models_usable", "runs none"),
        ("reuses its output", "lifetime_of_outputs_passes_later_requests", "overwritten"),
        ("returns twins as one", ALIASING, "shares memory"),
        ("returns its weight", ALIASING, "wrong answer"),
        ("changes inputs", "lifetime_of_inputs_leaves_them_unchanged", "changed its inputs"),
        ("leaks weights", "memory_on_the_device_is_given_back", "device memory leaked"),
        ("leaks scratch", "memory_on_the_device_is_given_back", "device memory leaked"),
        ("leaks weights", "reset_frees_device_memory", "device memory leaked"),
        ("keeps requests", "memory_on_the_host_does_not_grow_with_requests", "host memory leaked"),
        ("keeps models", "memory_on_the_host_does_not_grow_with_loads", "host memory leaked"),
        ("ignores offsets", "buffers_keep_their_bytes", "lost what was written"),
        ("ignores cancellation", "cancellation_stops_a_running_request", "ran on"),
        ("ignores settings", "discovery_refuses_an_unknown_setting", "DID NOT RAISE"),
        ("leaves a thread", "close_leaves_no_thread", "outlived"),
    ],
)
def test_the_kit_fails_a_backend_that(flaw, test, message):
    run_flawed(test, flaw=None)
    with pytest.raises(FAILURE, match=message):
        run_flawed(test, flaw)


@pytest.mark.parametrize("case", cases.CASES, ids=lambda case: case.name)
def test_the_kits_own_answers_match_onnxruntime(case):
    for variant in (case, case.with_other_weights()):
        feed = variant.feed(0)
        oracle = run_onnxruntime(variant.model(), feed)
        for expected, right in zip(variant.expected(feed), oracle, strict=True):
            np.testing.assert_allclose(expected, right, 0, 1e-5, strict=True)
