"""A Ray Serve deployment whose replicas each own a runtime. Needs the `ray` extra."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from ray import serve
from starlette.applications import Starlette

from calrt_async import Runtime
from calrt_async.errors import DeviceLostError, InputError
from calrt_async.formats.hub import is_hub_address
from calrt_async.serve.app import create_app
from calrt_async.serve.bodies import MAX_BODY_BYTES
from calrt_async.serve.loading import load_models

__all__ = ["create_deployment"]

# Ray's own defaults give a replica too few requests to batch, and never shed load.
_DEPLOYMENT_DEFAULTS = {"name": "calrt", "max_ongoing_requests": 32, "max_queued_requests": 1024}


def create_deployment(
    *paths: str | os.PathLike[str],
    device: str | Sequence[str] | None = None,
    threads: int = 1,
    options: Mapping[str, Mapping[str, Any]] | None = None,
    load_options: Mapping[str, Any] | None = None,
    max_body_bytes: int = MAX_BODY_BYTES,
    **deployment_options: Any,
) -> serve.Application:
    """Make an application for `ray.serve.run` from ONNX or calbin files that every node can read.

    Each replica reserves `threads` CPUs, opens `Runtime(threads=threads, options=options)` and
    loads every model with `device` and `load_options`. Further keywords, such as `num_replicas` or
    `autoscaling_config`, go to `ray.serve.deployment`.
    """
    if not paths:
        raise InputError("give at least one model file")
    settings: dict[str, Any] = _DEPLOYMENT_DEFAULTS | deployment_options
    settings["ray_actor_options"] = {"num_cpus": threads, **settings.get("ray_actor_options", {})}
    return serve.deployment(**settings)(serve.ingress()(_Replica)).bind(
        # A replica's working directory is not this process's.
        [path if is_hub_address(path) else os.path.abspath(path) for path in paths],
        {"threads": threads, "options": options},
        {"device": device, **(load_options or {})},
        max_body_bytes,
    )


class _Replica:
    def __init__(
        self,
        paths: Sequence[str],
        runtime_options: Mapping[str, Any],
        load_options: Mapping[str, Any],
        max_body_bytes: int,
    ) -> None:
        self._runtime = Runtime(**runtime_options)
        self._models = load_models(self._runtime, paths, **load_options)
        self._max_body_bytes = max_body_bytes

    def __serve_build_asgi_app__(self) -> Starlette:
        return create_app(self._models, max_body_bytes=self._max_body_bytes)

    async def infer(
        self, inputs: Any, *, model: str | None = None, priority: int = 0
    ) -> dict[str, Any]:
        """Run `model`, which may be left out if there is only one."""
        if model is None and len(self._models) == 1:
            (model,) = self._models
        if model is None or model not in self._models:
            raise InputError(f"`model` should be one of {list(self._models)}, not {model!r}")
        return dict(await self._models[model].infer(inputs, priority=priority))

    async def check_health(self) -> None:
        """Ray replaces a replica that raises here."""
        for name, model in self._models.items():
            if not model.ready:
                raise DeviceLostError(f"model {name!r} has no device left")
