"""ONNX Runtime's Python interface, on this runtime: `import calrt_async.ort as ort`.

docs/onnxruntime.md says what each option means here, and how to redirect a library.
"""

from calrt_async.ort import capi as capi
from calrt_async.ort.binding import IOBinding
from calrt_async.ort.environment import (
    __version__,
    disable_telemetry_events,
    enable_telemetry_events,
    get_build_info,
    get_device,
    get_version_string,
    preload_dlls,
    set_default_logger_severity,
    set_default_logger_verbosity,
    set_global_thread_pool_sizes,
    set_seed,
)
from calrt_async.ort.metadata import ModelMetadata, NodeArg
from calrt_async.ort.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    OrtExecutionProviderDevicePolicy,
    RunOptions,
    SessionOptions,
)
from calrt_async.ort.providers import get_all_providers, get_available_providers
from calrt_async.ort.session import InferenceSession
from calrt_async.ort.values import OrtValue

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtExecutionProviderDevicePolicy",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "__version__",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_version_string",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_global_thread_pool_sizes",
    "set_seed",
]
