"""The trials so far, and what follows from them."""

import itertools
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path

from .. import knobs
from ..errors import UsageError
from ..profiling import SUMMARY
from ..reports import storage, summary
from ..reports.search import Trial
from ..reports.summary import Summary
from .consent import Consent, Tier
from .journal import Entry
from .options import Options
from .space import MIN_GAIN, SMALL_GAIN, choice_of, identity, is_lossy
from .trial_runner import Config

Filter = Callable[[Config], bool]


def _any(config: Config) -> bool:
    return True


class History:
    def __init__(self, entries: list[Entry], folder: Path, options: Options) -> None:
        self.entries, self.folder, self._options = entries, folder, options
        self._summaries: dict[str, Summary] = {}

    def __iter__(self) -> Iterator[Trial]:
        return (entry.trial for entry in self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def add(self, entry: Entry, measured: Summary | None) -> None:
        names = (f"{number:03}" for number in itertools.count(len(self)))
        entry.run = next(name for name in names if all(name != each.run for each in self.entries))
        (self.folder / entry.run).mkdir(parents=True, exist_ok=True)
        if measured:
            storage.write(self.folder / entry.run / SUMMARY, measured)
            self._summaries[entry.run] = measured
        self.entries.append(entry)

    def find(self, config: Config) -> Entry | None:
        wanted, entries = identity(config), (e for e in self.entries if not e.excused)
        return next((e for e in entries if identity(e.trial.config) == wanted), None)

    def with_key(self, name: str) -> list[Trial]:
        trials = (entry.trial for entry in self.entries if not entry.excused)
        return [trial for trial in trials if name in choice_of(trial.config)]

    def summary(self, entry: Entry) -> Summary:
        if entry.run not in self._summaries:
            path = self.folder / Path(entry.run).name / SUMMARY
            try:
                stored = storage.read(path, Summary, summary.SCHEMA)
            except ValueError as error:
                raise UsageError(f"this search cannot go on: {error}") from None
            # In that file, values of the config may be hidden.
            stored.environment.config = entry.trial.config
            self._summaries[entry.run] = stored
        return self._summaries[entry.run]

    @property
    def anchor(self) -> Entry | None:
        """What all else is compared with: the baseline or, failing that, the first that ran."""
        return next((entry for entry in self.entries if entry.trial.step_ms is not None), None)

    @cached_property
    def consent(self) -> Consent:
        assert self.anchor is not None
        consent = Consent(self._options, self.summary(self.anchor))
        for verification in filter(None, (entry.verification for entry in self.entries)):
            consent.learn(verification)
        return consent

    def ranked(self, tier: Tier = Tier.OFFERED) -> list[Entry]:
        """The complete trials up to this tier, the fastest first."""
        usable = (
            entry
            for entry in self.entries
            if entry.trial.state == "complete" and self.consent.tier(entry.trial.config) <= tier
        )
        return sorted(usable, key=lambda entry: entry.trial.step_ms or 0)

    def leaders(self, tier: Tier = Tier.OFFERED, among: Filter = _any) -> list[Entry]:
        """Each complete trial up to this tier that was clearly faster than all before it."""
        leaders: list[Entry] = []
        entries = (each for each in self.ranked(tier) if among(each.trial.config))
        for entry in sorted(entries, key=lambda each: each.trial.number):
            if not leaders or self.beats(entry.trial, leaders[-1].trial):
                leaders.append(entry)
        return leaders

    def best(self, tier: Tier = Tier.OFFERED, among: Filter = _any) -> Entry | None:
        return next(reversed(self.leaders(tier, among)), None)

    def bests(self, among: Filter = _any) -> list[Entry]:
        """Of each tier, the lowest first. One that leads several tiers comes once."""
        found = (self.best(tier, among) for tier in Tier)
        return list({best.run: best for best in found if best}.values())

    @property
    def must_change(self) -> bool:
        """Whether the script's own settings need too much memory."""
        return self.entries[0].trial.state != "complete"

    def beats(self, trial: Trial, other: Trial) -> bool:
        margin = self.margin(other.config, trial.config)
        return margin * (trial.step_ms or 0) < (other.step_ms or 0)

    def margin(self, before: Config, after: Config) -> float:
        """What a change must gain. To a config that wins already, some come almost for free."""
        assert self.anchor is not None
        if not (before and after) or self.consent.missing(before) or self.consent.missing(after):
            return MIN_GAIN
        baseline, values = self.summary(self.anchor), before | after
        live = knobs.switchable(before, baseline) | knobs.switchable(after, baseline)
        changed = (key for key in values if before.get(key) != after.get(key))
        # The others may cost launches to verify, or time to compile.
        free = (key for key in live if knobs.KNOBS[key].leaves_draws or is_lossy(key, values[key]))
        return SMALL_GAIN if {*changed} <= {*free} else MIN_GAIN
