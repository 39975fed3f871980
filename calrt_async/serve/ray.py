"""A Ray Serve deployment whose replicas each own a runtime. Needs the `ray` extra."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from calrt_async import Model, Runtime
from calrt_async.core.extras import needing_extra
from calrt_async.errors import DeviceLostError, InputError
from calrt_async.formats.hub import is_hub_address
from calrt_async.formats.locations import split_name
from calrt_async.serve.app import create_app
from calrt_async.serve.bodies import MAX_BODY_BYTES
from calrt_async.serve.loading import Loader
from calrt_async.serve.reloading import open_catalog

with needing_extra("ray", "Ray Serve"):
    from ray import serve
    from starlette.applications import Starlette

__all__ = ["create_deployment"]

# Ray's own defaults give a replica too few requests to batch, and never shed load.
_DEPLOYMENT_DEFAULTS = {"name": "calrt", "max_ongoing_requests": 32, "max_queued_requests": 1024}


def create_deployment(
    *paths: str | os.PathLike[str],
    device: str | Sequence[str] | None = None,
    threads: int = 1,
    options: Mapping[str, Mapping[str, Any]] | None = None,
    load_options: Mapping[str, Any] | None = None,
    model_options: Mapping[str, Mapping[str, Any]] | None = None,
    reload: bool = False,
    max_body_bytes: int = MAX_BODY_BYTES,
    **deployment_options: Any,
) -> serve.Application:
    """Make an application for `ray.serve.run` from files or folders that every node can read.

    They are given as to `calrt serve`, so a string may be `NAME=PATH`. Each replica reserves
    `threads` CPUs, opens `Runtime(threads=threads, options=options)` and loads every model with
    `device` and `load_options`, and then with what `model_options` has under its name. With
    `reload`, it follows changes to the files. Further keywords, such as `num_replicas` or
    `autoscaling_config`, go to `ray.serve.deployment`.
    """
    if not paths:
        raise InputError("give at least one model file")
    settings: dict[str, Any] = _DEPLOYMENT_DEFAULTS | deployment_options
    settings["ray_actor_options"] = {"num_cpus": threads, **settings.get("ray_actor_options", {})}
    return serve.deployment(**settings)(serve.ingress()(_Replica)).bind(
        [_from_anywhere(path) for path in paths],
        {"threads": threads, "options": options},
        {"device": device, **(load_options or {})},
        max_body_bytes,
        model_options,
        reload,
    )


def _from_anywhere(given: str | os.PathLike[str]) -> str:
    """A replica's working directory is not this process's."""
    name, location = split_name(given)
    location = location if is_hub_address(location) else os.path.abspath(location)
    return location if name is None else f"{name}={location}"


class _Replica:
    def __init__(
        self,
        paths: Sequence[str],
        runtime_options: Mapping[str, Any],
        load_options: Mapping[str, Any],
        max_body_bytes: int,
        model_options: Mapping[str, Mapping[str, Any]] | None = None,
        reload: bool = False,
    ) -> None:
        self._runtime = Runtime(**runtime_options)
        loader = Loader(self._runtime, paths, load_options, model_options)
        self._models = open_catalog(loader, reload)
        self._max_body_bytes = max_body_bytes

    def __serve_build_asgi_app__(self) -> Starlette:
        return create_app(self._models, max_body_bytes=self._max_body_bytes)

    async def infer(
        self, inputs: Any, *, model: str | None = None, priority: int = 0
    ) -> dict[str, Any]:
        """Run `model`, which may be left out if only one takes tensors."""
        names = [name for name, each in self._models.items() if isinstance(each, Model)]
        if model is None and len(names) == 1:
            (model,) = names
        with self._models.using(model or "") as found:
            if not isinstance(found, Model):
                raise InputError(f"`model` should be one of {names}, not {model!r}")
            return dict(await found.infer(inputs, priority=priority))

    async def check_health(self) -> None:
        """Ray replaces a replica that raises here."""
        for name, model in self._models.items():
            if not model.ready:
                raise DeviceLostError(f"model {name!r} has no device left")
