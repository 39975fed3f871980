"""Execution providers. There is one, whose options may hold those of `Runtime.load`."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from calrt_async.api.load_arguments import LoadArguments
from calrt_async.ort.errors import InputValueError, InvalidArgument

CPU = "CPUExecutionProvider"

Providers = Sequence[str | tuple[str, dict[Any, Any]]]
ProviderOptions = Sequence[dict[Any, Any]]

_PREFIX = "calrt."
# A session's outputs are its file's, and its file is no calbin.
_LOAD_OPTIONS = sorted(LoadArguments.__annotations__.keys() - {"expose", "name"})


def get_available_providers() -> list[str]:
    return [CPU]


def get_all_providers() -> list[str]:
    return [CPU]


def own_options(
    providers: Providers | None, provider_options: ProviderOptions | None, *, fallback: bool
) -> dict[str, Any]:
    """The CPU provider's options that are meant for this runtime, with their prefix.

    Like ONNX Runtime, it passes over other providers with a warning, and with `fallback` over a
    malformed list too.
    """
    try:
        pairs = _pairs(providers, provider_options)
    except InputValueError as error:
        if not fallback:
            raise
        warnings.warn(f"{error}; falling back to {CPU}", stacklevel=3)
        return {}
    for name in dict(pairs).keys() - {CPU}:
        # Libraries filter this warning by its first words.
        message = f"Specified provider {name!r} is not in available provider names; using {CPU}"
        warnings.warn(message, stacklevel=3)
    options = next((options for name, options in pairs if name == CPU), {})
    return {key: value for key, value in options.items() if str(key).startswith(_PREFIX)}


def load_arguments(options: Mapping[str, Any]) -> dict[str, Any]:
    """`own_options` as the keywords of `Runtime.load`."""
    arguments = {key.removeprefix(_PREFIX): value for key, value in options.items()}
    if unknown := sorted(arguments.keys() - _LOAD_OPTIONS):
        known = ", ".join(_PREFIX + name for name in _LOAD_OPTIONS)
        raise InvalidArgument(f"there is no option {_PREFIX + unknown[0]!r}; there are: {known}")
    return arguments


def _pairs(providers: Any, options: Any) -> list[tuple[str, dict[Any, Any]]]:
    if providers is None:
        return []
    if isinstance(providers, str) or not isinstance(providers, Sequence):
        raise InputValueError(f"providers must be a list, not {providers!r}")
    pairs: list[Any]
    if options is None:
        pairs = [(each, {}) if isinstance(each, str) else each for each in providers]
    elif isinstance(options, Sequence) and len(options) == len(providers):
        pairs = list(zip(providers, options, strict=True))
    else:
        raise InputValueError("provider_options must be a list as long as providers")
    for pair in pairs:
        match pair:
            case (str(), dict()):
                continue
        raise InputValueError(f"a provider is a name, with a dict of options or not: {pair!r}")
    return pairs
