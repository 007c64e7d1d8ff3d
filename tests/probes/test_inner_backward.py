"""DDP's wait for its buckets is communication, also in a backward pass inside another."""

import pytest

from autotune.probes.records import GRADIENT_SYNC
from support.knobs import toy_script

LATE_MS = 100
LOOP = """
    import contextlib, time
    from torch.utils.checkpoint import checkpoint

    class Recomputing(toy.Network):
        def forward(self, points):
            hidden = self.stem(points).requires_grad_()
            for block in self.blocks:
                hidden = checkpoint(block, hidden, use_reentrant=True)
            return self.head(hidden)

    def plainly(batch):
        toy.loss_of(model, batch).backward()

    def accumulating(batch):
        with model.no_sync():
            plainly(batch)
        plainly(batch)

    def replaying(*syncs):
        # As GradCache does, for a contrastive loss over more samples than fit in memory.
        def step(batch):
            def replay(gradient):
                for sync in syncs:
                    with torch.enable_grad(), contextlib.nullcontext() if sync else model.no_sync():
                        plainly(batch)

            with torch.no_grad():
                loss = toy.loss_of(model, batch)
            loss.requires_grad_().register_hook(replay)
            loss.backward()

        return step

    network = eval(NETWORK)
    network.stem.requires_grad_(not FROZEN_STEM)
    model, step = DDP(network), eval(STEP)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for batch in toy.epochs(toy.loader_of(toy.Points())):
        time.sleep(rank * LATE_MS / 1e3)
        step(batch)
        optimizer.step()
        optimizer.zero_grad()
"""
CASES = {
    "checkpointing": ("Recomputing()", False, "plainly", 1),
    "checkpointing above frozen layers": ("Recomputing()", True, "plainly", 1),
    "with no_sync": ("Recomputing()", True, "accumulating", 1),
    "a replay": ("toy.Network()", False, "replaying(False, True)", 1),
    "a replay that syncs every part": ("toy.Network()", False, "replaying(True, True)", 2),
    "a replay with checkpointing": ("Recomputing()", True, "replaying(False, True)", 1),
}


@pytest.mark.parametrize(("network", "frozen", "step", "syncs"), CASES.values(), ids=CASES)
def test_the_wait_for_a_late_rank_lies_in_the_gradient_sync(jobs, network, frozen, step, syncs):
    settings = f"NETWORK, FROZEN_STEM, STEP, LATE_MS = {network, frozen, step, LATE_MS}"
    early, late = jobs.records(toy_script(jobs, settings, LOOP), steps=4)

    for each in (*early.steps, *late.steps):
        assert [span.label for span in each.spans if span.phase == "comm"] == [
            GRADIENT_SYNC
        ] * syncs
    waits = [span.ms for each in early.steps for span in each.spans if span.phase == "comm"]
    assert sum(waits) > len(early.steps) * LATE_MS / 2
