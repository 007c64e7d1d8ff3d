"""Decides which runs a config needs, and holds it to the strictest class that it can meet."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, get_args

from .. import knobs
from ..config import check_config
from ..errors import UsageError
from ..knobs.base import Config, Effect
from ..launch.target import Target
from ..launch.warm import WarmParent
from ..probes.fingerprint.format import Draws, Request
from ..probes.status import Progress
from ..reports.verification import Check, Verification
from . import structure, tolerances, verdicts
from .numerics import Comparison, Inconclusive
from .runner import RunFailed, Runner
from .runs import Run
from .verdicts import Evidence

_TITLES: dict[Draws, str] = {"natural": "", "pinned": ", draws pinned", "redrawn": ", other draws"}
# The checks that other random draws may excuse.
_NUMBERS = {"gradient", "unclipped gradient", "weight change", "buffers"}


class _NoReference(RunFailed):
    """The run that failed is the reference's."""


class Verifier:
    """Checks configs against one reference, whose runs are made when first needed, and once."""

    def __init__(
        self,
        target: Target,
        folder: Path,
        *,
        updates: int = 5,
        allow_write: Sequence[Path] = (),
        warm: WarmParent | None = None,
        timeout_s: float | None = None,
        reference: Config = MappingProxyType({}),
        on_progress: Callable[[str, Progress], object] = lambda title, progress: None,
        on_relaunch: Callable[[Target], object] = lambda target: None,
    ) -> None:
        """Give a `reference` only where the script's own settings run out of memory."""
        self._runner = Runner(
            target, folder, allow_write, warm, timeout_s, on_progress, on_relaunch
        )
        self._updates = updates
        self._reference = dict(reference)
        self._runs: dict[tuple[str, Draws, bool], Run | _NoReference] = {}

    @property
    def target(self) -> Target:
        """With the ranks that a bare script turned out to want."""
        return self._runner.target

    def check(self, config: Config) -> Verification:
        whole = self._check(config)
        # Under a lossy key's bound, another key could reweight the loss by a few percent unseen.
        rest = _without_lossy_keys(config)
        if whole.passed and rest and rest != config and rest != self._reference:
            return verdicts.with_other_keys(whole, self._check(rest))
        return whole

    def _check(self, config: Config) -> Verification:
        claimed = knobs.effect_of(config)
        blank = Verification(
            passed=False,
            updates=0,
            verdict="",
            config=dict(config),
            effect=claimed,
            reference=self._reference,
        )
        try:
            return verdicts.compared(blank, self._gather(config, claimed))
        except _NoReference as error:
            return verdicts.no_reference(blank, error.failure)
        except RunFailed as error:
            return verdicts.did_not_run(blank, error.failure)
        except Inconclusive as error:
            return verdicts.inconclusive(blank, str(error))

    def fall_back(self, config: Config) -> None:
        """If the reference runs out of memory, take the least part of `config` that does not."""
        tried = self._reference
        for reference in itertools.chain([tried], _parts_that_save_memory(config)):
            self._reference = reference
            try:
                self._reference_run("natural")
            except _NoReference as error:
                if reference is tried and error.failure.kind != "out_of_memory":
                    return
            else:
                return
        self._reference = tried

    def _gather(self, config: Config, claimed: Effect) -> Evidence:
        lossy = "lossy" in (claimed, knobs.effect_of(self._reference))
        natural = self._compare(config, "natural")
        fixed = _fixed_checks(natural)
        checks = fixed + _checks(natural, lossy)
        if _passed(checks):
            return Evidence(natural.run, "lossy" if lossy else "exact", checks)
        # A lossy key may share the config with a resampled one, or change the draws itself.
        may_redraw = claimed != "exact" or knobs.effect_of(self._reference) != "exact"
        if not may_redraw or not _passed(fixed):
            return Evidence(natural.run, claimed, checks)
        evidence, pinned = Evidence(natural.run, "lossy" if lossy else "resampled", checks), natural
        if self._matters(natural, self._reference_run("pinned")):
            pinned, evidence.draws = self._compare(config, "pinned"), "pinned"
            evidence.checks = _fixed_checks(pinned) + _checks(pinned, lossy)
        failed = {check.name for check in evidence.checks if not check.passed}
        if not failed or not failed <= _NUMBERS:
            return evidence
        return self._against_draws(pinned, evidence) or evidence

    def _against_draws(self, pinned: Comparison, evidence: Evidence) -> Evidence | None:
        """None unless draws that could not be pinned have a say in the gradient."""
        redrawn = self._reference_run("redrawn")
        # With other draws a later epoch may come in another order, which is not the noise we want.
        reordered = structure.samples(pinned.reference, redrawn)
        if reordered and reordered.update and reordered.update > 1:
            redrawn = dataclasses.replace(redrawn, steps=redrawn.steps[: reordered.update - 1])
        if not self._matters(pinned, redrawn):
            return None
        slack = tolerances.rounding(pinned.reference.arithmetic, first=False)
        slack = tolerances.LOSSY_FIRST if evidence.effect == "lossy" else slack
        numbers = Comparison(pinned.reference, redrawn, pinned.run).against_draws(slack)
        kept = [check for check in evidence.checks if check.name not in _NUMBERS]
        return Evidence(evidence.run, evidence.effect, kept + numbers, "redrawn")

    @staticmethod
    def _matters(comparison: Comparison, changed: Run) -> bool:
        """Whether `changed`, a run of the reference, is further from it than rounding explains."""
        other = dataclasses.replace(comparison, run=changed)
        return not _passed(_checks(other, lossy=False))

    def _compare(self, config: Config, draws: Draws) -> Comparison:
        reference = self._reference_run(draws)
        # Before the repeat, which is not needed for a config that cannot run.
        run = self._runner.run(f"config{_TITLES[draws]}", config, Request(self._updates, draws))
        repeat = self._reference_run(draws, nudge=True)
        for check in (structure.updates(reference, repeat), structure.samples(reference, repeat)):
            if check and not check.passed:
                what = "trains on other samples" if check.name == "samples" else "ends elsewhere"
                raise Inconclusive(f"{what} each time, even when it is seeded")
        return Comparison(reference, repeat, run)

    def _reference_run(self, draws: Draws, nudge: bool = False) -> Run:
        key = (repr(self._reference), draws, nudge)
        if key not in self._runs:
            title = f"reference{' again' if nudge else ''}{_TITLES[draws]}"
            try:
                request = Request(self._updates, draws, nudge)
                self._runs[key] = self._runner.run(title, self._reference, request)
            except RunFailed as error:
                self._runs[key] = _NoReference(error.failure)
        if isinstance(result := self._runs[key], _NoReference):
            raise result
        return result


