"""Workers for an IterableDataset."""

import pytest

from support.jobs import SCRIPTS
from support.knobs import declined, reports

STREAMS = SCRIPTS / "knobs" / "streams.py"


def epochs(jobs, *words, workers=None):
    config = {} if workers is None else {"num_workers": workers}
    return reports(jobs, STREAMS, *words, config=config, ranks=None)[0]


def test_a_stream_that_splits_itself_gets_workers_and_keeps_its_samples(jobs):
    plain, tuned = (epochs(jobs, "split", workers=each) for each in (None, 3))
    assert tuned["epochs"] != plain["epochs"]
    assert [*map(sorted, tuned["epochs"])] == [*map(sorted, plain["epochs"])]
    assert (tuned["workers"], tuned["after"]) == (3, plain["after"])


@pytest.mark.parametrize("kind", ["unsplit", "counting", "set_epoch"])
def test_one_worker_loads_any_stream_ahead_in_its_own_order(jobs, kind):
    plain, tuned = (epochs(jobs, kind, workers=each) for each in (None, 1))
    assert plain["epochs"][0] != plain["epochs"][1]
    assert (tuned["epochs"], tuned["after"]) == (plain["epochs"], plain["after"])
    assert (plain["workers"], tuned["workers"]) == (0, 1)


@pytest.mark.parametrize(
    ("kind", "reason"),
    [("unsplit", "does not split itself"), ("asks_only", "same samples in several workers")],
)
def test_a_stream_that_would_be_duplicated_is_declined(jobs, kind, reason):
    assert reason in declined(jobs, STREAMS, kind, config={"num_workers": 2}, ranks=None)


def test_a_stream_that_is_changed_in_mid_epoch_is_not_served_stale(jobs):
    message = declined(jobs, STREAMS, "changed", config={"num_workers": 1}, ranks=None)
    assert "`num_workers`: Stream was changed by the script in the middle" in message


@pytest.mark.slow
def test_an_epoch_length_that_counts_in_each_worker_is_declined(jobs):
    pytest.importorskip("webdataset")
    message = declined(jobs, STREAMS, "with_epoch", config={"num_workers": 2}, ranks=None)
    assert "counts its epoch in each worker" in message
