"""The Optuna study on disk: every finished trial, so that a search that was stopped can go on."""

import warnings
from pathlib import Path
from typing import TypeVar

import msgspec
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import TrialState

from ..errors import UsageError
from ..reports.redaction import redacted_text
from ..reports.search import DeclinedValue, Trial
from ..reports.verification import Verification
from .space import choice_of, identity

FILE = "study.journal"
SCHEMA = 1
_STUDY = "autotune"
_STATES = {"complete": TrialState.COMPLETE, "pruned": TrialState.PRUNED}

Stored = TypeVar("Stored")


class Entry(msgspec.Struct):
    trial: Trial
    # The name of the folder, under `trials`, that holds its summary.
    run: str
    # What this trial showed to be unsafe or impossible for the script.
    declined: list[DeclinedValue] = []
    verification: Verification | None = None
    # The script's own failure has cut it off, so it says nothing of its config.
    excused: bool = False

    def retime(self, step_ms: float) -> None:
        trial = self.trial
        if trial.samples_per_s and trial.step_ms:
            trial.samples_per_s *= trial.step_ms / step_ms
        trial.step_ms = step_ms


class Journal:
    def __init__(self, folder: Path) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        warnings.filterwarnings("ignore", category=optuna.exceptions.ExperimentalWarning)
        self._path = folder / FILE
        try:
            _drop_torn_line(self._path)
            storage = JournalStorage(JournalFileBackend(str(self._path)))
            self._study = optuna.create_study(
                storage=storage, study_name=_STUDY, direction="minimize", load_if_exists=True
            )
        except (OSError, ValueError, KeyError, TypeError, AssertionError) as error:
            raise UsageError(f"cannot read {self._path}: {error}") from None
        schema = self.get("schema", int)
        if schema is None:
            self.set("schema", SCHEMA)
        elif schema != SCHEMA:
            raise UsageError(
                f"{self._path} has schema {schema}, and this autotune reads schema {SCHEMA}"
            )

    def get(self, name: str, kind: type[Stored]) -> Stored | None:
        stored = self._study.user_attrs.get(name)
        return None if stored is None else self._convert(stored, kind)

    def set(self, name: str, value: object) -> None:
        self._study.set_user_attr(name, msgspec.to_builtins(value))

    def entries(self) -> list[Entry]:
        stored = (trial.user_attrs.get("entry") for trial in self._study.trials)
        amended = self._study.user_attrs.get("amended", {})
        entries = (self._convert(entry, Entry) for entry in stored if entry)
        return [self._convert(amended[e.run], Entry) if e.run in amended else e for e in entries]

    def amend(self, entry: Entry) -> None:
        """For what is found out about a trial later, since Optuna's own cannot change."""
        amended = self._study.user_attrs.get("amended", {})
        self.set("amended", {**amended, entry.run: redacted_text(entry)})

    def add(self, entry: Entry, values: dict[str, list[object]]) -> None:
        """Only finished trials come here, so a kill leaves none running."""
        known = distributions(values)
        params = {
            name: identity(value)
            for name, value in choice_of(entry.trial.config).items()
            if value in values.get(name, ())
        }
        state = _STATES.get(entry.trial.state, TrialState.FAIL)
        trial = optuna.trial.create_trial(
            state=state,
            value=None if state is TrialState.FAIL else entry.trial.step_ms,
            params=params,
            distributions={name: known[name] for name in params},
            user_attrs={"entry": msgspec.to_builtins(redacted_text(entry))},
        )
        self._study.add_trial(trial)

    def _convert(self, stored: object, kind: type[Stored]) -> Stored:
        try:
            return msgspec.convert(stored, kind)
        except msgspec.ValidationError as error:
            raise UsageError(f"cannot read {self._path}: {error}") from None


def distributions(values: dict[str, list[object]]) -> dict[str, BaseDistribution]:
    """Each choice is a value as JSON. `null` leaves the script's own."""
    return {
        name: CategoricalDistribution([identity(value) for value in (None, *offered)])
        for name, offered in values.items()
    }


def _drop_torn_line(path: Path) -> None:
    """A kill in the middle of a write leaves half a line, which the next one would be joined to."""
    if path.exists() and not (content := path.read_bytes()).endswith(b"\n"):
        with path.open("r+b") as file:
            file.truncate(content.rfind(b"\n") + 1)
