from types import SimpleNamespace

import pytest

from autotune.analysis.traced_comms import with_traced_comms
from support.records import job


@pytest.mark.parametrize(("traced_wait_ms", "cut_ms"), [(30, 30), (500, 55)])
def test_a_long_wait_under_the_profiler_does_not_eat_the_compute(traced_wait_ms, cut_ms):
    timed = job(ranks=1)[0]
    timed.model.parallelism = "tensor"
    traced = job(lambda rank, step: {"backward": 20.0}, transfer_ms=traced_wait_ms)[0]
    step = with_traced_comms(timed, SimpleNamespace(record=traced)).steps[0]
    assert sum(span.ms for span in step.spans if span.phase == "comm") == pytest.approx(cut_ms)
    assert step.ms == pytest.approx(timed.steps[0].ms)
