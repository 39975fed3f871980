"""The classes that ONNX Runtime writes in Python."""

from calrt_async.ort.binding import IOBinding
from calrt_async.ort.session import InferenceSession
from calrt_async.ort.values import OrtValue

__all__ = ["IOBinding", "InferenceSession", "OrtValue"]
