"""Limits on what a model may ask for. docs/limits.md explains each."""

import math
import os
from collections.abc import Sequence
from typing import Final

from calrt_async.errors import ModelError

MAX_RANK: Final = 32
MAX_NESTING: Final = 32  # subgraphs within subgraphs, and functions that call functions
MAX_NODES: Final = 1_000_000  # after functions are expanded
MAX_BYTES: Final = int(os.environ.get("CALRT_MAX_BYTES", 8 << 30))  # one tensor, or one arena


def check_size(shape: Sequence[int], itemsize: int = 1) -> None:
    """Refuse a tensor before any memory is taken for it."""
    if len(shape) > MAX_RANK:
        raise ModelError(f"a tensor has rank {len(shape)}; the limit is {MAX_RANK}")
    for extent in shape:
        if extent < 0:
            raise ModelError(f"a tensor would have the negative shape {list(shape)}")
    # An empty tensor still has strides and loops over its other axes, so those are bounded too.
    size = (math.prod(shape) or math.prod(extent or 1 for extent in shape)) * itemsize
    if size > MAX_BYTES:
        raise ModelError(
            f"a tensor of shape {list(shape)} needs {size:,} bytes; the limit is {MAX_BYTES:,} "
            "(set CALRT_MAX_BYTES to raise it)"
        )
