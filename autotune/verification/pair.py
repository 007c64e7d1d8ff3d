"""Chooses the comparisons between a reference and a changed script, and so the runs to make."""

import abc
import contextlib
import dataclasses

from ..probes.fingerprint.format import Draws
from ..reports.verification import Check
from . import checkpoints, structure, tolerances
from .numerics import Comparison, Inconclusive
from .runner import RunFailed
from .runs import Run, distances, ratio, sizes, total
from .verdicts import Evidence

PINNINGS: tuple[Draws, ...] = ("pinned", "fixed")
# What a run keeps beside its weights.
_STATE = {"buffers", "weight copies", "saved state"}
# The checks that other random draws, or a flip, may excuse.
NUMBERS = {"gradient", "unclipped gradient", "weight change", *_STATE}
# These hold whatever the weights have become.
_INPUTS = {"global batch", "samples", "learning rate"}
OTHER_STARTS = (1, 2)


class Pair(abc.ABC):
    """Its methods raise `RunFailed` and `Inconclusive`."""

    def __init__(self, lossy: bool) -> None:
        """With `lossy`, the runs are held to a bound, and not to rounding."""
        self.lossy = lossy

    @abc.abstractmethod
    def reference_run(self, draws: Draws, nudge: int = 0, start: int = 0) -> Run: ...

    @abc.abstractmethod
    def changed_run(self, draws: Draws, start: int = 0, again: bool = False) -> Run: ...

    def checks(self, comparison: Comparison) -> list[Check]:
        return checks_of(comparison, self.lossy)

    def without_floor(self, draws: Draws, start: int = 0) -> Evidence | None:
        """None unless the runs match as closely as if the script had no noise at all."""
        reference = self.reference_run(draws, start=start)
        comparison = Comparison(reference, reference, self.changed_run(draws, start))
        with contextlib.suppress(Inconclusive):
            if passes(checks := self.checks(comparison)):
                for check in checks:
                    check.noise = None
                return Evidence(comparison.run, checks, self.lossy, draws)
        return None

    def compare(self, draws: Draws, start: int = 0) -> tuple[Comparison, Evidence]:
        reference, run = self.reference_run(draws, start=start), self.changed_run(draws, start)
        if plain := self.without_floor(draws, start):
            return Comparison(reference, reference, run), plain
        if reference.first_not_finite():
            # This raises unless the runs differ before that, and only then can a floor matter.
            self.checks(Comparison(reference, reference, run))
        repeat = self.reference_run(draws, 1, start)
        require_repeatable(reference, repeat)
        comparison = Comparison(reference, repeat, run)
        checks = self.checks(comparison)
        if not self.lossy and near_miss(checks):
            comparison.mirrored = self.reference_run(draws, -1, start)
            checks = self.checks(comparison)
        return comparison, Evidence(run, checks, self.lossy, draws)

    def with_draws_fixed(self) -> Evidence:
        return self._explained(*self.compare("fixed"))

    def with_own_draws(self, draws: Draws = "natural") -> Evidence:
        """Other draws excuse nothing."""
        comparison, evidence = self.compare(draws)
        return self._without_flip(comparison, evidence) or evidence

    def with_least_pinning(self) -> Evidence:
        """Take out no more chance than is needed for the runs to match."""
        comparison, evidence = self.compare("natural")
        for draws in PINNINGS:
            excusable = fails_only(evidence.checks, {"samples", *NUMBERS})
            if not excusable or fails_only(evidence.checks, {"weight copies"}):
                break
            if matters(comparison, self.reference_run(draws)):
                comparison, evidence = self.compare(draws)
        return self._explained(comparison, evidence)

    def without_autocast(self, evidence: Evidence) -> Evidence:
        """Half precision rounds by more than a loss that weights its samples otherwise may show."""
        if not _rests_on_rounding(evidence):
            return evidence
        try:
            unrounded = self.with_own_draws("unrounded")
        except (RunFailed, Inconclusive):
            return evidence  # It does not fit in fp32, or has kernels that need half precision.
        return evidence if passes(unrounded.checks) else unrounded

    def _explained(self, comparison: Comparison, evidence: Evidence) -> Evidence:
        if not fails_only(evidence.checks, NUMBERS):
            return evidence
        flipless = self._without_flip(comparison, evidence)
        return flipless or self._against_draws(comparison, evidence) or evidence

    def _possible_flip(self, evidence: Evidence) -> Check | None:
        """A flip changes the share of one sample, and never scales the whole."""
        miss = None if self.lossy else near_miss(evidence.checks)
        return miss if miss and not miss.factor else None

    def _without_flip(self, comparison: Comparison, evidence: Evidence) -> Evidence | None:
        """None unless a near miss is a ReLU or a maximum that rounding has tipped the other way.

        That takes a value right at the edge, so it comes again from the same first weights, and
        not from others. A change in the maths comes from any, and a race comes and goes.
        """
        miss = self._possible_flip(evidence)
        if not (miss and miss.update):
            return None
        draws, update = evidence.draws, miss.update
        gap = gradient_gap(comparison.reference, comparison.run, update)
        with contextlib.suppress(RunFailed, Inconclusive):
            for start in OTHER_STARTS:
                reference = self.reference_run(draws, start=start)
                left = gradient_gap(reference, self.changed_run(draws, start), update)
                if gap / tolerances.PERSISTS <= left <= gap * tolerances.PERSISTS:
                    return None
                if left >= tolerances.VANISHES * gap:
                    continue
                other = self.compare(draws, start)[1]
                if passes(other.checks):
                    repeat = self.changed_run(draws, again=True)
                    again = gradient_gap(comparison.run, repeat, update)
                    steady = again < tolerances.VANISHES * gap
                    return dataclasses.replace(other, flipped=miss) if steady else None
        return None

    def _against_draws(self, pinned: Comparison, evidence: Evidence) -> Evidence | None:
        """None unless draws that could not be pinned have a say in the gradient.

        They may excuse a difference, and so can never show that there is none.
        """
        if fails_only(evidence.checks, _STATE):
            return None  # The gradients match, so the draws were the same.
        redrawn = self.reference_run("redrawn")
        # With other draws a later epoch may come in another order, which is not the noise we want.
        reordered = structure.samples(pinned.reference, redrawn)
        if reordered and reordered.update and reordered.update > 1:
            redrawn = dataclasses.replace(redrawn, steps=redrawn.steps[: reordered.update - 1])
        if not matters(pinned, redrawn):
            return None
        slack = tolerances.rounding(pinned.reference.arithmetic, first=False)
        slack = tolerances.LOSSY_FIRST if evidence.bounded else slack
        numbers = Comparison(pinned.reference, redrawn, pinned.run).against_draws(slack)
        if passes(numbers):
            gradient = next(check for check in numbers if check.name == "gradient")
            raise Inconclusive(
                "makes random draws that cannot be pinned, as mixup does, and that may hide what "
                f"has changed: the gradient is {gradient.detail}"
            )
        kept = [check for check in evidence.checks if check.name not in NUMBERS]
        return dataclasses.replace(evidence, checks=kept + numbers, draws="redrawn")


