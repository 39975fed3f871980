import queue
import time

from hypothesis import given
from hypothesis import strategies as st

from calrt_async.core.alarm import Alarm


@given(st.lists(st.tuples(st.integers(0, 5), st.sampled_from(["soon", "never", "clear"]))))
def test_only_what_was_set_last_under_each_key_is_called_and_not_before_its_time(orders):
    alarm, calls, expected = Alarm("test"), queue.SimpleQueue(), {}
    held = queue.SimpleQueue()
    alarm.set("hold", 0, lambda: (calls.put("held"), held.get()))
    assert calls.get(timeout=30) == "held"
    for index, (key, order) in enumerate(orders):
        if order == "clear":
            assert alarm.clear(key) == (expected.pop(key, None) is not None)
        else:
            deadline = time.monotonic() + (0.001 * key if order == "soon" else 3600)
            alarm.set(key, deadline, lambda index=index: calls.put((index, time.monotonic())))
            expected[key] = deadline, index, order
    held.put(None)
    for deadline, index, order in sorted(expected.values()):
        if order == "soon":
            called, when = calls.get(timeout=30)
            assert called == index and when >= deadline
    alarm.stop()
    assert calls.empty()


def test_an_action_that_fails_stops_no_other(caplog):
    alarm, calls = Alarm("test"), queue.SimpleQueue()
    alarm.set(1, 0, lambda: 1 / 0)
    alarm.set(2, 1, lambda: calls.put("called"))
    assert calls.get(timeout=30) == "called"
    alarm.stop()
    assert "ZeroDivisionError" in caplog.text
