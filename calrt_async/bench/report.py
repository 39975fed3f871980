"""The results of a benchmark, and their JSON form. docs/cli.md describes every field.

Every later release must read what this one writes. So a new field needs a default, and `VERSION`
rises only if a field changes its meaning. Times are in seconds.
"""

import json
import math
from pathlib import Path
from typing import Any, Final, Literal

import attrs
import cattrs

from calrt_async.bench.deviation import Deviation
from calrt_async.errors import InputError

FORMAT: Final = "calrt-bench"
VERSION: Final = 1
_LARGEST_FIGURE = 1e50
_DEEPEST_SETTING = 32

ScenarioName = Literal["single", "concurrent", "poisson"]


@attrs.frozen
class Interval:
    """Where a figure lies, with 95% confidence."""

    low: float
    high: float


@attrs.frozen(kw_only=True)
class Percentiles:
    p50: float
    p90: float
    p99: float
    max: float


@attrs.frozen(kw_only=True)
class Turn:
    """One stretch of a scenario, during which the device had the host to itself."""

    requests: int
    figures: dict[str, float]
    """By the names that `ScenarioResult.figures` has."""
    yardstick: float | None = None
    """What a fixed piece of work took on the host, just before and after."""


@attrs.frozen(kw_only=True)
class ScenarioResult:
    """One pattern of load on one device. All is measured, except what says that it is modelled."""

    name: ScenarioName
    concurrency: int | None = None
    offered_rate: float | None = None
    batch: int | None = None
    """The size of the inputs' first axis, where a sweep set it."""
    requests: int
    unfinished: int = 0
    """Poisson arrivals that were given up, because the device fell too far behind."""
    throughput: float
    latency: Percentiles
    queue: float
    """This and the next three are means over the requests."""
    transfer: float
    compute: float
    modelled: float | None = None
    modelled_throughput: float | None = None
    loop_lag: Percentiles
    first_token: float | None = None
    token_rate: float | None = None
    """This and the last are a generator's medians over its streams."""
    host_load: float | None = None
    """How many of the host's cores were busy, on average."""
    intervals: dict[str, Interval] = attrs.Factory(dict)
    turns: tuple[Turn, ...] = ()

    @property
    def figures(self) -> dict[str, float]:
        figures = {
            "throughput": self.throughput,
            "p50": self.latency.p50,
            "p90": self.latency.p90,
            "p99": self.latency.p99,
            "queue": self.queue,
            "transfer": self.transfer,
            "compute": self.compute,
            "lag": self.loop_lag.p99,
            "first_token": self.first_token,
            "token_rate": self.token_rate,
        }
        return {name: value for name, value in figures.items() if value is not None}


@attrs.frozen(kw_only=True)
class Loading:
    seconds: float
    """With the kernels compiled already."""
    interval: Interval | None = None
    host_bytes: int | None = None
    """How much the process grew by a load and one request for each input."""
    device_bytes: int | None = None
    """The peak of the device's own memory by then."""


@attrs.frozen(kw_only=True)
class RateSearch:
    """The highest rate of Poisson arrivals that kept p99 under `limit`."""

    limit: float
    rate: float | None
    """None if no rate that was tried did."""
    surely_met: float | None
    surely_missed: float | None
    """The nearest rates at which the whole interval of p99 lay under, and over, the limit."""
    trials: tuple[ScenarioResult, ...]


@attrs.frozen(kw_only=True)
class DeviceResult:
    device: str
    variant: str = ""
    """The settings that tell it from other results of that device."""
    simulated: bool
    precision: str
    failure: str | None = None
    """Why the device could not run the model, or could not finish the scenarios."""
    host_nodes: int = 0
    """How many nodes ran on the host."""
    device_share: float | None = None
    """Of the multiply-accumulates, at the inputs' shapes; the least of a set. None if unknown."""
    error: Deviation | None = None
    """The worst output against the reference device, over all inputs."""
    worst_input: str | None = None
    has_nan: bool = False
    loading: Loading | None = None
    scenarios: tuple[ScenarioResult, ...] = ()
    sweep: tuple[ScenarioResult, ...] = ()
    highest_rate: RateSearch | None = None
    gaps: tuple[str, ...] = ()
    """Points of the sweep or the search that could not be measured, each with the reason."""

    @property
    def label(self) -> str:
        return f"{self.device} {self.variant}".rstrip()

    @property
    def has_run(self) -> bool:
        return self.error is not None or self.loading is not None

    @property
    def fault(self) -> str:
        return f"{'failed' if self.has_run else 'cannot run'}: {self.failure}"

    def scenario(self, name: ScenarioName) -> ScenarioResult | None:
        return next((run for run in self.scenarios if run.name == name), None)


