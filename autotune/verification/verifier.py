"""Decides which runs a config needs, and holds it to the strictest class that it can meet."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any

from .. import knobs
from ..knobs.base import Config
from ..launch.supervisor.launcher import Launcher
from ..launch.target import Target
from ..probes.fingerprint.format import Draws, Request
from ..probes.status import Progress
from ..reports.verification import Check, Verification
from . import checkpoints, parts, streams, structure, tolerances, verdicts
from .numerics import Comparison, Inconclusive
from .runner import RunFailed, Runner
from .runs import Run
from .verdicts import Evidence

_TITLES: dict[Draws, str] = {
    "natural": "",
    "pinned": ", draws pinned",
    "fixed": ", noise fixed",
    "redrawn": ", other draws",
    "unrounded": ", autocast off",
}
_REPEATS = {0: "", 1: " again", -1: " once more"}
# How many overflows take a GradScaler from its first scale to none.
_HALVINGS = 16
# The checks that other random draws may excuse.
_NUMBERS = {"gradient", "unclipped gradient", "weight change", "buffers", "saved state"}
UPDATES = 5


class _NoReference(RunFailed):
    """The run that failed is the reference's."""


class Verifier:
    """Checks configs against one reference, whose runs are made when first needed, and once."""

    def __init__(
        self,
        target: Target,
        folder: Path,
        *,
        updates: int = UPDATES,
        allow_write: Sequence[Path] = (),
        timeout_s: float | None = None,
        reference: Config = MappingProxyType({}),
        on_progress: Callable[[str, Progress], object] = lambda title, progress: None,
        on_relaunch: Callable[[Target], object] = lambda target: None,
        launch: Callable[[str, Config, Request], Run] | None = None,
        fixed_first: bool = False,
    ) -> None:
        """Give a `reference` only where the script's own settings run out of memory.

        `launch` stands in for `Runner.run`. With `fixed_first`, a config that may change the random
        draws is compared with fixed ones at once, and so is never shown to be exact.
        """
        self._launcher = Launcher(target, allow_write, on_relaunch)
        self._launch = launch or Runner(self._launcher, folder, timeout_s, on_progress).run
        self._fixed_first = fixed_first
        self._updates = self._asked = updates
        self._reference = dict(reference)
        self._fixes_seeds = False
        # Of the config that is being checked: see `Knob.updates_to_react`.
        self._to_react = 0
        # By config and request.
        self._runs: dict[str, Run | RunFailed] = {}

    @property
    def target(self) -> Target:
        """With the ranks that a bare script turned out to want."""
        return self._launcher.target

    @property
    def launches(self) -> int:
        return self._launcher.launches

    def check(self, config: Config) -> Verification:
        whole = self._check(config)
        # Under a lossy key's bound, another key could reweight the loss by a few percent unseen.
        rest = parts.without_lossy_keys(config)
        hidden = rest and rest not in (config, self._reference)
        if whole.passed and hidden and not parts.lossy_part(self._reference):
            return verdicts.with_other_keys(whole, self.check(rest))
        # With dropout off, a recomputation that draws other masks would pass.
        exact = {**self._reference, **parts.exact_model_part(config)}
        pinned = whole.passed and whole.effect == "resampled"
        if pinned and exact not in (config, self._reference):
            return verdicts.with_exact_keys(whole, self._check(exact))
        return whole

    def _blank(self, config: Config) -> Verification:
        return Verification(
            passed=False,
            updates=0,
            verdict="",
            config=dict(config),
            effect=knobs.effect_of(config),
            reference=self._reference,
        )

    def _check(self, config: Config) -> Verification:
        blank = self._blank(config)
        used = knobs.used_by(config)
        self._to_react = max((knob.updates_to_react(config[knob.key]) for knob in used), default=0)
        try:
            if self._starts_fixed(config):
                with contextlib.suppress(Inconclusive):
                    return verdicts.compared(blank, self._gather(config, fixed=True))
            self._outlast_overflows("natural")
            self._make_streams_repeatable()
            reference = self._reference_run("natural")
            run = self._config_run(config, "natural")
            if streams.workers(run) == streams.workers(reference):
                result = verdicts.compared(blank, self._gather(config))
                if result.passed and self._to_react and not _moves_samples(reference, run):
                    return verdicts.never_acted(blank, len(run.steps))
                return result
            if not streams.reorders(reference, run):
                result = verdicts.compared(blank, self._gather(config))
                if result.passed:
                    return result
            return self._with_other_workers(blank, reference, run)
        except _NoReference as error:
            return verdicts.no_reference(blank, error.failure)
        except RunFailed as error:
            return verdicts.did_not_run(blank, error.failure)
        except Inconclusive as error:
            return verdicts.inconclusive(blank, str(error))

    def _starts_fixed(self, config: Config) -> bool:
        special = self._to_react or "script_args" in config
        if not self._fixed_first or special or not self._may_redraw(config):
            return False
        try:
            self._outlast_overflows("fixed")
            return not any(self._reference_run("fixed").streams)
        except _NoReference:
            return False

    def _may_redraw(self, config: Config) -> bool:
        # A lossy key may share the config with a resampled one, or change the draws itself.
        return {knobs.effect_of(config), knobs.effect_of(self._reference)} != {"exact"}

    def _is_lossy(self, config: Config) -> bool:
        return parts.lossy_part(config) != parts.lossy_part(self._reference)

    def fall_back(self, config: Config) -> None:
        """If the reference runs out of memory, take the least-changed config that does not."""
        tried = self._reference
        for reference in itertools.chain([tried], parts.stand_ins(config)):
            self._reference = reference
            try:
                self._reference_run("natural")
            except _NoReference as error:
                if reference is tried and error.failure.kind != "out_of_memory":
                    return
            else:
                return
        self._reference = tried

    def _with_other_workers(self, blank: Verification, reference: Run, run: Run) -> Verification:
        """Other samples give other gradients, so epochs are compared, and the other keys apart."""
        found = [
            self._same_epoch(blank.config, max(streams.workers(run), default=0)),
            structure.global_batch(reference, run),
            structure.updates(reference, run),
            structure.settings(reference, reference, run),
            structure.loss(reference, run),
            structure.ranks_agree(reference, run),
        ]
        checks, rest = list(filter(None, found)), None
        others = parts.with_workers(blank.config, max(streams.workers(reference), default=0))
        if others not in ({}, self._reference) and all(check.passed for check in checks):
            rest = verdicts.compared(self._blank(others), self._gather(others))
        return verdicts.reordered(blank, run, checks, rest, streams.reorders(reference, run))

    def _same_epoch(self, config: Config, workers: int) -> Check:
        request = Request(1, epoch_seconds=streams.SECONDS, epoch_samples=streams.SAMPLES)
        reference = self._run_as_reference("reference, one epoch", request)
        # Only a stream that ended can be shown to end later, so that one gets more time.
        request.epoch_seconds *= 2 if streams.was_read_whole(reference) else 1
        request.epoch_samples = streams.samples_to_read(reference)
        part = {**self._reference, **parts.data_part(config)}
        check = streams.same_epoch(reference, self._run("config, one epoch", part, request))
        if check.passed and "num_workers" not in config and not streams.was_read_whole(reference):
            # Unlike a flag of the script's, the key declines a stream that does not split itself.
            self._run("workers alone", {**self._reference, "num_workers": workers}, Request(1))
        return check

    def _make_streams_repeatable(self) -> None:
        reference = self._reference_run("natural")
        if any(reference.streams) and not self._fixes_seeds:
            check = structure.samples(reference, self._reference_run("natural", nudge=1))
            self._fixes_seeds = bool(check and not check.passed)

    def _gather(self, config: Config, fixed: bool = False) -> Evidence:
        evidence = self._with_draws_fixed(config) if fixed else self._with_draws_pinned(config)
        part = parts.regrouping_part(config)
        if part and _rests_on_rounding(evidence):
            return self._without_autocast({**self._reference, **part}, evidence)
        return evidence

    def _without_autocast(self, part: Config, evidence: Evidence) -> Evidence:
        """Half precision rounds by more than a loss that weights its samples otherwise may show."""
        try:
            unrounded = self._compare(part, "unrounded", lossy=False)[1]
        except (RunFailed, Inconclusive):
            return evidence  # It does not fit in fp32, or has kernels that need half precision.
        return evidence if _passes(unrounded.checks) else unrounded

    def _with_draws_fixed(self, config: Config) -> Evidence:
        comparison, evidence = self._compare(config, "fixed", self._is_lossy(config))
        if not _fails_only(evidence.checks, _NUMBERS):
            return evidence
        return self._against_draws(comparison, evidence) or evidence

    def _with_draws_pinned(self, config: Config) -> Evidence:
        """Take out no more chance than is needed for the runs to match."""
        lossy, may_redraw = self._is_lossy(config), self._may_redraw(config)
        if may_redraw and "script_args" not in config:
            # Other draws are a likelier cause of a miss than noise is.
            plain = self._without_floor(config, "natural", lossy)
            with contextlib.suppress(RunFailed):
                plain = plain or self._without_floor(config, "fixed", lossy)
            if plain:
                return plain[1]
        natural, evidence = self._compare(config, "natural", lossy)
        if not may_redraw:
            return evidence
        comparison = natural
        stages: tuple[Draws, ...] = ("pinned", "fixed")
        for draws in stages:
            if not _fails_only(evidence.checks, {"samples", *_NUMBERS}):
                break
            if _matters(comparison, self._reference_run(draws)):
                comparison, evidence = self._compare(config, draws, lossy)
        if evidence.draws == "fixed" and _passes(evidence.checks):
            self._require_same_noise(config)
        if not _fails_only(evidence.checks, _NUMBERS):
            return evidence
        return self._against_draws(comparison, evidence) or evidence

    def _require_same_noise(self, config: Config) -> None:
        """A flag may set how often the model masks something, which fixed noise would hide."""
        flags = config.get("script_args")
        if flags and flags != self._reference.get("script_args"):
            alone = {**self._reference, "script_args": flags}
            if not _passes(self._compare(alone, "pinned", lossy=False)[1].checks):
                raise Inconclusive("draws noise inside its model, which `script_args` changes")

    def _against_draws(self, pinned: Comparison, evidence: Evidence) -> Evidence | None:
        """None unless draws that could not be pinned have a say in the gradient.

        They may excuse a difference, and so can never show that there is none.
        """
        redrawn = self._reference_run("redrawn")
        # With other draws a later epoch may come in another order, which is not the noise we want.
        reordered = structure.samples(pinned.reference, redrawn)
        if reordered and reordered.update and reordered.update > 1:
            redrawn = dataclasses.replace(redrawn, steps=redrawn.steps[: reordered.update - 1])
        if not _matters(pinned, redrawn):
            return None
        slack = tolerances.rounding(pinned.reference.arithmetic, first=False)
        slack = tolerances.LOSSY_FIRST if evidence.bounded else slack
        numbers = Comparison(pinned.reference, redrawn, pinned.run).against_draws(slack)
        if _passes(numbers):
            gradient = next(check for check in numbers if check.name == "gradient")
            raise Inconclusive(
                "makes random draws that cannot be pinned, as mixup does, and that may hide what "
                f"the config changes: the gradient is {gradient.detail}"
            )
        kept = [check for check in evidence.checks if check.name not in _NUMBERS]
        return dataclasses.replace(evidence, checks=kept + numbers, draws="redrawn")

    def _without_floor(
        self, config: Config, draws: Draws, lossy: bool
    ) -> tuple[Comparison, Evidence] | None:
        """None unless the runs match as closely as if the script had no noise at all."""
        reference = self._reference_run(draws)
        comparison = Comparison(reference, reference, self._config_run(config, draws))
        with contextlib.suppress(Inconclusive):
            if _passes(checks := _checks(comparison, lossy)):
                for check in checks:
                    check.noise = None
                return comparison, Evidence(comparison.run, checks, lossy, draws)
        return None

    def _compare(self, config: Config, draws: Draws, lossy: bool) -> tuple[Comparison, Evidence]:
        if plain := self._without_floor(config, draws, lossy):
            return plain
        reference, run = self._reference_run(draws), self._config_run(config, draws)
        repeat = self._reference_run(draws, nudge=1)
        for check in (structure.updates(reference, repeat), structure.samples(reference, repeat)):
            if check and not check.passed:
                what = "trains on other samples" if check.name == "samples" else "ends elsewhere"
                raise Inconclusive(f"{what} each time, even when it is seeded")
        comparison = Comparison(reference, repeat, run)
        checks = _checks(comparison, lossy)
        if not lossy and _near_miss(checks):
            comparison.mirrored = self._reference_run(draws, nudge=-1)
            checks = _checks(comparison, lossy)
        return comparison, Evidence(run, checks, lossy, draws)

    def _config_run(self, config: Config, draws: Draws) -> Run:
        request = Request(self._updates + self._to_react, draws, fixed_seeds=self._fixes_seeds)
        request.straggler = self._to_react > 0
        return self._run(f"config{_TITLES[draws]}", config, request)

    def _reference_run(self, draws: Draws, nudge: int = 0) -> Run:
        request = Request(self._updates + self._to_react, draws, nudge, self._fixes_seeds)
        return self._run_as_reference(f"reference{_REPEATS[nudge]}{_TITLES[draws]}", request)

    def _run_as_reference(self, title: str, request: Request) -> Run:
        try:
            return self._run(title, self._reference, request)
        except RunFailed as error:
            raise _NoReference(error.failure) from None

    def _run(self, title: str, config: Config, request: Request) -> Run:
        key = repr((title, config, request))
        if key not in self._runs:
            try:
                self._runs[key] = self._launch(title, config, request)
            except RunFailed as error:
                self._runs[key] = error
        if isinstance(result := self._runs[key], RunFailed):
            raise result
        return result

    def _outlast_overflows(self, draws: Draws) -> None:
        """A GradScaler starts too high, and may skip every update that was asked for."""
        run = self._reference_run(draws)
        skipped = not run.ended and not any(step.has_gradient for step in run.steps)
        if skipped and self._updates == self._asked:
            self._updates += _HALVINGS


