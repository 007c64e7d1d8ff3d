"""`verify --against`: holds the script, as it is now, to a record."""

from msgspec.structs import replace

from ..config import check_config
from ..knobs.base import Config
from ..reports.verification import Verification
from ..verification import parts, verdicts
from ..verification.numerics import Inconclusive
from ..verification.run_cache import RunCache
from ..verification.runner import RunFailed, Runner
from .causes import describe_difference, first_difference
from .packing import Key
from .pair import EditPair
from .steadied import weigh
from .store import Stored
from .timing import TimingRunner, describe_speedup, speedup


def against(stored: Stored, runner: Runner, config: Config) -> Verification:
    record, timed = stored.record, TimingRunner(runner, config)
    cache = RunCache(timed.run, {}, record.updates)
    cache.fixes_seeds, cache.kept_seeds = record.fixed_seeds, record.kept_seeds
    cache.locates_dropout = True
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
    if result.passed and record.fixed_seeds and record.kept_seeds is None and record.world_size > 1:
        result.verdict += (
            " The record gave all ranks one seed, which may hide a wrong gradient sync: "
            "record the script again."
        )
    ratio = speedup(record.timing, timed.timing)
    if ratio or result.passed:
        result.verdict += f" {describe_speedup(ratio, record.timing, timed.timing)}"
    if ratio:
        result.speedup, result.speedup_interval = ratio.estimate, (ratio.low, ratio.high)
    return result


def _judge(stored: Stored, cache: RunCache, blank: Verification, config: Config) -> Verification:
    pair = EditPair(stored, cache, config)
    try:
        evidence, way = weigh(stored, cache, config)
    except Inconclusive as error:
        return verdicts.inconclusive(blank, str(error))
    result, reference = verdicts.compared(blank, evidence), pair.reference_run("natural")
    result = verdicts.steadied(result, way, "amplifies rounding too much")
    if not result.passed:
        if way != stored.record.steadying:
            reference = stored.runs[Key("natural", unsteadied=True)]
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
    recorded = reference.backward_passes
    edited = bool(recorded) and recorded != evidence.run.backward_passes
    if result.passed and (edited or parts.recounts(config, stored.record.config)):
        result = verdicts.recounted(result)
    if result.passed and reference.idle_optimizers:
        result.verdict += " One of the script's optimizers has not stepped in these updates."
    return result
