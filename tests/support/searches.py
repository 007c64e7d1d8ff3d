"""The part of a search that depends on the script. How it confirms a gain does not."""

import msgspec

from autotune.search import results
from autotune.search.budget import Budget
from autotune.search.exploring import Explorer
from autotune.search.journal import Journal
from autotune.search.options import Options
from autotune.search.trial_runner import TrialRunner


class Silent:
    def __getattr__(self, name):
        return lambda *arguments: None


def runner_for(jobs, target):
    folder, silent = jobs.new_folder(), Silent()
    folder.mkdir()
    return TrialRunner(target, [], folder, Budget(), silent.progress, silent.relaunching), folder


def explore(jobs, target, **options):
    """Run and verify the trials. Return the baseline's summary, and `search.json` at that point."""
    runner, folder = runner_for(jobs, target)
    explorer = Explorer(runner, Journal(folder), Options(**options), folder, Budget())
    try:
        explorer.prepare()
        # One pair for each trial.
        explorer.blocks.are_cheap = lambda: False
        list(explorer.explore())
        for trial in list(explorer.history)[1:]:
            assert trial.state in ("complete", "pruned"), (trial.reason, trial.detail)
            verification = explorer.prover.check(trial.config)
            assert verification.passed, verification.verdict
            assert verification.world_size == explorer.baseline.world_size
    finally:
        runner.stop(at_once=True)
    return explorer.baseline, msgspec.to_builtins(results.so_far(explorer))
