"""Everything that a backend plugin imports.

The names are listed in `__init__.pyi` and load on first use, which keeps discovery quick.
"""

import ast
import importlib
from pathlib import Path

# lazy_loader does this for the other faces, but only for names from inside their own package.
_stub = ast.parse(Path(__file__).with_suffix(".pyi").read_bytes())
_homes = {name.name: line.module for line in _stub.body for name in line.names}
__all__ = sorted(_homes)


def __getattr__(name: str) -> object:
    if name not in _homes:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return globals().setdefault(name, getattr(importlib.import_module(_homes[name]), name))


def __dir__() -> list[str]:
    return __all__
