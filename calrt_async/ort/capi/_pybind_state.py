"""ONNX Runtime's other name for `onnxruntime_pybind11_state`."""

from calrt_async.ort.capi.onnxruntime_pybind11_state import *  # noqa: F403
