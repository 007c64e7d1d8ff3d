"""Compares again where a deep net amplifies rounding so much that it would hide a difference."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from ..reports.record import Steadying
from ..reports.verification import Check
from ..reports.verification_outline import format_error
from . import tolerances
from .numerics import AmplifiedRounding, Inconclusive, differs_from_repeat
from .pair import NUMBERS, fails_only, gradient_gap
from .run_cache import RunCache
from .runner import RunFailed
from .runs import Run

T = TypeVar("T")
# What one update leaves to the next, such as a gradient that is not cleared, shows in the second.
_UPDATES_TO_COMPARE = 2


@dataclass
class Steadied(Generic[T]):
    result: T
    way: Steadying
    # What the reference does otherwise, if `way` changes anything. It follows "it".
    why: str = ""


def steadily(runs: RunCache, compare: Callable[[], T], may_widen: bool) -> Steadied[T]:
    """Call `compare`. If that asks for it, again in the steadiest way in which the script runs."""
    try:
        return Steadied(compare(), Steadying())
    except AmplifiedRounding as error:
        why = str(error)
    wide = [Steadying(float32=True, smooth=True), Steadying(float32=True)]
    try:
        with contextlib.suppress(AmplifiedRounding):
            for way in [*wide * (may_widen and runs.rounds_coarsely), Steadying(smooth=True)]:
                runs.steadying = way
                try:
                    return Steadied(compare(), way, why)
                except AmplifiedRounding:
                    raise  # Rounding is not the cause.
                except (RunFailed, Inconclusive):
                    continue  # It may not fit in float32, or need autocast or ReLU's zeros.
        runs.steadying, runs.may_steady = Steadying(), False
        return Steadied(compare(), Steadying())
    finally:
        runs.steadying, runs.may_steady = Steadying(), True


def require_low_floor(reference: Run, repeat: Run) -> None:
    trained = [step.number for step in reference.steps if step.has_gradient]
    for update in trained[:_UPDATES_TO_COMPARE]:
        floor = gradient_gap(reference, repeat, update)
        if tolerances.MARGIN * floor > tolerances.DECISIVE:
            raise differs_from_repeat(floor)


def require_no_turn(reference: Run, run: Run, checks: list[Check]) -> None:
    """A lower precision may turn the first gradient a long way, but hardly changes its length."""
    pairs = zip(reference.steps, run.steps, strict=False)
    factors = (
        b.gradient_norm / a.gradient_norm for a, b in pairs if a.has_gradient and a.gradient_norm
    )
    if fails_only(checks, NUMBERS) and abs(next(factors, 0) - 1) <= tolerances.TURNED_NORM:
        miss = next(check for check in checks if not check.passed)
        raise AmplifiedRounding(
            f"has a {miss.name} that this precision moves by {format_error(miss.error)}"
        )
