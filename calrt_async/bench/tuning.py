"""Finding a few nodes for the host that bring a device's error under a limit.

The layers' effects only suggest which sets to try. Every verdict comes from a real load.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence

import attrs

from calrt_async.bench.deviation import EXACT, Deviation, deviation, worst
from calrt_async.bench.effects import Effect, Progress, Run, Subject, measure_effects
from calrt_async.bench.tables import error_text
from calrt_async.devices.placement import HOST

_SEARCH_TRIALS = 8
_TRIMMING_TRIALS = 8
_COST_OF_A_CUT = 0.002  # as a share of the work, so that light layers do not move for nothing
_MISMATCH = 10.0  # stands for the relative error where there is none


@attrs.frozen(kw_only=True)
class Trial:
    host_nodes: tuple[str, ...]
    error: Deviation
    """Of the output that is furthest from the reference."""
    device_share: float | None
    device_nodes: int

    def uses_device(self, untuned: "Trial") -> bool:
        """Activations alone do not count, if the device had products to begin with."""
        return self.device_nodes > 0 and (self.device_share != 0 or not untuned.device_share)

    @property
    def merit(self) -> tuple[float, int, float]:
        return self.device_share or 0.0, -len(self.host_nodes), -self.error.severity


@attrs.frozen(kw_only=True)
class Tuning:
    met: bool
    """It does not count to meet the limit by leaving the device none of the work."""
    best: Trial
    """If the limit is not `met`, the closest that still uses the device."""
    trials: Sequence[Trial]
    effects: Sequence[Effect]


def tune(
    subject: Subject, reference: Subject, limit: float, given: Sequence[str], show: Progress
) -> Tuning:
    """The `given` names and patterns stay on the host in any case."""
    show(f"Running on {reference.device} and {subject.device}")
    expected, first = reference.run(), subject.run(given)
    untuned = _judge(given, first, expected)
    if not untuned.device_nodes:
        return Tuning(met=False, best=untuned, trials=[untuned], effects=[])
    if untuned.error.severity <= limit:
        return Tuning(met=True, best=untuned, trials=[untuned], effects=[])

    effects = measure_effects(subject, reference, first.placement, show)
    trials = {frozenset[str](): untuned}
    order = {node.name: index for index, node in enumerate(first.placement)}

    def attempt(names: Iterable[str]) -> Trial:
        if (key := frozenset(names)) not in trials:
            host_nodes = [*given, *sorted(key, key=order.__getitem__)]
            trial = trials[key] = _judge(host_nodes, subject.run(host_nodes), expected)
            show(f"With {len(host_nodes)} named for the host: error {error_text(trial.error)}")
        return trials[key]

    if (layers := _search(effects, limit, attempt)) is not None:
        _trim(layers, limit, attempt)
    usable = [trial for trial in trials.values() if trial.uses_device(untuned)]
    passed = [trial for trial in usable if trial.error.severity <= limit]
    closest = min(usable, key=lambda trial: trial.error.severity)
    best = max(passed, key=lambda trial: trial.merit, default=closest)
    return Tuning(met=bool(passed), best=best, trials=list(trials.values()), effects=effects)


def _judge(host_nodes: Sequence[str], got: Run, expected: Run) -> Trial:
    return Trial(
        host_nodes=tuple(host_nodes),
        error=worst(deviation(y, expected.outputs[name]) for name, y in got.outputs.items()),
        device_share=got.device_share,
        device_nodes=sum(node.device != HOST for node in got.placement),
    )


_Attempt = Callable[[Iterable[str]], Trial]


def _search(effects: Sequence[Effect], limit: float, attempt: _Attempt) -> list[Effect] | None:
    """The best set of layers that passed. Each trial corrects how much harm may stay."""
    passed: list[tuple[Trial, list[Effect]]] = []
    enough, too_much = 0.0, sum(map(_harm, effects))
    left, trial = too_much, attempt(())
    for step in range(1, _SEARCH_TRIALS + 1):
        allowed = left * (limit / max(_size(trial.error), limit / 4)) ** 2
        if not passed:  # Hasten, in case the error falls more slowly than the harm.
            allowed = min(allowed, left * 0.8**step) if step < _SEARCH_TRIALS else 0.0
        elif not enough * 1.1 < allowed < too_much / 1.1:
            allowed = (enough * too_much) ** 0.5 or too_much / 4
        layers, left = _cheapest(effects, allowed)
        trial = attempt(_names(layers))
        if trial.error.severity <= limit:
            passed.append((trial, layers))
            enough = max(enough, allowed)
        else:
            too_much = min(too_much, left)
        if too_much <= enough * 1.1:
            break
    return max(passed, key=lambda found: found[0].merit)[1] if passed else None


def _cheapest(effects: Sequence[Effect], allowed: float) -> tuple[list[Effect], float]:
    """Layers of little work whose move leaves no more harm than `allowed`, and what is left."""
    ranked = sorted(effects, key=_worth)
    left, kept = 0.0, 0
    while kept < len(ranked) and left + _harm(ranked[kept]) <= allowed:
        left += _harm(ranked[kept])
        kept += 1
    moved = []
    # The last to be taken may have made lesser ones needless.
    for layer in sorted(ranked[kept:], key=_cost, reverse=True):
        if left + _harm(layer) <= allowed:
            left += _harm(layer)
        else:
            moved.append(layer)
    return moved, left


def _trim(layers: Sequence[Effect], limit: float, attempt: _Attempt) -> None:
    """Try to do without some of the names."""
    best, tried = attempt(_names(layers)), 0
    names = set(_names(layers))
    for spare in _spares(sorted(layers, key=_worth)):
        if tried < _TRIMMING_TRIALS and not names.isdisjoint(spare):
            tried += 1
            trial = attempt(names.difference(spare))
            if trial.error.severity <= limit and trial.merit > best.merit:
                best, names = trial, names.difference(spare)


def _spares(layers: Sequence[Effect]) -> Iterator[Sequence[str]]:
    yield [name for layer in layers for name in layer.nodes[1:]]
    yield from (layer.nodes for layer in layers)
    yield from ([name] for name in _names(layers))


def _names(layers: Iterable[Effect]) -> list[str]:
    return [name for layer in layers for name in layer.nodes]


def _harm(layer: Effect) -> float:
    """Independent errors add up in squares.

    Its own error breaks ties, as where one layer alone never changes a class label. No layer is
    quite harmless, so that all of them move in the end.
    """
    return _size(layer.on_outputs) ** 2 + (1e-3 * _size(layer.own)) ** 2 + 1e-30


def _cost(layer: Effect) -> float:
    return (layer.share or 0.0) + _COST_OF_A_CUT


def _worth(layer: Effect) -> float:
    return _harm(layer) / _cost(layer)


def _size(error: Deviation | None) -> float:
    relative = (error or EXACT).relative
    return _MISMATCH if relative is None else min(relative, 1e100)
