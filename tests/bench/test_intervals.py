import numpy as np
import pytest

from calrt_async.bench.intervals import around, student, typical


@pytest.mark.parametrize("degrees", [1, 2, 5, 10, 11, 19, 60])
def test_students_t_leaves_five_per_cent_outside(degrees):
    drawn = np.random.default_rng(degrees).standard_t(degrees, 400_000)
    assert np.mean(np.abs(drawn) > student(degrees)) == pytest.approx(0.05, abs=0.0015)


@pytest.mark.parametrize("turns", [3, 8, 20])
@pytest.mark.parametrize("estimate", [typical, lambda x: around(np.exp(np.log(x).mean()), x)])
def test_an_interval_holds_the_truth_nineteen_times_in_twenty(turns, estimate):
    runs = 7 * np.random.default_rng(turns).lognormal(0, 0.2, (600, turns))
    intervals = [estimate(run.tolist()).interval for run in runs]
    assert np.mean([x.low <= 7 <= x.high for x in intervals]) == pytest.approx(0.95, abs=0.03)


def test_a_few_wild_turns_move_nothing_and_one_turn_has_no_interval():
    assert typical([2.0] * 8 + [90.0, 500.0]).interval.high == pytest.approx(2)
    assert typical([2.0]).interval is around(2.0, [2.0]).interval is None
