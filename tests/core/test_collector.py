import gc

import pytest

from calrt_async.core.collector import collecting_seldom


@pytest.fixture(autouse=True)
def usual():
    before = gc.get_threshold()
    yield before
    gc.set_threshold(*before)


def test_blocks_that_overlap_or_fail_leave_the_thresholds_as_they_were(usual):
    first = collecting_seldom()
    first.__enter__()
    assert gc.get_threshold()[0] > usual[0]
    with pytest.raises(ZeroDivisionError), collecting_seldom():
        first.__exit__(None, None, None)
        raise ZeroDivisionError
    assert gc.get_threshold() == usual


def test_the_applications_own_setting_is_kept():
    with collecting_seldom():
        gc.set_threshold(0)
    with collecting_seldom():
        assert gc.get_threshold()[0] == 0
    assert gc.get_threshold()[0] == 0