def verify(target: Target, config: Config, folder: Path, **options: Any) -> Verification:
    """Check one config. `options` are those of `Verifier`."""
    verifier = Verifier(target, folder, **options)
    verifier.fall_back(config)
    return verifier.check(config)


def _fixed_checks(comparison: Comparison) -> list[Check]:
    """What no random draw can excuse."""
    reference, run = comparison.reference, comparison.run
    checks = [
        structure.global_batch(reference, run),
        structure.updates(reference, run),
        structure.settings(reference, comparison.repeat, run),
        structure.dropout(reference, run),
        structure.loss(reference, run),
        structure.ranks_agree(reference, run),
        structure.saves(reference, run),
    ]
    return list(filter(None, checks))


def _checks(comparison: Comparison, lossy: bool) -> list[Check]:
    same_samples = structure.samples(comparison.reference, comparison.run)
    numbers = comparison.within_bound() if lossy else comparison.to_rounding()
    return [same_samples, *numbers] if same_samples else numbers


def _passed(checks: list[Check]) -> bool:
    return all(check.passed for check in checks)


def _without_lossy_keys(config: Config) -> dict[str, Any]:
    keys = [k.key for k in knobs.used_by(config) if k.effect(config[k.key], config) != "lossy"]
    return _valid_part(config, keys)


def _valid_part(config: Config, keys: Iterable[str]) -> dict[str, Any]:
    """Empty if these keys cannot stand alone."""
    try:
        return check_config({key: config[key] for key in keys})
    except UsageError:
        return {}


def _parts_that_save_memory(config: Config) -> list[dict[str, Any]]:
    """The mildest and smallest first, and never the whole: that would prove nothing."""
    # A key that relieves nothing by itself says how another one acts, or is the script's own.
    keys = [k.key for k in knobs.used_by(config) if "memory" in k.relieves or not k.relieves]
    choices = (
        chosen for size in range(1, len(config)) for chosen in itertools.combinations(keys, size)
    )
    parts = filter(None, (_valid_part(config, chosen) for chosen in choices))
    return sorted(parts, key=lambda part: get_args(Effect).index(knobs.effect_of(part)))
