"""The keywords of each way to load."""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, TypedDict

from calrt_async.core.arguments import Precision

if TYPE_CHECKING:
    from calrt_async.devices.catalog import DeviceChoice


class LoadArguments(TypedDict, total=False):
    """The options of `Runtime.load`, which describes them."""

    name: str | None
    device: DeviceChoice
    queue_size: int
    max_batch: int | None
    max_wait: float
    grace_period: float
    strict: bool
    host_nodes: Collection[str]
    disable: Collection[str]
    expose: Collection[str] | bool
    precision: Precision


class GeneratorArguments(TypedDict, total=False):
    """The options of `Runtime.load_generator`, which describes them."""

    file: str | os.PathLike[str] | None
    device: DeviceChoice
    cache_bytes: int
    queue_size: int
    precision: Precision


class EmbedderArguments(TypedDict, total=False):
    """The options of `Runtime.load_embedder`, which describes them."""

    file: str | os.PathLike[str] | None
    pooling: str | Sequence[str] | None
    normalize: bool | None
    device: DeviceChoice
    precision: Precision
    queue_size: int
    max_batch: int | None
    max_wait: float