def verify(target: Target, config: Config, folder: Path, **options: Any) -> Verification:
    """Check one config. `options` are those of `Verifier`."""
    verifier = Verifier(target, folder, **options)
    verifier.fall_back(config)
    return verifier.check(config)


def _checks(comparison: Comparison, lossy: bool) -> list[Check]:
    reference, repeat, run = comparison.reference, comparison.repeat, comparison.run
    found = [
        structure.global_batch(reference, run),
        structure.samples(reference, run),
        structure.updates(reference, run),
        structure.settings(reference, repeat, run),
        structure.dropout(reference, run),
        structure.loss(reference, run),
        structure.ranks_agree(reference, run),
        checkpoints.saves(reference, repeat, run),
    ]
    checks = list(filter(None, found))
    try:
        return checks + (comparison.within_bound() if lossy else comparison.to_rounding())
    except Inconclusive:
        if all(check.passed for check in checks):
            raise
        return checks


def _moves_samples(reference: Run, run: Run) -> bool:
    return any(a.split != b.split for a, b in zip(reference.steps, run.steps, strict=False))


def _passes(checks: list[Check]) -> bool:
    return all(check.passed for check in checks)


def _rests_on_rounding(evidence: Evidence) -> bool:
    """Whether these runs passed only by the wider tolerance of their autocast."""
    formats = evidence.run.arithmetic
    autocasts = "float32" in formats and formats & {"bfloat16", "float16"}
    if evidence.bounded or not autocasts or not _passes(evidence.checks):
        return False
    error = next(check.error for check in evidence.checks if check.name == "gradient")
    return (error or 0) > tolerances.rounding(["float32"], first=True)


def _fails_only(checks: list[Check], names: set[str]) -> bool:
    failed = {check.name for check in checks if not check.passed}
    return bool(failed) and failed <= names


def _near_miss(checks: list[Check]) -> bool:
    if not _fails_only(checks, _NUMBERS):
        return False
    first = min((check for check in checks if not check.passed), key=lambda c: c.update or 0)
    return first.error is not None and first.error < tolerances.NEAR_MISS + (first.tolerance or 0)


def _matters(comparison: Comparison, changed: Run) -> bool:
    """Whether `changed`, a run of the reference, is further from it than rounding explains."""
    other = dataclasses.replace(comparison, run=changed)
    checks = [structure.samples(other.reference, changed), *other.to_rounding()]
    return any(check and not check.passed for check in checks)
