"""A backend with known faults, which computes with ONNX's reference evaluator."""

import numpy as np
from onnx.reference import ReferenceEvaluator

from calrt_async.backend import BackendInfo, DeviceInfo, hookimpl
from calrt_async.errors import DeviceError, UnsupportedError


class ToyBackend:
    """Scales float outputs by `gain`, and refuses every model or fails from some request on."""

    def __init__(self, name, *, gain=1.0, refusal=None, fail_after=None, modelled=None):
        self.name, self.gain, self.modelled = name, gain, modelled
        self.refusal, self.fail_after = refusal, fail_after
        self.requests = 0
        self.loaded = 0

    @hookimpl
    def calrt_backend(self):
        return BackendInfo(name=self.name, api_version=1)

    @hookimpl
    def calrt_discover(self):
        return [DeviceInfo(name=f"{self.name}:0", simulated=self.modelled is not None, slots=1)]

    @hookimpl
    def calrt_open(self):
        return self

    @hookimpl
    def calrt_configure(self, model):
        if self.refusal:
            raise UnsupportedError(self.refusal)
        self.loaded += 1
        return ReferenceEvaluator(model.original())

    @hookimpl
    def calrt_release(self):
        self.loaded -= 1

    @hookimpl
    def calrt_infer(self, configured, request):
        self.requests += 1
        if self.fail_after is not None and self.requests > self.fail_after:
            raise DeviceError("the toy broke")
        request.modelled_time = self.modelled
        feed = dict(zip(configured.input_names, request.inputs, strict=True))
        return [y * np.float32(self.gain) for y in configured.run(None, feed)]
