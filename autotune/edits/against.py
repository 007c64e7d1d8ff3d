"""`verify --against`: holds the script, as it is now, to a record."""

import dataclasses
from collections import Counter

from msgspec.structs import replace

from ..config import check_config
from ..knobs.base import Config
from ..launch.local.failures import JobFailure
from ..probes.fingerprint.format import Draws
from ..reports.units import format_list
from ..reports.verification import Check, Verification
from ..verification import parts, structure, tolerances, verdicts
from ..verification.numerics import Comparison, Inconclusive
from ..verification.pair import Pair, checks_of, passes
from ..verification.run_cache import RunCache, title_of
from ..verification.runner import NoReference, RunFailed, Runner
from ..verification.runs import Run
from ..verification.verdicts import Evidence
from .causes import describe_difference, first_difference
from .dropout import require_same_dropout, with_dropout_seen
from .matching import unmatched_tensor, with_names_of
from .packing import OTHER_START, UNSTEADIED, Key
from .repeats import repeat_of
from .store import Stored
from .timing import TimingRunner, describe_speedup, speedup

# Where a pinning made no difference to the script, the run with one less stands for it.
_LESS_PINNED: dict[Draws, Draws] = {"redrawn": "fixed", "fixed": "pinned", "pinned": "natural"}
_SAMPLES = ("global batch", "samples")
# These mean the same whether or not the tensors have been matched.
_NAMELESS = (*_SAMPLES, "updates", "learning rate", "loss")


class _EditPair(Pair):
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

    def without_steadying(self) -> Evidence | None:
        """None unless the runs match without a floor, or differ in what float32 would hide."""
        reference, run = self.reference_run("natural"), self.changed_run("natural")
        before, now = (sorted(each.arithmetic - {"tf32"}) for each in (reference, run))
        if before == now or self.lossy:
            return self.without_floor("natural")
        detail = f"it computes in {format_list(now)}, and no longer in {format_list(before)}"
        return Evidence(run, [Check(name="precision", passed=False, detail=detail)], bounded=False)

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


def against(stored: Stored, runner: Runner, config: Config) -> Verification:
    record, timed = stored.record, TimingRunner(runner, config)
    cache = RunCache(timed.run, {}, record.updates)
    cache.fixes_seeds, cache.locates_dropout = record.fixed_seeds, True
    blank = Verification(
        passed=False,
        updates=0,
        verdict="",
        config=dict(config),
        reference=record.config,
        record=str(stored.folder),
    )
    try:
        result = _judge(stored, cache, blank, config)
        if result.passed:
            timed.complete()
    except RunFailed as error:
        return verdicts.did_not_run(blank, error.failure)
    ratio = speedup(record.timing, timed.timing)
    if ratio or result.passed:
        result.verdict += f" {describe_speedup(ratio, record.timing, timed.timing)}"
    if ratio:
        result.speedup, result.speedup_interval = ratio.estimate, (ratio.low, ratio.high)
    return result


def _evidence(stored: Stored, cache: RunCache, config: Config) -> Evidence:
    """Leaves `cache.steadying` as it was for the runs that decided."""
    pair, cache.steadying = _EditPair(stored, cache, config), None
    if own := stored.runs.get(UNSTEADIED):
        as_it_is = _EditPair(dataclasses.replace(stored, runs={Key("natural"): own}), cache, config)
        if evidence := as_it_is.without_steadying():
            return evidence
        way = stored.record.steadying
        cache.steadying = replace(way, float32=False) if parts.lowers_precision(config) else way
    return pair.evidence()


def _judge(stored: Stored, cache: RunCache, blank: Verification, config: Config) -> Verification:
    pair = _EditPair(stored, cache, config)
    try:
        evidence = _evidence(stored, cache, config)
    except Inconclusive as error:
        return verdicts.inconclusive(blank, str(error))
    result, reference = verdicts.compared(blank, evidence), pair.reference_run("natural")
    if cache.steadying:
        result = verdicts.steadied(result, cache.steadying, "amplifies rounding too much")
    if not result.passed:
        result.difference = first_difference(result.checks, reference, evidence.run)
        result.verdict += f" {describe_difference(result.difference)}"
    elif pair.lossy:
        # Under a lossy key's bound, the edit could reweight the loss by a few percent unseen.
        as_recorded = check_config({**parts.without_lossy_keys(config), **stored.record.lossy})
        if parts.lossy_part(as_recorded) != stored.record.lossy:
            return verdicts.inconclusive(blank, "has lossy keys that do not go with this config")
        strict = _judge(stored, cache, blank, as_recorded)
        if not strict.passed:
            note = " That is with the lossy keys as they were in the record."
            return replace(strict, verdict=strict.verdict + note)
    if result.passed and reference.idle_optimizers:
        result.verdict += " One of the script's optimizers has not stepped in these updates."
    return result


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