def checks_of(comparison: Comparison, lossy: bool, any_ranks: bool = False) -> list[Check]:
    reference, repeat, run = comparison.reference, comparison.repeat, comparison.run
    found = [
        structure.global_batch(reference, run),
        structure.samples(reference, run),
        structure.updates(reference, run, any_ranks),
        structure.settings(reference, repeat, run),
        structure.dropout(reference, run),
        structure.loss(reference, run),
        structure.ranks_agree(reference, run),
        checkpoints.saves(reference, repeat, run),
    ]
    checks = list(filter(None, found))
    try:
        checks += comparison.within_bound() if lossy else comparison.to_rounding()
    except Inconclusive:
        if passes(checks) and not reference.first_not_finite():
            raise
    if broken := reference.first_not_finite():
        update, name = broken
        checks = [c for c in checks if (c.update or 1) < update or c.name in _INPUTS]
        if passes(checks):
            raise Inconclusive(f"has values in `{name}` that are not finite, at update {update}")
    return checks


def require_repeatable(reference: Run, repeat: Run) -> None:
    for check in (structure.updates(reference, repeat), structure.samples(reference, repeat)):
        if check and not check.passed:
            what = "trains on other samples" if check.name == "samples" else "ends elsewhere"
            raise Inconclusive(f"{what} each time, even when it is seeded")


def matters(comparison: Comparison, changed: Run) -> bool:
    """Whether `changed`, a run of the reference, is further from it than rounding explains."""
    other = dataclasses.replace(comparison, run=changed)
    checks = [structure.samples(other.reference, changed), *other.to_rounding()]
    return any(check and not check.passed for check in checks)


def passes(checks: list[Check]) -> bool:
    return all(check.passed for check in checks)


def fails_only(checks: list[Check], names: set[str]) -> bool:
    failed = {check.name for check in checks if not check.passed}
    return bool(failed) and failed <= names


def near_miss(checks: list[Check]) -> Check | None:
    if not fails_only(checks, NUMBERS):
        return None
    first = min((check for check in checks if not check.passed), key=lambda c: c.update or 0)
    near = first.error is not None and first.error < tolerances.NEAR_MISS + (first.tolerance or 0)
    return first if near else None


def gradient_gap(reference: Run, run: Run, update: int) -> float:
    """Relative, and infinite if either run has ended before."""
    if update > min(len(reference.steps), len(run.steps)):
        return float("inf")
    expected, found = (each.steps[update - 1].gradients for each in (reference, run))
    return ratio(total(distances(found, expected)), total(sizes(expected)))


def _rests_on_rounding(evidence: Evidence) -> bool:
    """Whether these runs passed only by the wider tolerance of their autocast."""
    if evidence.bounded or not evidence.run.autocasts or not passes(evidence.checks):
        return False
    error = next(check.error for check in evidence.checks if check.name == "gradient")
    return (error or 0) > tolerances.rounding(["float32"], first=True)
