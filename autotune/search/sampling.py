"""Asks Optuna's sampler for mixes of values, given the trials so far."""

import json
from collections.abc import Iterator
from typing import Any

import optuna

from .history import History
from .journal import distributions
from .space import Choice, choice_of, identity

_DRAWS = 30


def draw_mixes(
    values: dict[str, list[Any]], fixed: Choice, history: History, seed: int
) -> Iterator[Choice]:
    """It learns from the trials that have `fixed`. Ask for another only if one is of no use."""
    known = distributions(values)
    sampler = optuna.samplers.TPESampler(
        seed=seed + len(history), n_startup_trials=0, multivariate=True
    )
    study = optuna.create_study(sampler=sampler)
    worst_ms = max(trial.step_ms or 0 for trial in history)
    for trial in history:
        choice = choice_of(trial.config)
        on_offer = all(choice.get(name) in (None, *values[name]) for name in values)
        if on_offer and all(choice.get(name) == value for name, value in fixed.items()):
            # Told as a failure, a bad region would be ignored, and so be tried again and again.
            score = trial.step_ms if trial.state in ("complete", "pruned") else 2 * worst_ms
            params = {name: identity(choice.get(name)) for name in values}
            study.add_trial(
                optuna.trial.create_trial(params=params, distributions=known, value=score)
            )
    for _ in range(_DRAWS):
        asked = study.ask(known)
        drawn = {name: json.loads(text) for name, text in asked.params.items()}
        yield {name: value for name, value in drawn.items() if value is not None}
        # It was tried before, or cannot be: steer the next draw away from it.
        study.tell(asked, worst_ms)
