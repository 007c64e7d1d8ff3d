"""Puts what was seen into words."""

import math
import textwrap
from dataclasses import dataclass
from typing import get_args

from msgspec.structs import replace

from ..knobs import effect_of
from ..launch.local.failures import JobFailure
from ..probes.fingerprint.format import Draws
from ..reports.record import Steadying
from ..reports.units import format_config, format_count, format_list
from ..reports.verification import Check, Effect, Verification
from ..reports.verification_outline import format_error
from .runs import Run
from .tolerances import rounding

# Causes before what follows from them, so that the first to fail names the fault.
_ORDER = (
    *(
        "global batch",
        "epoch",
        "samples",
        "updates",
        "learning rate",
        "first weights",
        "loss",
        "ranks",
    ),
    *("precision", "gradient scale", "gradient", "unclipped gradient", "weight change", "buffers"),
    *("dropout", "weight copies", "checkpoints", "saved state"),
)
_HOW: dict[Draws, str] = {
    "natural": "",
    "pinned": " with dropout off and augmentation fixed per sample in both runs",
    "fixed": " with dropout off, and augmentation and the model's own noise fixed in both runs",
    "unrounded": " with autocast off and the random draws fixed in both runs",
    "redrawn": " against a run with other random draws",
}

# Any other outcome says only that a part of a config does not run without the rest.
_NO_PASS = ("different", "inconclusive")
# Of an exception's message, after its first.
_MESSAGE_LINES, _LINE_LENGTH = 3, 200


@dataclass
class Evidence:
    run: Run
    checks: list[Check]
    # Whether the two runs differ in a lossy key, and are held to its bound.
    bounded: bool
    # Of the runs that decided.
    draws: Draws = "natural"
    # What missed from the script's own first weights, if `checks` are from others.
    flipped: Check | None = None


def compared(blank: Verification, evidence: Evidence) -> Verification:
    checks = sorted(evidence.checks, key=_precedence)
    failed = next((check for check in checks if not check.passed), None)
    run = evidence.run
    if failed:
        when = f"at update {failed.update} " if failed.update else ""
        how = f" It was compared{_HOW[evidence.draws]}." if _HOW[evidence.draws] else ""
        verdict = f"{_subject(blank)} does not train the same model: {when}{failed.detail}.{how}"
    else:
        verdict = _same(evidence, {check.name: check for check in checks})
    return replace(
        blank,
        passed=not failed,
        outcome="different" if failed else "same",
        updates=len(run.steps),
        verdict=verdict + _about_reference(blank),
        effect=blank.effect if failed else _shown(evidence, blank),
        world_size=run.world_size,
        to_the_end=run.ended,
        checks=checks,
    )


def recounted(result: Verification) -> Verification:
    """For a pass with other micro-batches, whatever class its updates have met."""
    note = (
        f"{_subject(result)} is recounted: it has other micro-batches, which may matter only after "
        "these updates. They show nothing of a later schedule that counts batches, or of a loss "
        "term that compares a micro-batch's samples and is still zero."
    )
    effects: list[Effect] = ["recounted", result.effect]
    effect = max(effects, key=get_args(Effect).index)
    return replace(result, effect=effect, recounts=True, verdict=f"{result.verdict} {note}")


def _subject(blank: Verification) -> str:
    return "The script" if blank.record else "The config"


def _precedence(check: Check) -> tuple[float, int]:
    return math.inf if check.passed else check.update or 1, _ORDER.index(check.name)


def _shown(evidence: Evidence, blank: Verification) -> Effect:
    """The class of the config, with what the reference itself may have changed."""
    own: Effect = "exact" if evidence.draws == "natural" else "resampled"
    # A record stands for itself, whatever config it was made with.
    unchecked = {} if blank.record else blank.reference
    classes = ("lossy" if evidence.bounded else own, effect_of(unchecked))
    return max(classes, key=get_args(Effect).index)


def _same(evidence: Evidence, checks: dict[str, Check]) -> str:
    span = format_count(len(evidence.run.steps), "update")
    span += ", to the script's end," if evidence.run.ended else ""
    equal = format_list([n for n in ("samples", "global batch", "learning rate") if n in checks])
    gradient = checks["gradient"]
    error = format_error(gradient.error)
    if evidence.bounded:
        bound = format_error(gradient.tolerance)
        numbers = f"the first gradients are within their bound ({error} off, {bound} allowed)"
        numbers += f"{_HOW[evidence.draws]}, with a finite loss"
    else:
        within = "rounding"
        # A floor is measured only where rounding alone did not do, at any update.
        if gradient.noise and (gradient.error or 0) > rounding(evidence.run.arithmetic, first=True):
            within = f"the script's own run-to-run noise of {format_error(gradient.noise)}"
        numbers = f"gradients and weights match to {within} (gradient error {error})"
        numbers += _HOW[evidence.draws]
    verdict = f"Over {span} the {equal} did not change, and {numbers}."
    if gradient.through and gradient.through < len(evidence.run.steps):
        verdict += f" Gradients were compared up to update {gradient.through}."
    if miss := evidence.flipped:
        verdict += (
            " That is from first weights moved by 1% in both runs. From the script's own, rounding "
            f"tips a ReLU or the like, and at update {miss.update} {miss.detail}."
        )
    return f"{verdict} This says nothing of final accuracy."


