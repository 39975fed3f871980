import weakref

import numpy as np

from calrt_async.engine.sessions.joins import Joins


def test_a_join_is_kept_for_the_same_lasting_parts_and_no_longer_than_they_are():
    joins, parts = Joins({0}), [np.full((1, 1 << 14), n, np.float32) for n in range(3)]
    assert joins.join(0, parts, 0) is joins.join(0, parts[:], 0)
    assert joins.join(1, parts, 0) is not joins.join(1, parts, 0)
    for order, axis in [([0, 1, 2], 1), ([2, 1, 0], 1), ([2, 1], 1), ([0, 1, 2], 0)]:
        chosen = [parts[index] for index in order]
        np.testing.assert_array_equal(joins.join(0, chosen, axis), np.concatenate(chosen, axis))
    whole = weakref.ref(joins.join(0, parts, 0))
    del chosen, parts[1]
    assert whole() is None
