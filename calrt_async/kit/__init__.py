"""The conformance kit: pytest tests that any backend should pass. Needs the `kit` extra.

Run `python -m calrt_async.kit BACKEND`, or subclass `BackendConformance` among your own tests.
"""

from calrt_async.core.extras import needing_extra

with needing_extra("kit", "the conformance kit"):
    import pytest

pytest.register_assert_rewrite(
    *(f"calrt_async.kit.{name}" for name in ("cancelling", "overlap", "rig", "suite"))
)

from calrt_async.kit.suite import BackendConformance  # noqa: E402

__all__ = ["BackendConformance"]
