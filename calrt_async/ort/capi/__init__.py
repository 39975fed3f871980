"""The paths under `onnxruntime.capi` from which libraries import.

These modules define nothing and import absolutely, because Python runs them a second time, under
ONNX Runtime's name, once `sys.modules["onnxruntime"]` leads here.
"""

from calrt_async.ort.capi import (
    _pybind_state,
    onnxruntime_inference_collection,
    onnxruntime_pybind11_state,
)

__all__ = ["_pybind_state", "onnxruntime_inference_collection", "onnxruntime_pybind11_state"]
