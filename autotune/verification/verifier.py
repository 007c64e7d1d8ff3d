"""Holds a config, and those of its parts that need it, to the strictest class that it can meet."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from .. import knobs
from ..knobs.base import Config
from ..launch.supervisor.launcher import Launcher
from ..launch.target import Target
from ..probes.fingerprint.format import Draws, Request
from ..probes.status import Progress
from ..reports.verification import Check, Verification
from . import parts, streams, structure, verdicts
from .numerics import Comparison, Inconclusive, require_same_overflows
from .pair import Pair, passes
from .run_cache import RunCache
from .runner import NoReference, RunFailed, Runner
from .runs import Run
from .steadying import require_low_floor, require_no_turn, steadily
from .verdicts import Evidence

UPDATES = 5


class _ConfigPair(Pair):
    def __init__(self, runs: RunCache, config: Config, lossy: bool = False) -> None:
        super().__init__(lossy)
        self._runs, self._config = runs, config

    def reference_run(self, draws: Draws, nudge: int = 0, start: int = 0) -> Run:
        return self._runs.reference_run(draws, nudge, start)

    def changed_run(self, draws: Draws, start: int = 0, again: bool = False) -> Run:
        return self._runs.config_run(self._config, draws, start, again)

    def compare(self, draws: Draws, start: int = 0) -> tuple[Comparison, Evidence]:
        if not self.lossy:
            reference = self.reference_run(draws, start=start)
            require_same_overflows(reference, self.changed_run(draws, start))
        comparison, evidence = super().compare(draws, start)
        is_open = passes(evidence.checks) or self._possible_flip(evidence)
        if self._runs.may_steady and is_open and not (self.lossy or start):
            require_low_floor(comparison.reference, comparison.repeat)
        return comparison, evidence

    def with_draws_fixed(self) -> Evidence:
        """A floor hardly ever excuses a gradient that has turned, so none is measured for it."""
        if self._may_turn():
            reference, run = self.reference_run("fixed"), self.changed_run("fixed")
            checks = []
            with contextlib.suppress(Inconclusive):
                checks = self.checks(Comparison(reference, reference, run))
            require_no_turn(reference, run, checks)
        return super().with_draws_fixed()

    def _explained(self, comparison: Comparison, evidence: Evidence) -> Evidence:
        if self._may_turn():
            require_no_turn(comparison.reference, evidence.run, evidence.checks)
        return super()._explained(comparison, evidence)

    def _may_turn(self) -> bool:
        may_smooth = self._runs.may_steady and not self._runs.steadying.smooth
        return may_smooth and self.lossy and parts.lowers_precision(self._config)


class ConfigChecker:
    """Checks configs against one reference."""

    def __init__(self, runs: RunCache) -> None:
        self._runs = runs

    def check(self, config: Config) -> Verification:
        whole, reference = self._check(config), self._runs.reference
        # Under a lossy key's bound, another key could reweight the loss by a few percent unseen.
        rest = parts.without_lossy_keys(config)
        hidden = rest and rest not in (config, reference)
        if whole.passed and hidden and not parts.lossy_part(reference):
            return verdicts.with_other_keys(whole, self.check(rest))
        # With dropout off, a recomputation that draws other masks would pass.
        exact = {**reference, **parts.hidden_by_pinning(config, self._runs.has_ranks_alike())}
        pinned = whole.passed and whole.effect == "resampled"
        if pinned and exact not in (config, reference):
            return verdicts.with_exact_keys(whole, self._check(exact))
        return whole

    def _blank(self, config: Config) -> Verification:
        return Verification(
            passed=False,
            updates=0,
            verdict="",
            config=dict(config),
            effect=knobs.effect_of(config),
            reference=self._runs.reference,
        )

    def _check(self, config: Config) -> Verification:
        blank = self._blank(config)
        used = knobs.used_by(config)
        self._runs.to_react = max((k.updates_to_react(config[k.key]) for k in used), default=0)
        may_widen = not parts.lowers_precision({**blank.reference, **config})
        try:
            found = steadily(self._runs, lambda: self._judge(blank), may_widen)
            return verdicts.steadied(found.result, found.way, found.why)
        except NoReference as error:
            return verdicts.no_reference(blank, error.failure)
        except RunFailed as error:
            return verdicts.did_not_run(blank, error.failure)
        except Inconclusive as error:
            return verdicts.inconclusive(blank, str(error))

    def _judge(self, blank: Verification) -> Verification:
        runs, config = self._runs, blank.config
        runs.outlast_overflows("natural")
        runs.make_streams_repeatable()
        reference, run = runs.reference_run("natural"), runs.config_run(config, "natural")
        if streams.workers(run) == streams.workers(reference):
            result = verdicts.compared(blank, self._gather(config))
            if result.passed and runs.to_react and not _moves_samples(reference, run):
                return verdicts.never_acted(blank, len(run.steps))
            return result
        if not streams.reorders(reference, run):
            result = verdicts.compared(blank, self._gather(config))
            if result.passed:
                return result
        return self._with_other_workers(blank, reference, run)

    def _pair(self, config: Config) -> Pair:
        lossy = parts.lossy_part(config) != parts.lossy_part(self._runs.reference)
        return _ConfigPair(self._runs, config, lossy)

    def _may_redraw(self, config: Config) -> bool:
        # A lossy key may share the config with a resampled one, or change the draws itself.
        return {knobs.effect_of(config), knobs.effect_of(self._runs.reference)} != {"exact"}

    def _gather(self, config: Config) -> Evidence:
        return self._without_autocast(config, self._with_draws_pinned(config))

    def _with_draws_pinned(self, config: Config) -> Evidence:
        pair = self._pair(config)
        if not self._may_redraw(config):
            return pair.with_own_draws()
        if "script_args" not in config:
            # Other draws are a likelier cause of a miss than noise is.
            plain = pair.without_floor("natural")
            with contextlib.suppress(RunFailed):
                plain = plain or pair.without_floor("fixed")
            if plain:
                return plain
        evidence = pair.with_least_pinning()
        if evidence.draws == "fixed" and passes(evidence.checks):
            self._require_same_noise(config)
        return evidence

    def _require_same_noise(self, config: Config) -> None:
        """A flag may set how often the model masks something, which fixed noise would hide."""
        flags, reference = config.get("script_args"), self._runs.reference
        if flags and flags != reference.get("script_args"):
            alone = _ConfigPair(self._runs, {**reference, "script_args": flags})
            if not passes(alone.with_own_draws("pinned").checks):
                raise Inconclusive("draws noise inside its model, which `script_args` changes")

    def _without_autocast(self, config: Config, evidence: Evidence) -> Evidence:
        part = parts.regrouping_part(config)
        if not part:
            return evidence
        return _ConfigPair(self._runs, {**self._runs.reference, **part}).without_autocast(evidence)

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
        others = parts.without_loader_keys(blank.config)
        if others not in ({}, self._runs.reference) and passes(checks):
            rest = self._with_own_workers(others, reference)
        return verdicts.reordered(blank, run, checks, rest, streams.reorders(reference, run))

    def _with_own_workers(self, config: Config, reference: Run) -> Verification:
        """A flag may have set the workers. The key cannot undo that, as it never takes all away."""
        if "script_args" in config:
            self._runs.stream_workers = max(streams.workers(reference), default=0)
        try:
            return verdicts.compared(self._blank(config), self._gather(config))
        finally:
            self._runs.stream_workers = None

    def _same_epoch(self, config: Config, workers: int) -> Check:
        runs = self._runs
        request = Request(1, epoch_seconds=streams.SECONDS, epoch_samples=streams.SAMPLES)
        reference = runs.run_as_reference("reference, one epoch", request)
        # Only a stream that ended can be shown to end later, so that one gets more time.
        request.epoch_seconds *= 2 if streams.was_read_whole(reference) else 1
        request.epoch_samples = streams.samples_to_read(reference)
        part = {**runs.reference, **parts.data_part(config)}
        check = streams.same_epoch(reference, runs.run("config, one epoch", part, request))
        if check.passed and "num_workers" not in config and not streams.was_read_whole(reference):
            # Unlike a flag of the script's, the key declines a stream that does not split itself.
            runs.run("workers alone", {**runs.reference, "num_workers": workers}, Request(1))
        return check


class Verifier(ConfigChecker):
    """Starts the runs itself."""

    def __init__(
        self,
        target: Target,
        folder: Path,
        *,
        updates: int = UPDATES,
        allow_write: Sequence[Path] = (),
        timeout_s: float | None = None,
        on_progress: Callable[[str, Progress], object] = lambda title, progress: None,
        on_relaunch: Callable[[Target], object] = lambda target: None,
    ) -> None:
        self._launcher = Launcher(target, allow_write, on_relaunch)
        runner = Runner(self._launcher, folder, timeout_s, on_progress)
        super().__init__(RunCache(runner.run, {}, updates))

    @property
    def target(self) -> Target:
        """With the ranks that a bare script turned out to want."""
        return self._launcher.target

    def check(self, config: Config) -> Verification:
        """Unlike a search, this has no profile to tell whether other micro-batches may matter."""
        result = super().check(config)
        return verdicts.recounted(result) if result.recounts else result

    def _judge(self, blank: Verification) -> Verification:
        result, runs, config = super()._judge(blank), self._runs, blank.config
        recounts = parts.recounts(config, runs.reference)
        if "script_args" in config:
            reference, run = runs.reference_run("natural"), runs.config_run(config, "natural")
            recounts |= reference.backward_passes != run.backward_passes
        return replace(result, recounts=recounts and result.passed)

    def fall_back(self, config: Config) -> None:
        """If the reference runs out of memory, take the least-changed config that does not."""
        tried = self._runs.reference
        for reference in itertools.chain([tried], parts.stand_ins(config)):
            self._runs.reference = reference
            try:
                self._runs.reference_run("natural")
            except NoReference as error:
                if reference is tried and error.failure.kind != "out_of_memory":
                    return
            else:
                return
        self._runs.reference = tried


def verify(target: Target, config: Config, folder: Path, **options: Any) -> Verification:
    """Check one config. `options` are those of `Verifier`."""
    verifier = Verifier(target, folder, **options)
    verifier.fall_back(config)
    return verifier.check(config)


def _moves_samples(reference: Run, run: Run) -> bool:
    return any(a.split != b.split for a, b in zip(reference.steps, run.steps, strict=False))
