"""Weighs a record's steadied runs against those of the script as it is.

The first show small differences. Only the others show what steadying takes away, as an underflow.
"""

import contextlib
import dataclasses

from msgspec.structs import replace

from ..knobs.base import Config
from ..reports.record import Steadying
from ..reports.units import format_list
from ..reports.verification import Check
from ..verification import parts, tolerances
from ..verification.numerics import Comparison, Inconclusive
from ..verification.pair import NUMBERS, fails_only, gradient_gap, near_miss, passes
from ..verification.run_cache import RunCache
from ..verification.runner import RunFailed
from ..verification.runs import Run
from ..verification.verdicts import Evidence
from .pair import EditPair
from .store import Stored


def weigh(stored: Stored, cache: RunCache, config: Config) -> tuple[Evidence, Steadying]:
    """Also the steadying of the runs that decided."""
    pair = EditPair(stored, cache, config)
    own = {
        key._replace(unsteadied=False): run for key, run in stored.runs.items() if key.unsteadied
    }
    if not own:
        return pair.evidence(), Steadying()
    plain = EditPair(dataclasses.replace(stored, runs=own), cache, config)
    reference, run = plain.reference_run("natural"), plain.changed_run("natural")
    other_formats = None if plain.lossy else _in_other_formats(reference, run)
    if evidence := other_formats or plain.without_floor("natural"):
        return evidence, Steadying()
    way = stored.record.steadying
    way = replace(way, float32=False) if parts.lowers_precision(config) else way
    evidence = _steadied(pair, cache, way, _starts_alike(reference, run))
    if passes(evidence.checks) and evidence.draws == "natural" and not plain.lossy:
        with contextlib.suppress(Inconclusive):
            checks = plain.checks(Comparison(reference, plain.reference_run("natural", 1), run))
            if not (passes(checks) or near_miss(checks)):
                return Evidence(run, checks, bounded=False), Steadying()
    return evidence, way


def _steadied(pair: EditPair, cache: RunCache, way: Steadying, starts_alike: bool) -> Evidence:
    only = f"amplifies rounding too much to be compared but with {way.describe()}"
    cache.steadying = way
    try:
        evidence = pair.evidence()
    except RunFailed as error:
        raise Inconclusive(f"{only}, and then {error.failure.headline}") from None
    finally:
        cache.steadying = Steadying()
    first = [each for each in evidence.checks if each.name == "gradient" and each.update == 1]
    if starts_alike and fails_only(evidence.checks, NUMBERS) and not passes(first):
        alike = "Without that, the first gradients match"
        raise Inconclusive(f"{only}, which acts otherwise on the script now. {alike}")
    return evidence


def _starts_alike(reference: Run, run: Run) -> bool:
    return gradient_gap(reference, run, 1) <= tolerances.rounding(["float32"], first=True)


def _in_other_formats(reference: Run, run: Run) -> Evidence | None:
    before, now = (sorted(each.arithmetic - {"tf32"}) for each in (reference, run))
    if before == now:
        return None
    detail = f"it computes in {format_list(now)}, where the record has {format_list(before)}"
    return Evidence(run, [Check(name="precision", passed=False, detail=detail)], bounded=False)
