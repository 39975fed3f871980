"""What each layer on a device does to a model's outputs, with all other layers exact.

Loading the whole model anew for each layer would take too long. So each layer is loaded once, by
itself. The device runs it on exact inputs, and the reference takes the result on to the outputs.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from calrt_async import Model, Outputs, Runtime
from calrt_async.bench.deviation import EXACT, Deviation, deviation, worst
from calrt_async.bench.pieces import Piece, cut
from calrt_async.core.arguments import Precision
from calrt_async.core.graph import Graph, ModelSource, Node
from calrt_async.devices.fallback.handover import prepare
from calrt_async.devices.fallback.host_nodes import name_of
from calrt_async.devices.placement import Placement, share_of_request
from calrt_async.errors import InputError, ModelError, UnsupportedError

Progress = Callable[[str], None]

_PROGRESS_STEPS = 10


@attrs.frozen(kw_only=True)
class Effect:
    nodes: tuple[str, ...]
    """The layer's first node, and those that a device would fuse into it."""
    op_types: tuple[str, ...]
    share: float | None
    """Its fraction of the model's multiply-accumulates."""
    own: Deviation | None
    """Of its own results. This and the next are None if the device cannot run it by itself."""
    on_outputs: Deviation | None
    """Of the output that suffers most."""


@attrs.frozen
class Run:
    outputs: Outputs
    placement: Placement
    """Counted for the run's inputs, where their shapes allow."""
    device_share: float | None


@attrs.frozen
class Subject:
    """A model and its inputs, on one device."""

    runtime: Runtime
    source: ModelSource
    feed: Mapping[str, Any]
    device: str
    precision: Precision = "float32"

    @contextlib.contextmanager
    def loaded(self, source: ModelSource, **options: Any) -> Iterator[Model]:
        model = self.runtime.load_sync(
            source, device=self.device, precision=self.precision, **options
        )
        try:
            yield model
        finally:
            model.unload(cancel=True).result()

    def run(self, host_nodes: Sequence[str] = (), expose: Sequence[str] = ()) -> Run:
        """Load the whole model as an application would, and run it once."""
        shapes = {name: x.shape for name, x in self.feed.items() if isinstance(x, np.ndarray)}
        with self.loaded(self.source, host_nodes=host_nodes, expose=expose) as model:
            outputs, placement = model.infer_sync(self.feed), model.placement
        with contextlib.suppress(InputError, ModelError, UnsupportedError):
            sized = placement.for_shapes(shapes)
            list(sized)  # Counting can fail on an operator that only the backend knows.
            placement = sized
        return Run(outputs, placement, share_of_request(placement, self.feed))


def measure_effects(
    subject: Subject,
    reference: Subject,
    placement: Placement,
    show: Progress,
    wanted: Callable[[Node], bool] = lambda node: True,
) -> list[Effect]:
    """For the layers that `placement` has on the device, the most harmful first."""
    graph = prepare(subject.source.graph, subject.runtime._manager.operators())
    pieces = cut(graph, placement)
    layers = [piece for piece in pieces if piece.on_device and any(map(wanted, piece.nodes))]
    if not layers:
        return []
    total = sum(node.macs or 0 for node in placement)
    effects = []
    with contextlib.ExitStack() as models:
        show(f"Loading each layer on {reference.device}")
        exact = _ExactRun(graph, pieces, reference, models)
        for index, layer in enumerate(layers):
            if index % -(-len(layers) // _PROGRESS_STEPS) == 0:
                show(f"Measuring layer {index + 1} of {len(layers)}")
            own, on_outputs = _measure(subject, graph, layer, exact)
            effect = Effect(
                nodes=tuple(map(name_of, layer.nodes)),
                op_types=tuple(node.op_type for node in layer.nodes),
                share=layer.macs / total if total and layer.macs is not None else None,
                own=own,
                on_outputs=on_outputs,
            )
            effects.append(effect)
    return sorted(effects, key=lambda effect: -(effect.on_outputs or EXACT).severity)


class _ExactRun:
    """The reference's values between the pieces, from which it can take up the run anywhere."""

    def __init__(
        self, graph: Graph, pieces: Sequence[Piece], on: Subject, stack: contextlib.ExitStack
    ) -> None:
        self.values = dict(on.feed)
        self._outputs = {info.name for info in graph.outputs}
        self._last_reader = {name: piece for piece in pieces for name in piece.inputs}
        self._models: dict[Piece, Model] = {}
        for piece in pieces:
            model = stack.enter_context(on.loaded(piece.as_model(graph, self.values)))
            self._models[piece] = model
            self.values.update(model.infer_sync({name: self.values[name] for name in piece.inputs}))

    def effect_of(self, results: Mapping[str, Any]) -> Deviation:
        """How far the outputs move if these values take the place of the exact ones."""
        changed = dict(results)
        for piece, model in self._models.items():
            if changed.keys().isdisjoint(piece.inputs):
                continue
            feed = {name: changed.get(name, self.values[name]) for name in piece.inputs}
            try:
                changed.update(model.infer_sync(feed))
            except InputError:
                return Deviation(mismatch="a later shape or index changes")
            for name in piece.inputs:
                if self._last_reader[name] is piece and name not in self._outputs:
                    changed.pop(name, None)
        reached = self._outputs & changed.keys()
        return worst(deviation(changed[name], self.values[name]) for name in reached)


def _measure(
    subject: Subject, graph: Graph, layer: Piece, exact: _ExactRun
) -> tuple[Deviation | None, Deviation | None]:
    try:
        with subject.loaded(layer.as_model(graph, exact.values), strict=True) as model:
            results = model.infer_sync({name: exact.values[name] for name in layer.inputs})
    except (UnsupportedError, ModelError):
        return None, None
    own = worst(deviation(y, exact.values[name]) for name, y in results.items())
    return own, EXACT if own == EXACT else exact.effect_of(results)
