"""Subclasses of DataLoader that start iterators of their own, or that save their place."""

import pytest

from autotune.errors import Declined
from autotune.knobs import KNOBS
from support.knobs import declined, toy_script
from support.records import job, summary_of

OWN_ITERATOR = """
    from torch.utils.data import dataloader

    class Alone(dataloader._SingleProcessDataLoaderIter):
        pass

    class WithWorkers(dataloader._MultiProcessingDataLoaderIter):
        def __init__(self, loader, place):
            super().__init__(loader)

    class Loader(DataLoader):
        def __iter__(self):
            if self._iterator and self.persistent_workers:
                self._iterator._reset(self)
            else:
                self._iterator = WithWorkers(self, 0) if self.num_workers else Alone(self)
            return self._iterator
"""
STATEFUL = """
    class Loader(DataLoader):
        def state_dict(self):
            return {"workers": self.num_workers}
"""
BOTH = f"{OWN_ITERATOR}\n        state_dict = dict"
FROM_ITS_HOOK = """
    class Iterator(torch.utils.data.dataloader._SingleProcessDataLoaderIter):
        pass

    class Loader(DataLoader):
        def _get_iterator(self):
            return Iterator(self)
"""


def training(jobs, subclass, options=""):
    return toy_script(
        jobs,
        subclass,
        f"""
        loader, model = Loader(torch.ones(8, 1), 2, {options}), nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.0)
        for epoch in range(20):
            for batch in loader:
                model(batch).sum().backward()
                optimizer.step()
        """,
    )


@pytest.mark.parametrize(
    "options",
    [
        "",
        pytest.param("num_workers=1", marks=pytest.mark.slow),
        "num_workers=1, persistent_workers=True",
    ],
)
def test_a_profile_sees_the_epochs(jobs, options):
    (record,) = jobs.records(training(jobs, BOTH, options), ranks=1, steps=12)
    (loader,) = record.loaders
    assert sum(len(step.restarts) for step in record.steps) == 3
    assert (loader.trains, loader.own_iterator, loader.stateful) == (True, True, True)
    assert {step.samples for step in record.steps} == {2}


@pytest.mark.parametrize(
    ("subclass", "reason"),
    [
        pytest.param(BOTH, "`state_dict`", id="both"),
        pytest.param(STATEFUL, "`state_dict`", id="state"),
        pytest.param(OWN_ITERATOR, "iterator of its own", id="iter"),
        pytest.param(FROM_ITS_HOOK, "iterator of its own", id="hook", marks=pytest.mark.slow),
    ],
)
def test_the_loader_keys_decline_with_the_true_reason(jobs, subclass, reason):
    assert reason in declined(jobs, training(jobs, subclass), config={"num_workers": 1}, ranks=1)


@pytest.mark.parametrize(
    ("trait", "reason", "warns"),
    [("stateful", "`state_dict`", True), ("own_iterator", "iterator of its own", False)],
)
def test_a_stall_gets_an_edit_by_hand_and_no_trial(trait, reason, warns):
    records = job(lambda rank, step: {"data": 100.0, "forward": 30.0, "backward": 50.0})
    for record in records:
        record.loaders[0].own_iterator = True
        setattr(record.loaders[0], trait, True)
    summary = summary_of(records)
    (stall,) = summary.findings
    assert stall.config == {}
    assert "`num_workers=2` by hand" in stall.advice
    assert ("resume" in stall.advice) == warns
    for key in ("num_workers", "prefetch_factor", "persistent_workers", "pin_memory"):
        with pytest.raises(Declined, match=reason):
            KNOBS[key].candidates(summary)
    with pytest.raises(Declined, match="iterator of its own"):
        KNOBS["cache_dataset"].candidates(summary)
