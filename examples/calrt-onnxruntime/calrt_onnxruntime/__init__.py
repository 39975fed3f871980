"""A calrt-async backend that hands models to ONNX Runtime. The host takes the nodes it lacks."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from calrt_async.backend import BackendInfo, DeviceInfo, hookimpl
from calrt_async.errors import DeviceError, InputError, ModelError, UnsupportedError

if TYPE_CHECKING:
    from calrt_async.backend import Graph, Host, ModelSource, Node, Request

# ONNX Runtime reports its use over the network unless this is set when it is first imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as status

CPU = "CPUExecutionProvider"

# Providers that compute on this machine, with the coarsest arithmetic that each uses by default.
# Naming them, rather than the remote ones such as Azure, keeps data local when ONNX Runtime gains
# another. The CPU comes first so that it is `onnxruntime:0` everywhere.
LOCAL_PROVIDERS: dict[str, Any] = {
    CPU: "float32",
    "CUDAExecutionProvider": "float16",  # TF32 has the mantissa of a half
    "TensorrtExecutionProvider": "float16",
    "MIGraphXExecutionProvider": "float32",
    "ROCMExecutionProvider": "float32",
    "DmlExecutionProvider": "float32",
    "CoreMLExecutionProvider": "float16",
    "OpenVINOExecutionProvider": "float16",
    "QNNExecutionProvider": "float16",
    "DnnlExecutionProvider": "float32",
    "XnnpackExecutionProvider": "float32",
}
MODES = ("latency", "throughput")
LOG_ONLY_FATAL = 4  # every error arrives as an exception anyway


@dataclass(frozen=True)
class Device:
    provider: str
    threads: int


@dataclass(frozen=True)
class Session:
    session: onnxruntime.InferenceSession
    input_names: list[str]
    output_names: list[str]


@hookimpl
def calrt_backend() -> BackendInfo:
    return BackendInfo(name="onnxruntime", api_version=1)


@hookimpl
def calrt_discover(settings: Mapping[str, Any]) -> list[DeviceInfo]:
    for key, value in settings.items():
        if key != "mode":
            raise InputError(f"onnxruntime has no setting {key!r}; its only one is 'mode'")
        if value not in MODES:
            raise InputError(f"onnxruntime's mode is one of {MODES}, not {value!r}")
    available = onnxruntime.get_available_providers()
    providers = [provider for provider in LOCAL_PROVIDERS if provider in available]
    return [
        DeviceInfo(
            name=f"onnxruntime:{index}",
            type="host" if provider == CPU else "accelerator",
            path=provider,
            description=f"ONNX Runtime {onnxruntime.__version__}, {provider}",
            precision=LOCAL_PROVIDERS[provider],
            # Either one request has all the threads, or each of many has its worker alone.
            slots=None if settings.get("mode") == "throughput" else 1,
        )
        for index, provider in enumerate(providers)
    ]


@hookimpl
def calrt_open(info: DeviceInfo, host: Host) -> Device:
    return Device(provider=info.path, threads=host.threads if info.slots == 1 else 1)


@hookimpl
def calrt_refuse_nodes(device: Device, graph: Graph) -> dict[Node, str]:
    from calrt_onnxruntime.support import refuse_nodes  # discovery does without the onnx package

    return refuse_nodes(graph, device.provider)


@hookimpl
def calrt_configure(device: Device, model: ModelSource) -> Session:
    if model.original is None:
        raise UnsupportedError(f"onnxruntime reads ONNX, and {model.name!r} has no ONNX form")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = device.threads  # the calling worker counts as one of them
    options.log_severity_level = LOG_ONLY_FATAL
    # Between requests the cores belong to the runtime's other devices.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    try:
        session = onnxruntime.InferenceSession(
            model.original(), options, providers=[device.provider], enable_fallback=False
        )
    except (status.InvalidGraph, status.InvalidProtobuf, status.InvalidArgument) as error:
        raise ModelError(f"onnxruntime finds {model.name!r} invalid: {error}") from error
    except (status.NotImplemented, status.Fail) as error:
        raise UnsupportedError(f"onnxruntime cannot run {model.name!r}: {error}") from error
    if device.provider not in session.get_providers():
        raise DeviceError(f"{device.provider} did not start; are its libraries installed?")
    return Session(
        session,
        input_names=[info.name for info in model.graph.inputs],
        output_names=[info.name for info in model.graph.outputs],
    )


@hookimpl
def calrt_infer(configured: Session, request: Request) -> list[Any]:
    options = onnxruntime.RunOptions()
    options.log_severity_level = LOG_ONLY_FATAL

    def terminate() -> None:
        options.terminate = True

    given = zip(configured.input_names, request.inputs, strict=True)
    feed = {name: value for name, value in given if value is not None}
    try:
        with request.on_cancel(terminate):
            outputs = configured.session.run(configured.output_names, feed, options)
    except (status.Fail, status.InvalidArgument, status.RuntimeException) as error:
        request.seat.raise_if_cancelled()
        raise InputError(f"onnxruntime refused the request: {error}") from error
    return [_owned(output) for output in outputs]


def _owned(output: Any) -> Any:
    """ONNX Runtime may return a view of an input or of a weight, which the caller must not get."""
    if isinstance(output, list):
        return [_owned(element) for element in output]
    if isinstance(output, np.ndarray) and not output.flags.owndata:
        return output.copy()
    return output