@attrs.frozen(kw_only=True)
class Check:
    """One condition of a gate, and how it came out."""

    device: str
    passed: bool
    text: str


@attrs.frozen(kw_only=True)
class InputSummary:
    name: str
    dtype: str | None
    shape: tuple[int, ...] | None
    """None, like `dtype`, for a sequence or an absent optional."""


@attrs.frozen(kw_only=True)
class Environment:
    calrt_version: str
    python: str
    system: str
    cpu: str
    threads: int


@attrs.frozen(kw_only=True)
class Report:
    created: str
    model: str
    inputs: tuple[InputSummary, ...]
    environment: Environment
    settings: dict[str, dict[str, Any]]
    """The backend settings that were given."""
    duration: float
    reference: str | None
    """None if no device could run the model."""
    results: tuple[DeviceResult, ...]
    input_count: int = 1
    """`inputs` describes the first of these."""
    model_digest: str | None = None
    inputs_digest: str | None = None
    new_tokens: int | None = None
    """The length of each answer, if the model is a generator."""
    named_host_nodes: tuple[str, ...] = ()
    gate: tuple[Check, ...] = ()

    def to_document(self) -> dict[str, Any]:
        return {"format": FORMAT, "version": VERSION, **attrs.asdict(self)}


def read_report(path: Path) -> Report:
    """Open a report of this or any earlier release. Fields from later ones are ignored."""
    where = repr(str(path))
    try:
        document = json.loads(path.read_bytes(), parse_constant=_finite, parse_float=_finite)
    except OSError as error:
        raise InputError(f"cannot read {where}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where} is not valid JSON: {error}") from error
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise InputError(f"{where} is not a report from `calrt bench`")
    if document.get("version") != VERSION:
        raise InputError(
            f"{where} has format version {document.get('version')!r}, and this release reads "
            f"version {VERSION}; upgrade calrt-async"
        )
    try:
        return _converter().structure(document, Report)
    except cattrs.BaseValidationError as error:
        raise InputError(f"{where} is damaged: {cattrs.transform_error(error)[0]}") from error


def _converter() -> cattrs.Converter:
    """cattrs would otherwise read `"false"` as true, and `null` as the text "None"."""
    exact = cattrs.Converter()
    for kind in (str, bool, int, float):
        exact.register_structure_hook(kind, _of_kind)
    converter = exact.copy()
    # An error may be of any size. Other figures are multiplied and divided, and must not overflow.
    converter.register_structure_hook(Deviation, exact.get_structure_hook(Deviation))
    for kind in (int, float):
        converter.register_structure_hook(kind, _moderate)
    converter.register_structure_hook(Any, lambda value, _: _shallow(value, _DEEPEST_SETTING))
    return converter


def _of_kind(value: Any, kind: type) -> Any:
    is_number = kind in (int, float) and type(value) in (int, float)
    if not (type(value) is kind or (is_number and kind(value) == value)):
        raise TypeError(value)
    return kind(value)


def _moderate(value: Any, kind: type) -> Any:
    number = _of_kind(value, kind)
    if number and not 1 / _LARGEST_FIGURE <= abs(number) <= _LARGEST_FIGURE:
        raise ValueError(number)
    return number


def _shallow(value: Any, levels: int) -> Any:
    if isinstance(value, dict | list):
        if not levels:
            raise ValueError("nested too deeply")
        for item in value.values() if isinstance(value, dict) else value:
            _shallow(item, levels - 1)
    return value


def _finite(value: Any) -> float:
    if not math.isfinite(number := float(value)):
        raise ValueError(f"{value} is not a finite number")
    return number
