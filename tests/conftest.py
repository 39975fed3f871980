import logging
import os

import pytest
from hypothesis import HealthCheck, settings

# ONNX Runtime, the oracle, would otherwise report its use over the network.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

# Seeded, and with no deadline: an example may have to compile a kernel first.
settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def planning_warnings():
    """Holds every model of every test to two rules, whose breach planning would only log.

    Its load lists all of its kernels, and its plans can be kept for other shapes.
    """
    messages, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    log = logging.getLogger("calrt_async.planning")
    log.addHandler(handler)
    yield messages
    log.removeHandler(handler)
    assert not messages
