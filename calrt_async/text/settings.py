"""What a caller may ask of one answer."""

from collections.abc import Sequence
from typing import Any, TypedDict

from calrt_async.core.arguments import finite_number, real_number, whole_number
from calrt_async.errors import InputError
from calrt_async.text.sampling import Penalties, Sampler

MAX_STOPS = 64
MAX_STOP_LENGTH = 1024


class SettingArguments(TypedDict, total=False):
    """The options of `Generator.stream`, which describes them."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    presence_penalty: float
    frequency_penalty: float
    seed: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool


class Settings:
    """Checked settings, with the sampler that they describe."""

    def __init__(
        self,
        *,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        presence_penalty: float = 0,
        frequency_penalty: float = 0,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        ignore_eos: bool = False,
    ) -> None:
        if temperature is None:
            temperature = 0 if top_k is None and top_p is None and seed is None else 1
        if not isinstance(ignore_eos, bool):
            raise InputError(f"ignore_eos must be True or False, not {ignore_eos!r}")
        if top_p is not None and real_number("top_p", top_p, most=1) == 0:
            raise InputError("top_p must be above 0")
        self.max_tokens = None if max_tokens is None else whole_number("max_tokens", max_tokens)
        self.stops = _stop_strings(stop)
        self.ignore_eos = ignore_eos
        self.penalties = Penalties(
            real_number("presence_penalty", presence_penalty, least=-2, most=2),
            real_number("frequency_penalty", frequency_penalty, least=-2, most=2),
        )
        self.sampler = Sampler(
            finite_number("temperature", temperature, least=0),
            None if top_k is None else whole_number("top_k", top_k),
            1.0 if top_p is None else float(top_p),
            None if seed is None else whole_number("seed", seed, least=0),
        )


def _stop_strings(stop: Any) -> tuple[str, ...]:
    stops = () if stop is None else (stop,) if isinstance(stop, str) else stop
    if not isinstance(stops, list | tuple | set | frozenset) or not all(
        isinstance(each, str) and each for each in stops
    ):
        raise InputError(f"stop must be a string or a list of them, none empty, not {stop!r:.80}")
    if len(stops) > MAX_STOPS or any(len(each) > MAX_STOP_LENGTH for each in stops):
        raise InputError(f"stop takes up to {MAX_STOPS} strings of {MAX_STOP_LENGTH:,} characters")
    return tuple(stops)
