import pytest

from autotune.probes.samples import samples_used


@pytest.mark.parametrize(
    ("fetched", "passes", "used"),
    [
        pytest.param([[8], [8], [3], [8]], [1] * 4, [8, 8, 3, 8], id="one batch a step"),
        pytest.param([[8, 8], [3], [], [8, 8]], [1] * 4, [8, 8, 3, 8], id="reads ahead"),
        pytest.param([[4] * 3, [4], [4] * 3], [2] * 3, [8] * 3, id="reads ahead and accumulates"),
        pytest.param([[4, 4]] * 3, [1] * 3, [8] * 3, id="joins two batches"),
        pytest.param([[4, 4], [4, 4], []], [1] * 3, [8, 8, 0], id="joins two and runs dry"),
        pytest.param([[8]] * 3, [2] * 3, [8] * 3, id="two passes over a batch"),
        pytest.param([], [], [], id="no step"),
    ],
)
def test_samples_count_in_the_step_that_trains_on_them(fetched, passes, used):
    assert samples_used(fetched, passes) == used
