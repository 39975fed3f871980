"""The synchronous runtime: plugins, their devices, and models put on them."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import attrs

from calrt_async.core.arguments import Precision
from calrt_async.errors import CalrtError, ClosedError, DeviceError, DeviceMemoryError, InputError

if TYPE_CHECKING:
    from calrt_async.backend.types import DeviceInfo
    from calrt_async.core.graph import Graph, ModelSource
    from calrt_async.devices.catalog import Catalog
    from calrt_async.devices.deployment import Deployment
    from calrt_async.devices.open_device import OpenDevice
    from calrt_async.ops.base import Operator
    from calrt_async.ops.registry import OperatorRegistry

log = logging.getLogger(__name__)


class DeviceManager:
    """Imports and does each thing on first need, which keeps the slow parts off event loops."""

    def __init__(
        self,
        *,
        threads: int,
        options: Mapping[str, Mapping[str, Any]],
        plugins: Iterable[object],
        operators: Iterable[type[Operator]],
        entry_points: bool,
    ) -> None:
        self._threads = threads
        self._options = options
        self._plugins = list(plugins)
        self._custom_operators = list(operators)
        self._entry_points = entry_points
        self.on_open: Callable[[OpenDevice], None] = lambda device: None
        self._catalog: Catalog | None = None
        self._operators: OperatorRegistry | None = None
        self._open: dict[str, OpenDevice] = {}
        self._closed = False
        self._catalog_lock = threading.Lock()
        self._operators_lock = threading.Lock()
        self._open_lock = threading.Lock()

    def catalog(self) -> Catalog:
        from calrt_async.devices.catalog import Catalog
        from calrt_async.devices.plugins import PluginRegistry

        with self._catalog_lock:
            if self._catalog is None:
                plugins = PluginRegistry(self._plugins, entry_points=self._entry_points)
                self._catalog = Catalog(plugins, self._options)
            return self._catalog

    def operators(self) -> OperatorRegistry:
        with self._operators_lock:
            if self._operators is None:
                self._operators = self._gather_operators()
            return self._operators

    def open(self, info: DeviceInfo) -> OpenDevice:
        from calrt_async.devices.catalog import backend_of
        from calrt_async.devices.open_device import OpenDevice

        if opened := self._open.get(info.name):
            return opened
        catalog, backend = self.catalog(), backend_of(info)
        with self._open_lock:
            if self._closed:
                raise ClosedError("the runtime is closed")
            if info.name not in self._open:
                device = OpenDevice(info, catalog.plugins.hooks(backend, info.name), self._threads)
                device.open(catalog.settings(backend))
                self.on_open(device)
                self._open[info.name] = device
            return self._open[info.name]

    def read(self, source: Any, name: str | None, expose: Collection[str] | bool) -> ModelSource:
        from calrt_async.core.graph import ModelSource
        from calrt_async.formats.sources import read_model

        if isinstance(source, ModelSource):
            model = source
        else:
            model = read_model(source, name=name, implements=self.operators().implements)
        if not expose:
            return model
        exposed = model.graph.exposing(_values_to_expose(model.graph, expose))
        from calrt_async.formats.onnx_writer import write_onnx

        return attrs.evolve(model, graph=exposed, original=partial(write_onnx, exposed))

    def deploy(
        self,
        source: ModelSource,
        devices: Sequence[DeviceInfo],
        *,
        disable: Collection[str],
        strict: bool,
        host_nodes: Collection[str],
        precision: Precision,
    ) -> list[Deployment]:
        """Put a model on all the devices or none.

        Of several, one that is lost or failing gets it with a later request.
        """
        from calrt_async.backend.types import LoadOptions
        from calrt_async.devices.deployment import Deployment
        from calrt_async.devices.fallback.host_nodes import select

        for_host = select(source.graph, host_nodes)
        options = LoadOptions(
            operators=self.operators(), disable=_optimisations(disable), precision=precision
        )
        deployments = [
            Deployment(self.open(info), source, options, strict=strict, for_host=for_host)
            for info in devices
        ]
        failed = 0
        try:
            for deployment in deployments:
                try:
                    deployment.configure()
                except DeviceError as error:
                    failed += 1
                    if failed == len(deployments) or isinstance(error, DeviceMemoryError):
                        raise
                    name = deployment.device.name
                    log.warning("%s did not take %r: %r", name, source.name, str(error))
        except BaseException:
            for deployment in deployments:
                deployment.close()
            raise
        return deployments

    def release(self, device: OpenDevice) -> None:
        """Close one device. Its next use opens it afresh."""
        with self._open_lock:
            self._open.pop(device.name)
            device.close()

    def close(self) -> None:
        with self._open_lock:
            self._closed = True
        for device in reversed(list(self._open.values())):
            device.close()

    def _gather_operators(self) -> OperatorRegistry:
        from calrt_async.ops.registry import OperatorRegistry

        plugins = self.catalog().plugins
        accepted = self._custom_operators
        registry = OperatorRegistry(accepted)
        for label, hook in plugins.operator_hooks():
            try:
                offered = [*accepted, *(cls for cls in hook() if cls not in accepted)]
                registry, accepted = OperatorRegistry(offered), offered
            except (CalrtError, TypeError) as error:
                plugins.report(label, f"its operators were refused: {error}")
        return registry


def _values_to_expose(graph: Graph, expose: Collection[str] | bool) -> list[str]:
    computed = dict.fromkeys(name for node in graph.nodes for name in node.outputs if name)
    if isinstance(expose, bool):
        return list(computed)
    names = [expose] if isinstance(expose, str) else list(expose)
    if unknown := [name for name in names if name not in computed]:
        raise InputError(f"cannot expose {', '.join(map(repr, unknown))}: no node computes that")
    return names


def _optimisations(disable: Collection[str]) -> frozenset[str]:
    if not disable:
        return frozenset()
    from calrt_async.compiler.passes import OPTIMISATIONS

    given = [disable] if isinstance(disable, str) else disable
    names = frozenset(str(name).strip().lower() for name in given)
    if unknown := sorted(names.difference(OPTIMISATIONS)):
        raise InputError(
            f"cannot disable {', '.join(map(repr, unknown))}; "
            f"the optimisations are: {', '.join(OPTIMISATIONS)}"
        )
    return names
