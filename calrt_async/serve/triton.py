"""The messages of Triton's extensions for configuration, the repository and statistics."""

import time
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np

from calrt_async import Model, Outputs
from calrt_async.serve import protocol

_TYPE_NAMES = {"BYTES": "STRING", "UNKNOWN": "INVALID"}


def model_config(name: str, model: Model) -> dict[str, Any]:
    """With a `max_batch_size`, Triton's `dims` leave out the first axis."""
    metadata = protocol.model_metadata(name, model.inputs, model.outputs)
    batching = model._queue.batching

    def tensor(described: Mapping[str, Any]) -> dict[str, Any]:
        kind = _TYPE_NAMES.get(described["datatype"], described["datatype"])
        dims = described["shape"][1 if batching else 0 :]
        return {"name": described["name"], "data_type": f"TYPE_{kind}", "dims": dims}

    inputs = zip(metadata["inputs"], model.inputs, strict=True)
    config = {
        "name": name,
        "platform": metadata["platform"],
        "backend": "calrt-async",
        "max_batch_size": batching.max_rows if batching else 0,
        "input": [
            tensor(described) | {"format": "FORMAT_NONE", "optional": info.optional}
            for described, info in inputs
        ],
        "output": [tensor(described) for described in metadata["outputs"]],
        "parameters": {"devices": {"string_value": ",".join(model.devices)}},
    }
    if batching:
        config["dynamic_batching"] = {
            "max_queue_delay_microseconds": round(batching.max_wait * 1e6),
            "default_queue_policy": {"max_queue_size": model._queue.capacity},
        }
    return config


def index_entry(name: str, model: Model) -> dict[str, str]:
    entry = {"name": name, "version": protocol.MODEL_VERSION, "state": "READY"}
    if not model.ready:
        reason = "unloaded" if model.closed else "its devices are lost"
        entry |= {"state": "UNAVAILABLE", "reason": reason}
    return entry


def inferences_in(feed: Mapping[str, Any], model: Model) -> int:
    """Triton counts a request's rows if the model has a `max_batch_size`, and otherwise one."""
    first = next(iter(feed.values()), None)
    has_rows = model._queue.batching and isinstance(first, np.ndarray) and first.ndim
    return len(first) if has_rows else 1  # type: ignore[arg-type]


@attrs.define
class _Duration:
    count: int = 0
    ns: int = 0

    def add(self, seconds: float) -> None:
        self.count += 1
        self.ns += round(seconds * 1e9)


class Tally:
    """The statistics of one name, since the server started."""

    def __init__(self) -> None:
        stages = ("queue", "compute_input", "compute_infer", "compute_output")
        kinds = ("success", "fail", *stages, "cache_hit", "cache_miss")
        self._durations = {kind: _Duration() for kind in kinds}
        self._last = 0.0
        self._inferences = 0
        self._executions = 0.0

    def count(self, succeeded: bool, seconds: float) -> None:
        self._last = time.time() - seconds
        self._durations["success" if succeeded else "fail"].add(seconds)

    def observe(self, outputs: Outputs, inferences: int) -> None:
        self._inferences += inferences
        self._executions += 1 / outputs._sharers
        timing = outputs.timing
        self._durations["queue"].add(timing.queue)
        self._durations["compute_input"].add(timing.transfer)  # Both directions are timed as one.
        self._durations["compute_infer"].add(timing.compute)
        self._durations["compute_output"].add(0)

    def report(self, name: str) -> dict[str, Any]:
        return {
            "name": name,
            "version": protocol.MODEL_VERSION,
            "last_inference": int(self._last * 1e3),
            "inference_count": self._inferences,
            "execution_count": round(self._executions),
            "inference_stats": {kind: attrs.asdict(x) for kind, x in self._durations.items()},
            "batch_stats": [],
        }
