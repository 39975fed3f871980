"""A backend's settings: declared as an attrs class, and checked against what the user gave."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import attrs

from calrt_async.core.arguments import real_number, whole_number
from calrt_async.errors import InputError

SettingsT = TypeVar("SettingsT")
ValueT = TypeVar("ValueT", bool, int, float, str)

_CHECK = "calrt_async.setting"


def setting(
    default: ValueT,
    *,
    choices: Sequence[ValueT] = (),
    minimum: float = -math.inf,
    maximum: float = math.inf,
) -> ValueT:
    """Declare a field of a settings class. It takes values of the type of `default`."""

    def check(label: str, value: Any) -> Any:
        if choices:
            # Compared as text, so that "Gen1" is "gen1" and the number 2.0 is the mode "2.0".
            for choice in choices:
                if str(choice).casefold() == str(value).casefold():
                    return choice
            accepted = "one of " + ", ".join(map(repr, choices))
        elif isinstance(default, bool | str):
            if isinstance(value, type(default)):
                return type(default)(value)
            accepted = "text" if isinstance(default, str) else "true or false"
        else:
            number = whole_number if isinstance(default, int) else real_number
            return number(label, value, least=minimum, most=maximum)
        raise InputError(f"{label} must be {accepted}, not {value!r}")

    return attrs.field(default=default, metadata={_CHECK: check})


def parse_settings(cls: type[SettingsT], given: Mapping[str, Any], *, backend: str) -> SettingsT:
    """Build `cls`, an attrs class of `setting` fields, from the user's options for `backend`.

    An unknown key or a bad value raises an `InputError` that names the accepted ones.
    """
    fields = attrs.fields(cls)  # type: ignore[arg-type]
    checks = {field.name: field.metadata[_CHECK] for field in fields}
    values = {}
    for key, value in given.items():
        if key not in checks:
            accepted = ", ".join(sorted(checks)) or "none"
            raise InputError(f"{backend} has no setting {key!r}; it accepts {accepted}")
        values[key] = checks[key](f"{backend} setting {key!r}", value)
    return cls(**values)
