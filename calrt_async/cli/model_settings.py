"""From `--model-set NAME.KEY=VALUE` to the keywords with which that model is loaded."""

import contextlib
import re
from collections.abc import Callable, Sequence
from typing import Any

from calrt_async import Runtime
from calrt_async.cli.runtimes import parse_value, resolve_devices
from calrt_async.core.arguments import finite_number, precision_of, whole_number
from calrt_async.errors import InputError

# A name may hold dots and "=", and so may a value.
_ASSIGNMENT = re.compile(r"(.+?)\.([A-Za-z_-]+)=(.*)", re.DOTALL)


def _count(key: str, text: str) -> int:
    return whole_number(key, parse_value(text))


def _switch(key: str, text: str) -> bool:
    if not isinstance(value := parse_value(text), bool):
        raise InputError(f"{key} must be true or false, not {text!r}")
    return value


def _seconds(key: str, text: str) -> float:
    with contextlib.suppress(ValueError):
        return finite_number(key, float(text), least=0) / 1e3
    raise InputError(f"{key} must be a number, not {text!r}")


_READERS: dict[str, tuple[str, Callable[[str, str], Any]]] = {
    "device": ("device", lambda key, text: [text]),
    "queue-size": ("queue_size", _count),
    "max-batch": ("max_batch", _count),
    "max-wait-ms": ("max_wait", _seconds),
    "precision": ("precision", lambda key, text: precision_of(text)),
    "strict": ("strict", _switch),
    "host-node": ("host_nodes", lambda key, text: [text]),
    "file": ("file", lambda key, text: text),
    "name": ("name", lambda key, text: text),
    "cache-mb": ("cache_bytes", lambda key, text: _count(key, text) << 20),
    "pooling": ("pooling", lambda key, text: text.split(",")),
    "normalize": ("normalize", _switch),
}
"""For each key, its keyword and how its value is read. Lists add up when a key is repeated."""


def parse_model_settings(
    runtime: Runtime, assignments: Sequence[str] | None
) -> dict[str, dict[str, Any]]:
    settings: dict[str, dict[str, Any]] = {}
    for assignment in assignments or ():
        found = _ASSIGNMENT.fullmatch(assignment)
        key = found[2].lower().replace("_", "-").replace("host-nodes", "host-node") if found else ""
        if not found or key not in _READERS:
            raise InputError(
                f"--model-set takes NAME.KEY=VALUE, not {assignment!r}; "
                f"the keys are {', '.join(_READERS)}"
            )
        (keyword, read), own = _READERS[key], settings.setdefault(found[1], {})
        value = read(f"{found[1]}.{key}", found[3])
        own[keyword] = own.get(keyword, []) + value if isinstance(value, list) else value
    for own in settings.values():
        if "device" in own:
            own["device"] = resolve_devices(runtime, own["device"])
    return settings
