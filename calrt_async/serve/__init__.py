"""Serve loaded models over HTTP, with the Open Inference Protocol and OpenAI's API.

This needs the `serve` extra. `calrt_async.serve.ray` does the same on Ray Serve. The other
modules here are internal.
"""

from calrt_async.core.extras import needing_extra

with needing_extra("serve", "serving"):
    from calrt_async.serve.app import create_app

__all__ = ["create_app"]
