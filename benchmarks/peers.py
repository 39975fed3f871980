"""The engines that the benchmarks measure beside ours, each as a blocking call."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime
import openvino

from benchmarks.corpus import Feed

Infer = Callable[[Feed], list[np.ndarray]]
"""Gives the outputs in graph order."""

onnxruntime.set_default_logger_severity(4)


def with_onnxruntime(path: Path | bytes, threads: int, *, spins: bool = True) -> Infer:
    """Without `spins` its threads sleep after each call, so that engines can take quick turns."""
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.force_spinning_stop", "0" if spins else "1")
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda feed: session.run(None, feed)


def with_openvino(path: Path, threads: int, precision: str = "f32") -> Infer:
    """Raises `RuntimeError`, here or in the call, for a model that OpenVINO cannot run."""
    # Left alone, OpenVINO computes in bfloat16 on a CPU that has it.
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": precision}
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda feed: list(request.infer(feed).to_tuple())


PEERS: dict[str, Callable[[Path, int], Infer]] = {
    "onnxruntime": with_onnxruntime,
    "openvino": with_openvino,
}
