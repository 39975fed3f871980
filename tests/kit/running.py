"""Running one of the kit's tests on a plugin, to see its verdict."""

import contextlib
import inspect

import pytest

from calrt_async.kit import BackendConformance, cases

FAILURE = (AssertionError, pytest.fail.Exception)


class SkippedError(Exception):
    """The kit gave no verdict, which must not skip the test that asked for one."""


def run_kit_test(name, plugin):
    class Suite(BackendConformance):
        backend = plugin.calrt_backend().name
        plugins = (plugin,)

    suite = Suite()
    test = getattr(suite, f"test_{name}")
    with contextlib.ExitStack() as stack:
        fixtures = {"rig": lambda: stack.enter_context(suite._open()), "case": lambda: cases.CONV}
        try:
            test(**{key: fixtures[key]() for key in inspect.signature(test).parameters})
        except pytest.skip.Exception as skip:
            raise SkippedError(str(skip)) from skip
