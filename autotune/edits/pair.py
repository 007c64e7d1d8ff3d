"""Chooses the comparisons between a record and the script as it is now."""

import dataclasses
from collections import Counter

from ..knobs.base import Config
from ..launch.local.failures import JobFailure
from ..probes.fingerprint.format import Draws
from ..reports.verification import Check
from ..verification import parts, structure, tolerances
from ..verification.numerics import Comparison, Inconclusive
from ..verification.pair import Pair, checks_of, passes
from ..verification.run_cache import RunCache, title_of
from ..verification.runner import NoReference
from ..verification.runs import Run
from ..verification.verdicts import Evidence
from .dropout import require_same_dropout, with_dropout_seen
from .matching import unmatched_tensor, with_names_of
from .packing import OTHER_START, Key
from .repeats import repeat_of
from .store import Stored

# Where a pinning made no difference to the script, the run with one less stands for it.
_LESS_PINNED: dict[Draws, Draws] = {"redrawn": "fixed", "fixed": "pinned", "pinned": "natural"}
_SAMPLES = ("global batch", "samples")
# These mean the same whether or not the tensors have been matched.
_NAMELESS = (*_SAMPLES, "updates", "learning rate", "loss")


class EditPair(Pair):
    def __init__(self, stored: Stored, cache: RunCache, config: Config) -> None:
        super().__init__(lossy=parts.lossy_part(config) != stored.record.lossy)
        self._runs, self._cache, self._config = stored.runs, cache, config

    def reference_run(self, draws: Draws, nudge: int = 0, start: int = 0) -> Run:
        while Key(draws) not in self._runs and draws in _LESS_PINNED:
            draws = _LESS_PINNED[draws]
        if not {Key(draws, nudge), Key(draws, start=start)} <= self._runs.keys():
            raise NoReference(JobFailure("error", "the record has no such run"))
        if nudge and start:
            keys = Key(draws, start=start), Key(draws), Key(draws, nudge)
            return repeat_of(*(self._runs[key] for key in keys))
        return self._runs[Key(draws, nudge, start)]

    def changed_run(self, draws: Draws, start: int = 0, again: bool = False) -> Run:
        reference = self.reference_run(draws, start=start)
        request = self._cache.request(draws, start=start)
        title = title_of("script again" if again else "script", request)
        run = self._cache.run(title, self._config, request)
        return with_names_of(reference, with_dropout_seen(self._cache, self._config, draws, run))

    def checks(self, comparison: Comparison) -> list[Check]:
        comparison = _on_common_ground(comparison)
        reference, run = comparison.reference, comparison.run
        checks = checks_of(comparison, self.lossy, any_ranks=True)
        rerouted = _has_another_route(reference, run)
        others = [check for check in checks if not (rerouted and check.name in _SAMPLES)]
        if unmatched := unmatched_tensor(reference, run):
            if passes(nameless := [check for check in others if check.name in _NAMELESS]):
                raise Inconclusive(f"{unmatched}, so the two cannot be matched")
            return nameless
        if rerouted and passes(others):
            return [*others, _samples_by_gradients(others)]
        return checks

    def evidence(self) -> Evidence:
        evidence = self.with_least_pinning()
        if passes(evidence.checks) and evidence.draws != "natural":
            if evidence.draws != "pinned":
                raise Inconclusive("draws noise inside its model, which comes out otherwise now")
            require_same_dropout(self.reference_run("pinned"), self.changed_run("pinned"))
            natural = self.changed_run("natural")
            if repeated := _repeated_samples(self.reference_run("natural"), natural):
                return Evidence(natural, [repeated], self.lossy)
        evidence = self.without_autocast(evidence)
        self._require_no_flip(evidence)
        return evidence

    def _require_no_flip(self, evidence: Evidence) -> None:
        """A near miss is a difference only if it comes again from other first weights."""
        miss = self._possible_flip(evidence)
        if not miss or evidence.draws == "redrawn":
            return
        try:
            checks = self.compare(evidence.draws, OTHER_START)[1].checks
        except (NoReference, Inconclusive):
            why = "The record cannot show whether that comes again from other first weights"
        else:
            if any(_recurs(miss, check) for check in checks):
                return
            why = "From other first weights that does not come again as it was"
        raise Inconclusive(
            f"is missed narrowly: at update {miss.update} {miss.detail}. {why}, so rounding may "
            "have tipped a ReLU or the like"
        )


def _recurs(miss: Check, check: Check) -> bool:
    if check.passed or (check.name, check.update) != (miss.name, miss.update):
        return False
    least, most = sorted((miss.error or 0, check.error or 0))
    return most <= tolerances.PERSISTS * least


def _on_common_ground(comparison: Comparison) -> Comparison:
    """Without what only one side can have: a loader's indices, and the saves of further ranks."""
    reference, run = comparison.reference, comparison.run
    indexed = all(any(step.fetched for step in each.steps) for each in (reference, run))

    def trimmed(each: Run) -> Run:
        return dataclasses.replace(
            each,
            steps=[dataclasses.replace(s, fetched=s.fetched * indexed) for s in each.steps],
            checkpoints={at: c for at, c in each.checkpoints.items() if at[0] < run.world_size},
        )

    return dataclasses.replace(comparison, reference=trimmed(reference), run=trimmed(run))


def _has_another_route(reference: Run, run: Run) -> bool:
    """Whether the digests have so little in common that they say nothing of the samples."""
    found = (structure.global_batch(reference, run), structure.samples(reference, run))
    if passes(list(filter(None, found))) or not (reference.steps and run.steps):
        return False
    theirs, ours = reference.steps[0], run.steps[0]
    pairs = (ours.fetched, theirs.fetched), (ours.inputs, theirs.inputs)
    return all(2 * len(structure.unmatched(a, b)[1]) > len(b) for a, b in pairs if b)


def _samples_by_gradients(checks: list[Check]) -> Check:
    """Other samples would not give the same gradients, to as many digits as fp32 has."""
    gradient = next(check for check in checks if check.name == "gradient")
    if (gradient.error or 0) > tolerances.rounding(["float32"], first=gradient.update == 1):
        raise Inconclusive(
            "gets its samples by another route, and the gradients are not close enough to show "
            "that they are the same ones"
        )
    detail = "they come by another route, and are known by their gradients"
    return Check(name="samples", passed=True, detail=detail)


def _repeated_samples(reference: Run, run: Run) -> Check | None:
    """Pinned draws are new each time, even where the script now sets its seed in every step."""

    def repeats(each: Run) -> tuple[int, int]:
        counts = Counter(sample[0] for step in each.steps for sample in step.inputs)
        return counts.total() - len(counts), counts.total()

    (before, _), (now, count) = repeats(reference), repeats(run)
    if now <= 2 * before + count / 10:
        return None
    detail = f"{now} of {count} samples are duplicates, where the reference has {before}"
    return Check(name="samples", passed=False, detail=detail)
