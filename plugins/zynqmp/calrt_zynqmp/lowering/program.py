"""A graph whose weights are on the device, and one request's way through its layers."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import lru_cache, partial

import attrs
import numpy as np

from calrt_async.backend import Graph, LoadOptions, Seat, TensorType, propagate_types
from calrt_async.errors import InputError, ModelError, UnsupportedError
from calrt_zynqmp.boards import CLOCK_HZ
from calrt_zynqmp.driver import Allocations, Driver
from calrt_zynqmp.lowering.encodings import Encoding
from calrt_zynqmp.lowering.layers import Layer
from calrt_zynqmp.lowering.saturation import Bounds, saturate
from calrt_zynqmp.lowering.selection import lower_part
from calrt_zynqmp.lowering.tensors import MapBatch, Shape, new_image

UPLOAD, DOWNLOAD = "upload", "download"

_REMEMBERED_SHAPES = 64
_WARM_UP_EXTENT = 32


@attrs.frozen(kw_only=True)
class LayerTiming:
    """What one layer of one request cost, over the whole batch."""

    name: str
    """Its first node's name, or for a transfer the tensor's."""
    op_type: str
    """Its operators joined by "+", or "upload" or "download"."""
    commands: int
    macs: int
    """Counted on the padded sizes that the fabric works on."""
    nbytes: int
    """Streamed through memory, as the cycle model counts them."""
    modelled_cycles: int

    @property
    def modelled_time(self) -> float:
        return self.modelled_cycles / CLOCK_HZ


OnLayer = Callable[[LayerTiming, float, float], None]
"""Takes a layer's cost, with its measured start and end."""


class FpgaProgram:
    """Holds nothing of any one request, so several may run at once."""

    def __init__(self, driver: Driver, graph: Graph, options: LoadOptions) -> None:
        self._driver = driver
        self._graph = graph
        self._operators = options.operators
        self._layers, refused, self._encodings = lower_part(graph, driver.device_info().filter_cap)
        if refused:
            reasons = (f"{node.label}: {reason}" for node, reason in refused.items())
            raise UnsupportedError(f"zynqmp cannot run {'; '.join(reasons)}")
        self._last_reader = {name: layer for layer in self._layers for name in layer.inputs}
        for info in graph.outputs:
            self._last_reader.pop(info.name, None)
        self._shapes_for = lru_cache(_REMEMBERED_SHAPES)(self._propagate)
        with ExitStack() as undo:
            self._weights = undo.enter_context(Allocations(driver))
            for layer in self._layers:
                layer.load(self._weights)
            self.weight_bytes = self._weights.nbytes
            self._warm_up()
            undo.pop_all()

    def release(self) -> None:
        self._weights.close()

    def run(
        self,
        inputs: Sequence[np.ndarray],
        seat: Seat,
        on_layer: OnLayer,
        count_replays: Callable[[], int],
    ) -> list[np.ndarray]:
        """`count_replays` says, before each transfer, how often it has to be made again."""
        arrays = {info.name: x for info, x in zip(self._graph.inputs, inputs, strict=True)}
        shapes = self._shapes_for(tuple(x.shape for x in inputs))
        run = _Run(self._driver, arrays, shapes, self._encodings, seat, on_layer, count_replays)
        try:
            for layer in self._layers:
                run.execute(layer)
                for name in layer.inputs:
                    if self._last_reader.get(name) is layer:
                        run.drop(name)
            return [run.result(info.name) for info in self._graph.outputs]
        finally:
            run.close()

    def _propagate(self, shapes: tuple[Shape, ...]) -> dict[str, Shape]:
        inputs = [
            TensorType(np.dtype(np.float32) if info.dtype is None else info.dtype, shape)
            for info, shape in zip(self._graph.inputs, shapes, strict=True)
        ]
        try:
            types = propagate_types(self._graph, inputs, self._operators)
        except ModelError as error:
            raise InputError(f"the inputs' shapes do not fit the model: {error}") from error
        return {name: found.shape for name, found in types.items()}

    def _warm_up(self) -> None:
        """Run once on zeros, so that kernels are compiled at load and not in the first request."""
        if any(layer.bounds for layer in self._layers):  # zeros would need no clipping
            with self._driver.exclusive(), Allocations(self._driver) as scratch:
                image = new_image(scratch, 2, 2, 8)
                image.scale[:] = self._driver.store_image(image.address, np.ones(image.shape))
                saturate(scratch, image, Bounds(0, 0, slack=0))
        zeros = []
        for info in self._graph.inputs:
            if info.shape is None:
                return
            shape = [
                extent if isinstance(extent, int) else _WARM_UP_EXTENT if axis else 1
                for axis, extent in enumerate(info.shape)
            ]
            zeros.append(np.broadcast_to(np.float32(0), shape))
        with suppress(InputError):  # the dynamic sizes were only a guess
            self.run(zeros, Seat(), lambda *_: None, lambda: 0)


