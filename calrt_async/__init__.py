"""An async inference runtime for ONNX models.

The public names are listed in `__init__.pyi`, and load on first use to keep the import quick.
"""

import lazy_loader

import calrt_async.core.forks as _forks  # noqa: F401  # must be there before any slow import

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
