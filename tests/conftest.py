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
def unforeseen_kernels():
    """Holds every model of every test to the rule that its load lists all of its kernels."""
    messages, log = [], logging.getLogger("calrt_async.planning.kernel_set")

    def note(record):
        messages.append(record.getMessage())
        return True

    log.addFilter(note)
    yield messages
    log.removeFilter(note)
    assert not messages
