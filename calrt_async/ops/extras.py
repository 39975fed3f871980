"""Libraries that only a rare operator needs, and that come with the `operators` extra."""

import importlib
from types import ModuleType

from calrt_async.core.extras import needing_extra


def import_extra(name: str) -> ModuleType:
    with needing_extra("operators", "this operator"):
        return importlib.import_module(name)
