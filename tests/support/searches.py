"""The part of a search that depends on the script. How it confirms a gain does not."""

import msgspec

from autotune.search import results
from autotune.search.exploring import Explorer
from autotune.search.journal import Journal
from autotune.search.options import Options
from autotune.search.trial_runner import TrialRunner


class Silent:
    def __getattr__(self, name):
        return lambda *arguments: None


def explore(jobs, target, **options):
    """Run and verify the trials. Return the baseline's summary, and `search.json` at that point."""

    class SharedParent(TrialRunner):
        def _warm_up(self):
            self.warm = None if self.target.kind == "command" else jobs.warm

    folder, silent = jobs.new_folder(), Silent()
    folder.mkdir()
    runner = SharedParent(target, [], silent.progress, silent.relaunching)
    explorer = Explorer(runner, Journal(folder), Options(**options), folder, silent)
    explorer.prepare()
    for entry in list(explorer.explore()):
        assert entry.trial.state in ("complete", "pruned"), entry.trial.reason
        verification = explorer.prover.check(entry.trial.config)
        assert verification.passed, verification.verdict
        assert verification.world_size == explorer.baseline.world_size
    return explorer.baseline, msgspec.to_builtins(results.so_far(explorer, 0.0))