class _Run:
    def __init__(
        self,
        driver: Driver,
        inputs: Mapping[str, np.ndarray],
        shapes: Mapping[str, Shape],
        encodings: Mapping[str, Encoding],
        seat: Seat,
        on_layer: OnLayer,
        count_replays: Callable[[], int],
    ) -> None:
        self._driver = driver
        self._inputs = inputs
        self._shapes = shapes
        self._encodings = encodings
        self._seat = seat
        self._on_layer = on_layer
        self._count_replays = count_replays
        self._owners: dict[str, Allocations] = {}
        self._forms: dict[str, list[MapBatch]] = {}
        """For each value, the tensor that was computed and then any other forms of it."""

    def execute(self, layer: Layer) -> None:
        shape = self._shapes[layer.output]
        channels_last = layer.channels_last
        if channels_last is None:
            present = [self._forms[name][0] for name in layer.inputs if name in self._forms]
            channels_last = bool(present) and present[0].channels_last
        sources = [
            self._fetch(name, shape if layer.elementwise else self._shapes[name], channels_last)
            for name in layer.inputs
        ]
        target = self._allocate(layer.output, shape, channels_last)
        filled = [source for source in sources if source.count]
        first = layer.nodes[0]
        if target.count and not filled:
            raise InputError(f"{first.label}: the FPGA cannot make values from an empty tensor")

        def run_sample(scratch: Allocations, index: int) -> None:
            layer.run(scratch, [source.image(index) for source in filled], target.image(index))
            if layer.bounds is not None:
                saturate(scratch, target.image(index), layer.bounds)

        op_types = "+".join(node.op_type for node in layer.nodes)
        self._for_each(first.name or first.outputs[0], op_types, target.count, run_sample)

    def result(self, name: str) -> np.ndarray:
        values, encoding = self._download(name), self._encodings.get(name)
        return values if encoding is None else encoding.encode(values, self._inputs)

    def _download(self, name: str) -> np.ndarray:
        tensor = self._forms[name][0]
        array = np.empty(tensor.shape, np.float32)
        self._for_each(name, DOWNLOAD, tensor.count, partial(tensor.download, array))
        return array

    def drop(self, name: str) -> None:
        if self._forms.pop(name, None) is not None:
            self._owners.pop(name).close()

    def close(self) -> None:
        for owner in self._owners.values():
            owner.close()

    def _fetch(self, name: str, shape: Shape, channels_last: bool) -> MapBatch:
        """A value as a layer needs it. The CPU does any broadcast or change of layout."""
        for tensor in self._forms.get(name, ()):
            if tensor.shape == shape and (len(shape) < 3 or tensor.channels_last == channels_last):
                return tensor
        if name not in self._inputs:
            array = self._download(name)
        elif name in self._encodings:
            array = self._encodings[name].decode(self._inputs[name], self._inputs)
        else:
            array = self._inputs[name]
        tensor = self._allocate(name, shape, channels_last)
        spread = np.broadcast_to(array, shape)
        self._for_each(name, UPLOAD, tensor.count, partial(tensor.upload, spread))
        return tensor

    def _allocate(self, name: str, shape: Shape, channels_last: bool) -> MapBatch:
        owner = self._owners.setdefault(name, Allocations(self._driver))
        tensor = MapBatch(owner, shape, channels_last)
        self._forms.setdefault(name, []).append(tensor)
        return tensor

    def _for_each(
        self, name: str, op_type: str, count: int, work: Callable[[Allocations, int], None]
    ) -> None:
        driver, start = self._driver, time.perf_counter()
        commands = macs = elements = cycles = 0
        for index in range(count):
            self._seat.raise_if_cancelled()
            replays = self._count_replays() if op_type in (UPLOAD, DOWNLOAD) else 0
            # Flags and registers belong to the whole device, so no other request may come between.
            with driver.exclusive(seat=self._seat), driver.trace() as calls:
                for _ in range(1 + replays):
                    with Allocations(driver) as scratch:
                        work(scratch, index)
            for call in calls:
                commands += call.cost.commands
                macs += call.cost.macs
                elements += call.cost.elements
                cycles += call.modelled_cycles
        timing = LayerTiming(
            name=name,
            op_type=op_type,
            commands=commands,
            macs=macs,
            nbytes=2 * elements,
            modelled_cycles=cycles,
        )
        self._on_layer(timing, start, time.perf_counter())
