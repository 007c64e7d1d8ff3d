"""What a search says before its first trial."""

from autotune.cli.search_display import SearchDisplay
from autotune.reports.summary import Interruption
from support.searches import Silent


def plan_of(simulate, monkeypatch):
    plans = []
    monkeypatch.setattr(Silent, "planned", staticmethod(plans.append), raising=False)
    simulate(trials=1)
    return SearchDisplay.describe(plans[0])


def test_it_gives_one_step_time_where_no_epoch_restarts(simulate, monkeypatch):
    assert "restart" not in plan_of(simulate, monkeypatch)


def test_it_says_why_a_trials_step_is_longer_than_the_diagnosed_one(machine, simulate, monkeypatch):
    def restarting(summary):
        restart = Interruption(kind="epoch_restart", count=1, mean_ms=20_000.0, ranks=[0, 1])
        summary.step_ms, summary.interruptions = 80.0, [restart]

    machine.describe = restarting
    says = "A step takes 80.0 ms, or 100 ms with its share of each epoch's restart"
    assert plan_of(simulate, monkeypatch).startswith(says)
