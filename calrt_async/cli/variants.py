"""From `--vary` to the rows of a benchmark: each device under each of its settings."""

import contextlib
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence

import attrs

from calrt_async import Runtime
from calrt_async.bench.contender import Entry
from calrt_async.cli.options import split_pair
from calrt_async.cli.runtimes import parse_settings, resolve_devices
from calrt_async.core.arguments import precision_of
from calrt_async.errors import InputError

MAX_ENTRIES = 64
_COUNTS = ("threads", "max_batch")
_FOR_EVERY_DEVICE = ("precision", *_COUNTS)


def parse_variations(options: Sequence[str] | None) -> dict[str, list[str]]:
    variations: dict[str, list[str]] = {}
    for option in options or ():
        key, text = split_pair(option)
        backend, dot, setting = (key or "").strip().partition(".")
        key = backend.lower() + dot + setting
        values = [value.strip() for value in text.split(",")]
        if not (key in _FOR_EVERY_DEVICE or (backend and setting)) or not all(values):
            raise InputError(
                "--vary takes BACKEND.KEY, precision, threads or max_batch with a list of values, "
                f"such as pcie_sim.lanes=1,4, not {option!r}"
            )
        if key == "precision":
            values = [precision_of(value.lower()) for value in values]
        if key in _COUNTS:
            values = [str(count) for count in parse_counts(f"--vary {key}", text)]
        variations[key] = list(dict.fromkeys([*variations.get(key, ()), *values]))
    return variations


def parse_counts(flag: str, text: str | None, most: int | None = None) -> list[int]:
    words = [] if text is None else [word.strip() for word in text.split(",")]
    if not all(re.fullmatch("0*[1-9][0-9]{0,8}", word) for word in words):
        raise InputError(f"{flag} takes whole numbers above 0, such as 1,2,4, not {text!r}")
    counts = sorted(set(map(int, words)))
    if most is not None and counts and counts[-1] > most:
        raise InputError(f"{flag} takes numbers up to {most:,}, not {counts[-1]:,}")
    return counts


@contextlib.contextmanager
def varied(
    entries: Sequence[Entry], variations: Mapping[str, Sequence[str]], settings: Sequence[str]
) -> Iterator[list[Entry]]:
    """Every combination that bears on an entry. A runtime's own settings need one of their own."""
    backends = [entry.device.partition(":")[0].lower() for entry in entries]
    for key in variations.keys() - _FOR_EVERY_DEVICE:
        if key.partition(".")[0] not in backends:
            raise InputError(f"--vary names {key!r}, but no device of that backend is measured")
    with contextlib.ExitStack() as stack:
        made: list[Entry] = []
        for entry, backend in zip(entries, backends, strict=True):
            keys = [x for x in variations if x in _FOR_EVERY_DEVICE or x.startswith(f"{backend}.")]
            for values in itertools.product(*(variations[key] for key in keys)):
                if len(made) == MAX_ENTRIES and variations:
                    raise InputError(f"--vary makes more than {MAX_ENTRIES} rows")
                made.append(_variant(entry, dict(zip(keys, values, strict=True)), settings, stack))
        yield made


def _variant(
    entry: Entry, chosen: Mapping[str, str], settings: Sequence[str], stack: contextlib.ExitStack
) -> Entry:
    own = [f"{key}={value}" for key, value in chosen.items() if key not in _FOR_EVERY_DEVICE]
    runtime, device = entry.runtime, entry.device
    if own or "threads" in chosen:
        threads = int(chosen.get("threads", runtime.threads))
        options = parse_settings([*settings, *own])
        runtime = stack.enter_context(Runtime(threads=threads, options=options))
        # A backend's only device stands for the backend, of which a setting may make a pool.
        backend = device.partition(":")[0]
        is_whole = resolve_devices(entry.runtime, [backend]) == [device]
        (device,) = resolve_devices(runtime, [backend if is_whole else device])
    return attrs.evolve(
        entry,
        runtime=runtime,
        device=device,
        variant=" ".join(f"{_short(key)}={value}" for key, value in chosen.items()),
        precision=precision_of(chosen.get("precision", entry.precision)),
        max_batch=int(chosen["max_batch"]) if "max_batch" in chosen else None,
    )


def _short(key: str) -> str:
    setting = key.partition(".")[2]
    return setting if setting and setting not in _FOR_EVERY_DEVICE else key
