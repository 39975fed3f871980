"""Numbers and names as the terminal and the HTML report both show them."""

import math
from collections.abc import Sequence

import attrs

ABSENT = "-"


@attrs.frozen(kw_only=True)
class Table:
    """Plain text in rows. Whoever draws it escapes the text for its own medium."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    numeric: Sequence[int] = ()
    """The columns to align right."""
    notes: Sequence[str] = ()


def printable(text: str) -> str:
    """Spell out control characters, with which a name could forge lines or drive a terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def dtype_name(dtype: object) -> str | None:
    if dtype is None:
        return None
    return "string" if str(dtype) == "object" else str(dtype)


def figure(value: float | None) -> str:
    """Three significant digits or all the whole ones, and never an exponent."""
    if value is None:
        return ABSENT
    if value <= 0:
        return "0"
    decimals = 2 - math.floor(math.log10(value))
    return f"{value:,.{min(max(decimals, 0), 3)}f}"


def milliseconds(seconds: float | None) -> str:
    return figure(None if seconds is None else seconds * 1e3)


def percent(fraction: float | None) -> str:
    return ABSENT if fraction is None else f"{fraction:.1%}"


def share_of_work(fraction: float | None) -> str:
    """Only all of the work shows as 100%."""
    if fraction is None:
        return "unknown"
    return percent(fraction if fraction == 1 else min(fraction, 0.999))


def scientific(value: float | None) -> str:
    if value is None:
        return ABSENT
    return f"{value:.1e}" if value else "0"


def byte_size(nbytes: int | None) -> str:
    if nbytes is None:
        return ABSENT
    for unit, size in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if nbytes >= size:
            return f"{figure(nbytes / size)} {unit}"
    return f"{nbytes} B"