def steadied(result: Verification, way: Steadying, why: str) -> Verification:
    if not (changes := way.describe()):
        return result
    note = f"Both runs had {changes}, since otherwise the reference {why}."
    return replace(result, verdict=f"{result.verdict} {note}")


def with_other_keys(whole: Verification, rest: Verification) -> Verification:
    """Add what the config showed without its lossy keys."""
    keys = format_list([f"`{key}`" for key in rest.config])
    if rest.outcome in _NO_PASS:
        verdict = f"{rest.verdict} That is with {keys} alone, which no lossy key may hide."
        return replace(rest, config=whole.config, effect=whole.effect, verdict=verdict)
    if not rest.passed:
        note = f" Alone, {keys} could not be checked ({rest.outcome}), so only that bound holds."
        return replace(whole, verdict=whole.verdict + note)
    detail = f"{rest.effect} without the lossy ones"
    check = Check(name="other keys", passed=True, detail=detail)
    return replace(whole, checks=[*whole.checks, check])


def reordered(
    blank: Verification, run: Run, checks: list[Check], rest: Verification | None, reorders: bool
) -> Verification:
    """For a stream with other workers. `rest` is the config with the reference's workers."""
    if not all(check.passed for check in checks):
        return compared(blank, Evidence(run, checks, bounded=False))
    if rest and not rest.passed:
        return replace(rest, config=blank.config)
    epoch = checks[0]
    verdict = f"With the stream's workers changed, {epoch.detail}."
    if rest:
        verdict += f" With its own workers: {rest.verdict}"
    else:
        verdict += " The global batch and the learning rate did not change."
        verdict += f" This says nothing of final accuracy.{_about_reference(blank)}"
    effects: list[Effect] = ["reordered" if reorders else "resampled", (rest or blank).effect]
    return replace(
        blank,
        passed=True,
        outcome="same",
        updates=len(run.steps),
        verdict=verdict,
        effect=max(effects, key=get_args(Effect).index),
        world_size=run.world_size,
        to_the_end=run.ended,
        reorders=reorders,
        checks=[epoch, *rest.checks] if rest else checks,
    )


def with_exact_keys(whole: Verification, exact: Verification) -> Verification:
    """Add what a resampled config's exact keys showed alone, with the script's own draws."""
    if exact.outcome not in _NO_PASS:
        return whole
    keys = format_list([f"`{key}`" for key in exact.config])
    verdict = f"{exact.verdict} That is with {keys} alone, and the script's own random draws."
    return replace(exact, config=whole.config, effect=whole.effect, verdict=verdict)


def did_not_run(blank: Verification, failure: JobFailure) -> Verification:
    verdict = f"{_subject(blank)} did not run: {_cause(failure)}."
    return replace(blank, outcome=failure.kind, verdict=verdict, detail=failure.detail or None)


def no_reference(blank: Verification, failure: JobFailure) -> Verification:
    verdict = f"Nothing was compared, since {format_config(blank.reference)} did not run: "
    verdict += f"{_cause(failure)}."
    if failure.kind == "out_of_memory":
        verdict += " Verify on a smaller model or batch, where the script's own settings fit."
    return replace(blank, outcome="inconclusive", verdict=verdict, detail=failure.detail or None)


def _cause(failure: JobFailure) -> str:
    """The headline has only the first line of an exception, whose last often names the fault."""
    first = failure.headline.partition(" failed: ")[2]
    _, found, rest = f"\n{failure.detail}".rpartition(f"\n{first}\n")
    lines = [line.strip() for line in rest.splitlines() if line.strip()] if first and found else []
    if len(lines) > _MESSAGE_LINES:
        lines[_MESSAGE_LINES - 1 : -1] = ["..."]
    lines = [textwrap.shorten(line, _LINE_LENGTH) for line in lines]
    return " ".join([failure.headline, *lines]).rstrip(".")


def inconclusive(blank: Verification, why: str) -> Verification:
    verdict = f"Nothing can be shown, since the reference {why}."
    return replace(blank, outcome="inconclusive", verdict=verdict + _about_reference(blank))


def never_acted(blank: Verification, updates: int) -> Verification:
    verdict = (
        f"Nothing can be shown, since no sample changed ranks in {updates} updates with a slow "
        "rank. If the script runs for longer, raise `--steps`."
    )
    return replace(blank, outcome="inconclusive", verdict=verdict)


def _about_reference(blank: Verification) -> str:
    if blank.record or not blank.reference:
        return ""
    return (
        " The script's own settings run out of memory, so the reference was "
        f"{format_config(blank.reference)}, which is itself unchecked."
    )
