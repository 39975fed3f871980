"""Making the runtime that the options describe, and choosing among its devices."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from typing import Any

from calrt_async import Runtime
from calrt_async.cli import terminal
from calrt_async.cli.options import split_pair
from calrt_async.errors import InputError


def parse_settings(assignments: Sequence[str] | None) -> dict[str, dict[str, Any]]:
    """Turn `BACKEND.KEY=VALUE` texts into `Runtime`'s options."""
    settings: dict[str, dict[str, Any]] = {}
    for assignment in assignments or ():
        target, value = split_pair(assignment)
        backend, _, key = (target or "").strip().partition(".")
        if not backend or not key:
            raise InputError(
                f"--set takes BACKEND.KEY=VALUE, such as pcie_sim.count=2, not {assignment!r}"
            )
        settings.setdefault(backend.lower(), {})[key] = parse_value(value.strip())
    return settings


def parse_value(text: str) -> Any:
    """JSON if it is, and otherwise a word."""
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    try:
        value = json.loads(text)
        json.dumps(value, allow_nan=False)  # reports repeat the settings
    except (ValueError, RecursionError):
        return text
    return value


@contextlib.contextmanager
def open_runtime(threads: int | None, assignments: Sequence[str] | None) -> Iterator[Runtime]:
    options = parse_settings(assignments)
    with terminal.showing_warnings(), Runtime(threads=threads, options=options) as runtime:
        yield runtime


def resolve_devices(runtime: Runtime, wanted: Sequence[str] | None) -> list[str]:
    """The proper names of the devices wanted, or of all. A backend of several stays a pool."""
    names = [info.name for info in runtime.devices()]
    if not wanted:
        return names
    known = {name.lower(): name for name in names}
    for backend in {name.partition(":")[0] for name in names}:
        members = [name for name in names if name.startswith(f"{backend}:")]
        known[backend.lower()] = members[0] if len(members) == 1 else backend
    resolved = []
    for word in (word.strip() for text in wanted for word in text.split(",")):
        # For a word that is not known, the runtime raises an error that says why.
        resolved.append(known.get(word.lower()) or runtime.device(word).name)
    return list(dict.fromkeys(resolved))
