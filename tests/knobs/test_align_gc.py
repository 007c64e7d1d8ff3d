import pytest

from autotune.knobs.align_gc.knob import ALIGNED_EVERY
from support.knobs import declined, reports, toy_script

ALIGN = {"align_gc": True}
SETUP = """
    import gc, weakref

    class Cycle:
        def __init__(self):
            self.itself = self

    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
"""


def test_all_ranks_collect_at_the_same_updates_and_workers_as_python_does(jobs):
    script = toy_script(
        jobs,
        SETUP,
        f"""
        gc.freeze()  # Torch's own objects would make a full collection rare, and slow.
        gc.collect()
        gc.set_threshold(50, 2, 2)
        full, kept, early = [], [], Cycle()
        gc.callbacks.append(
            lambda phase, info: phase == "start" and info["generation"] == 2 and full.append(update)
        )
        for update in range(1, {ALIGNED_EVERY} + 10):
            optimizer.step()
            kept += [[] for _ in range(100 * (rank + 1))]
            if update == 5:
                early = weakref.ref(early)
        in_worker = DataLoader([0], num_workers=1, collate_fn=lambda _: gc.get_threshold())
        toy.report(
            full=[update for update in full if update > 2],
            freed=early() is None,
            in_worker=list(next(iter(in_worker))),
        )
        """,
    )
    first, second = reports(jobs, script)
    assert first["full"] != second["full"]
    for rank in reports(jobs, script, config=ALIGN):
        assert rank == {"full": [ALIGNED_EVERY + 2], "freed": True, "in_worker": [50, 2, 2]}


@pytest.mark.slow
def test_the_script_can_still_free_what_was_frozen(jobs):
    script = toy_script(
        jobs,
        SETUP,
        """
        teacher = Cycle()
        for _ in range(4):
            optimizer.step()
        frozen = not any(each is teacher for each in gc.get_objects())
        teacher = weakref.ref(teacher)
        gc.collect()
        toy.report(frozen=frozen, freed=teacher() is None)
        """,
    )
    assert reports(jobs, script, config=ALIGN, ranks=1) == [{"frozen": True, "freed": True}]


@pytest.mark.slow
def test_a_script_that_manages_the_collector_is_declined(jobs):
    script = toy_script(jobs, SETUP, "gc.disable(); optimizer.step()")
    assert "turned automatic collection off" in declined(jobs, script, config=ALIGN, ranks=1)
