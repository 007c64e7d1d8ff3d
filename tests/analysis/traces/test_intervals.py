import numpy as np
import pytest

from autotune.analysis.traces.intervals import Intervals


@pytest.mark.parametrize("seed", range(20))
def test_intervals_agree_with_sets_of_ticks(seed):
    random = np.random.default_rng(seed)

    def draw():
        start = random.integers(0, 60, random.integers(0, 12))
        end = start + random.integers(0, 9, len(start))
        ticks = {tick for pair in zip(start, end, strict=True) for tick in range(*pair)}
        return Intervals.union(start, end), ticks

    (a, a_ticks), (b, b_ticks) = draw(), draw()
    times = np.arange(-2, 72)
    for found, ticks in [
        (a | b, a_ticks | b_ticks),
        (a & b, a_ticks & b_ticks),
        (a - b, a_ticks - b_ticks),
    ]:
        assert found.length == len(ticks)
        assert set(times[found.holds(times)]) == ticks
        assert list(found.before(times)) == [sum(tick < time for tick in ticks) for time in times]
