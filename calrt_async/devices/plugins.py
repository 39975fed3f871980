"""Finding and vetting plugins. One that is unfit is set aside, and the rest keep working."""

import inspect
import logging
import re
from collections.abc import Iterable
from importlib import metadata
from typing import Any

import attrs
import pluggy

from calrt_async.backend import hookspecs
from calrt_async.backend.types import API_VERSION, BackendInfo
from calrt_async.devices.hooks import Hook, Hooks, bind_hook, bind_hooks
from calrt_async.errors import CalrtError, DeviceError

log = logging.getLogger(__name__)

GROUP = "calrt_async"
_DISTRIBUTION = "calrt-async"
_REQUIRED = ("calrt_discover", "calrt_open", "calrt_configure", "calrt_infer")
_BACKEND_NAME = re.compile(r"[a-z0-9][a-z0-9_.-]*")


@attrs.frozen
class PluginProblem:
    """A plugin that was left out, and why."""

    plugin: str
    reason: str


class PluginRegistry:
    """The plugins of one runtime: `given` ones first, then those of the entry points."""

    def __init__(self, given: Iterable[object], *, entry_points: bool) -> None:
        self.problems: list[PluginProblem] = []
        self._manager = pluggy.PluginManager(GROUP)
        self._manager.add_hookspecs(hookspecs)
        self._labels: dict[int, str] = {}
        self._backends: dict[str, object] = {}
        for plugin in given:
            self._admit(plugin, getattr(plugin, "__name__", type(plugin).__name__))
        if entry_points:
            self._admit_installed()

    @property
    def backends(self) -> list[str]:
        return list(self._backends)

    def hooks(self, backend: str, owner: str) -> Hooks:
        return bind_hooks(self._manager, self._backends[backend], owner)

    def operator_hooks(self) -> list[tuple[str, Hook]]:
        """Each plugin's `calrt_operators`, with the plugin's name."""
        found = []
        for _, plugin in self._manager.list_name_plugin():
            label = self._labels[id(plugin)]
            if hook := bind_hook(self._manager, plugin, "calrt_operators", label):
                found.append((label, hook))
        return found

    def report(self, plugin: str, reason: str) -> None:
        log.info("plugin %r is left out: %s", plugin, reason)
        self.problems.append(PluginProblem(plugin, reason))

    def _admit_installed(self) -> None:
        # The bundled backends go first, so that installing a plugin cannot take one's name.
        entries = metadata.entry_points(group=GROUP)
        ours = {x for x in {entry.dist for entry in entries} if x and x.name == _DISTRIBUTION}
        for entry in sorted(entries, key=lambda entry: (entry.dist not in ours, entry.name)):
            try:
                plugin = entry.load()
            except (Exception, SystemExit) as error:
                self.report(entry.name, f"failed to import: {type(error).__name__}: {error}")
            else:
                self._admit(plugin, entry.name)

    def _admit(self, plugin: object, label: str) -> None:
        if self._manager.is_registered(plugin):
            return
        try:
            backend = _vet(plugin, label)
        except (CalrtError, pluggy.PluginValidationError) as error:
            self.report(label, " ".join(str(error).splitlines()))
            return
        except Exception as error:
            self.report(label, f"could not be registered: {type(error).__name__}: {error}")
            return
        if backend in self._backends:
            holder = self._labels[id(self._backends[backend])]
            self.report(label, f"the backend name {backend!r} is taken by the plugin {holder!r}")
            return
        self._manager.register(plugin, name=f"{label}-{len(self._labels)}")
        self._labels[id(plugin)] = label
        if backend is not None:
            self._backends[backend] = plugin


def _vet(plugin: object, label: str) -> str | None:
    """Try a plugin in a manager of its own. Return its backend's name, if it is a backend."""
    if inspect.isclass(plugin):
        raise DeviceError("is a class; a plugin is a module or an instance")
    manager = pluggy.PluginManager(GROUP)
    manager.register(plugin, name=label)
    # Before the specs: hooks of another API version may not fit, and the version is the cause.
    backend = _backend_name(manager, plugin, label)
    manager.add_hookspecs(hookspecs)
    manager.check_pending()
    callers = manager.get_hookcallers(plugin)
    if not callers:
        raise DeviceError("implements no hook; mark each with calrt_async.backend.hookimpl")
    for caller in callers:
        if any(_is_async(each.function) for each in caller.get_hookimpls()):
            raise DeviceError(f"{caller.name} is async, but hooks must be synchronous")
    missing = [name for name in _REQUIRED if not bind_hook(manager, plugin, name, label)]
    if "calrt_infer" in missing and bind_hook(manager, plugin, "calrt_submit", label):
        missing.remove("calrt_infer")
    if backend is not None and missing:
        raise DeviceError(f"lacks the required hooks {', '.join(missing)}")
    if backend is None and len(missing) < len(_REQUIRED):
        raise DeviceError("lacks the required hook calrt_backend")
    return backend


def _backend_name(manager: pluggy.PluginManager, plugin: object, label: str) -> str | None:
    if not hasattr(manager.hook, "calrt_backend"):
        return None
    hook = bind_hook(manager, plugin, "calrt_backend", label)
    declared = manager.hook.calrt_backend.get_hookimpls()
    if hook is None or any(_is_async(each.function) for each in declared):
        return None
    info = hook()
    if not isinstance(info, BackendInfo):
        raise DeviceError(f"calrt_backend returned {type(info).__name__}, not a BackendInfo")
    if info.api_version != API_VERSION:
        raise DeviceError(
            f"targets plugin API version {info.api_version}; this runtime has version {API_VERSION}"
        )
    if not _BACKEND_NAME.fullmatch(info.name):
        raise DeviceError(
            f"the backend name {info.name!r} is not made of lower-case letters, digits and '_.-'"
        )
    return info.name


def _is_async(function: Any) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
