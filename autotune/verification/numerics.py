"""Compares gradients and weights: to rounding, within a bound, or against other random draws."""

import math
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ..reports.verification import Check
from ..reports.verification_outline import format_error
from . import tolerances
from .checkpoints import saved_state, weight_copies
from .runs import Run, Step, Tensors, distances, ratio, sizes, total
from .tolerances import DECISIVE, MARGIN, NEGLIGIBLE, PER_TENSOR

_SCALED = 0.2
_NO_GRADIENT = "has no update with a finite gradient other than zero"

Pick = Callable[[Run, Step], Tensors]


class Inconclusive(Exception):
    """The reference is too unsteady for any difference to show. The message follows "it"."""


class AmplifiedRounding(Inconclusive):
    """Rounding may be the cause, which a deep net amplifies."""


@dataclass
class _Reading:
    """One quantity at one update. The dictionaries are by tensor, and absolute."""

    step: Step
    expected: Tensors
    found: Tensors
    size: dict[str, float]
    error: dict[str, float]
    noise: dict[str, float]

    def relative(self, each: dict[str, float]) -> float:
        return ratio(total(each), total(self.size))


@dataclass
class Comparison:
    reference: Run
    # The reference again: nudged, or for `against_draws` with other draws.
    repeat: Run
    run: Run
    # A second repeat, nudged the other way: what rounding could flip flips in one of the two.
    mirrored: Run | None = None

    def to_rounding(self) -> list[Check]:
        checks = [self._first_weights(), self._close("gradient", _gradients)]
        if _clips_by_hand(self.reference):
            checks.append(self._close("unclipped gradient", lambda run, step: step.raw_gradients))
        checks.append(self._close("weight change", Run.movement))
        if any(total(sizes(step.buffers)) for step in self.reference.steps):
            checks.append(self._close("buffers", self._shared_buffers))
        state = saved_state(self.reference, self.repeat, self.run)
        return [*checks, *filter(None, [weight_copies(self.reference, self.run), state])]

    def within_bound(self) -> list[Check]:
        return [
            self._first_weights(),
            self._bounded("gradient", _gradients, tolerances.LOSSY_FIRST, tolerances.LOSSY_LATER),
            self._bounded("weight change", Run.movement, *[tolerances.LOSSY_MOVEMENT] * 2),
        ]

    def against_draws(self, slack: float) -> list[Check]:
        """`slack` is what the config's arithmetic may add."""
        checks = [self._scale(slack)]
        for name, pick in (("gradient", _gradients), ("weight change", Run.movement)):
            readings = list(self._readings(pick))
            error = total(each.relative(each.error) for each in readings) / len(readings) ** 0.5
            noise = total(each.relative(each.noise) for each in readings) / len(readings) ** 0.5
            allowed = slack + tolerances.DRAWS_MARGIN * noise
            detail = f"off by {format_error(error)}, and by {format_error(noise)} with other draws"
            if error > allowed:
                detail = f"the {name} is {detail}"
            checks.append(_check(name, error, allowed, noise, None, detail))
        return checks

    def _readings(self, pick: Pick) -> Iterator[_Reading]:
        runs = self.reference, self.run, self.repeat, *filter(None, [self.mirrored])
        for steps in zip(*(run.steps for run in runs), strict=False):
            # An update that the reference's own loss scaler skips has nothing to compare.
            if all(step.weights for step in steps) and steps[0].has_gradient:
                expected, found, *repeats = map(pick, runs, steps)
                if not math.isfinite(total(sizes(expected))):
                    continue
                noise: dict[str, float] = {}
                for again in repeats:
                    for tensor, gap in distances(again, expected).items():
                        noise[tensor] = max(gap, noise.get(tensor, 0.0))
                error = distances(found, expected)
                yield _Reading(steps[0], expected, found, sizes(expected), error, noise)

    def _shared_buffers(self, run: Run, step: Step) -> Tensors:
        shared = self.reference.steps[step.number - 1].buffers
        return {name: each for name, each in step.buffers.items() if name in shared}

    def _first_weights(self) -> Check:
        name, expected, found = (
            "first weights",
            self.reference.first_weights,
            self.run.first_weights,
        )
        if odd := sorted(expected.keys() ^ found.keys()):
            return Check(name=name, passed=False, detail=f"only one of the runs has `{odd[0]}`")
        size, noise = sizes(expected), distances(self.repeat.first_weights, expected)
        if ratio(total(noise), total(size)) > DECISIVE:
            raise Inconclusive("starts from other weights each time, even when it is seeded")
        base = tolerances.rounding(self.reference.arithmetic, first=True)
        for tensor, error in distances(found, expected).items():
            if not error <= base * size[tensor] + MARGIN * noise[tensor]:
                detail = f"`{tensor}` starts from other values"
                return Check(name=name, passed=False, detail=detail, tensor=tensor)
        return Check(name=name, passed=True, detail=f"the same in {len(size)} tensors")

    def _close(self, name: str, pick: Pick) -> Check:
        passed: list[Check] = []
        # Noise comes in bursts, so each floor is the highest so far.
        floor, floors = 0.0, dict[str, float]()
        for reading in self._readings(pick):
            first = reading.step.number == 1 and pick is not Run.movement
            stored = sizes(reading.step.weights) if pick is Run.movement else {}
            whole = total(reading.size)
            if not whole and not total(reading.error):
                continue  # As when a schedule starts at zero.
            floor = max(floor, reading.relative(reading.noise))
            rounding = tolerances.rounding(self.reference.arithmetic, first)
            allowed = rounding + MARGIN * floor
            if allowed > DECISIVE and pick is _gradients:
                # Only a match that needs no floor, or a gap beyond even this one, shows anything.
                if (error := reading.relative(reading.error)) <= rounding:
                    allowed = rounding
                elif passed:
                    break
                elif error <= allowed:
                    raise differs_from_repeat(floor)
            allowed += tolerances.STORAGE * reading.relative(stored) if whole else 0
            check = _judge(name, reading, allowed, floor)
            if not check.passed:
                return check
            for tensor, error in reading.error.items():
                size = reading.size.get(tensor, 0.0)
                floors[tensor] = max(floors.get(tensor, 0.0), reading.noise.get(tensor, 0.0))
                slack = tolerances.STORAGE * stored.get(tensor, 0.0)
                if pick is Run.movement:
                    slack += floor * min(whole, tolerances.FLIPPED_SIGN * size)
                else:
                    slack += NEGLIGIBLE * whole
                limit = min(PER_TENSOR * allowed, max(allowed, 0.5)) * size
                limit += 2 * MARGIN * floors[tensor] + slack
                if not error <= limit:
                    return _tensor_failed(name, reading, tensor, limit)
            passed.append(check)
        if not passed and pick is _gradients:
            raise Inconclusive(_NO_GRADIENT)
        return _worst(name, passed)

    def _bounded(self, name: str, pick: Pick, first: float, later: float) -> Check:
        passed: list[Check] = []
        for reading in self._readings(pick):
            if not total(reading.size) and not total(reading.error):
                continue
            if passed and self._skipped(reading.step.number):
                break  # From here on the runs are an update apart.
            noise = reading.relative(reading.noise)
            bound = later if passed else first
            if pick is not _gradients or MARGIN * noise <= DECISIVE:
                bound += noise
            elif not (error := reading.relative(reading.error)) <= bound:
                if passed:
                    break
                if error <= bound + MARGIN * noise:
                    raise differs_from_repeat(noise)
            check = _judge(name, reading, bound, noise)
            if not check.passed:
                return check
            # Only while both runs have the same weights, and where the tensor is more than noise.
            for tensor, size in reading.size.items() if pick is _gradients and not passed else ():
                steady = size > 100 * reading.noise[tensor] + NEGLIGIBLE * total(reading.size)
                if steady and reading.error[tensor] > tolerances.LOSSY_TENSOR * size:
                    return _tensor_failed(name, reading, tensor, tolerances.LOSSY_TENSOR * size)
            passed.append(check)
            if len(passed) == tolerances.LOSSY_UPDATES:
                break
        if not passed and pick is _gradients:
            raise Inconclusive(_NO_GRADIENT)
        return _worst(name, passed)

    def _skipped(self, update: int) -> bool:
        """Whether the config's loss scaling met an overflow, and left the weights alone."""
        before, step = self.run.steps[update - 2 : update]
        return not step.has_gradient and not total(distances(step.weights, before.weights))

    def _scale(self, slack: float) -> Check:
        """A gradient's direction is mostly chance, where its norm is not."""

        def logs(run: Run) -> list[float]:
            pairs = zip(self.reference.sketched, run.sketched, strict=False)
            return [
                math.log(ratio(ours.gradient_norm, theirs.gradient_norm) or math.inf)
                for theirs, ours in pairs
                if theirs.has_gradient and theirs.gradient_norm
            ]

        chance, found = logs(self.repeat), logs(self.run)
        if not chance or not found:
            raise Inconclusive(_NO_GRADIENT)
        noise = total(chance) / len(chance)
        allowed = max(slack, tolerances.SCALE_SLACK) + tolerances.SCALE_ERRORS * noise
        if allowed > tolerances.SCALE_DECISIVE:
            raise Inconclusive(
                f"changes its gradient's norm by {format_error(noise)} with other draws alone"
            )
        mean = statistics.fmean(found)
        detail = f"the gradient's norm is {math.exp(mean):.3g} times the reference's"
        return _check("gradient scale", abs(mean), allowed, noise, None, detail)


def differs_from_repeat(floor: float) -> AmplifiedRounding:
    return AmplifiedRounding(
        f"differs from its own repeat by {format_error(floor)}, even when it is seeded"
    )


def require_same_overflows(reference: Run, run: Run) -> None:
    """A GradScaler settles at the edge of fp16's range, and rounding may tip one run over it."""
    if not (reference.autocasts and "float16" in reference.arithmetic):
        return
    own, other = ([s.number for s in each.steps if s.has_gradient] for each in (reference, run))
    if own and other and abs(own[0] - other[0]) == 1:
        raise AmplifiedRounding("takes its first update at another loss scale")


def _gradients(run: Run, step: Step) -> Tensors:
    return step.gradients


def _clips_by_hand(run: Run) -> bool:
    """Whether the script shrinks its gradient after `backward`, by a factor that varies."""
    factors = [
        ratio(total(sizes(step.gradients)), total(sizes(step.raw_gradients)))
        for step in run.sketched
        if step.has_gradient
    ]
    # A loss scaler's factor varies too, but by powers of two.
    fractions = [math.log2(factor) % 1 for factor in factors if 0 < factor < math.inf]
    return any(1e-3 < abs(each - fractions[0]) < 1 - 1e-3 for each in fractions)


def _worst(name: str, passed: list[Check]) -> Check:
    if not passed:
        return Check(name=name, passed=True, detail="none in either run")
    worst = max(passed, key=lambda check: ratio(check.error or 0, check.tolerance or 0))
    worst.through = passed[-1].update
    return worst


def _judge(name: str, reading: _Reading, allowed: float, noise: float) -> Check:
    error = reading.relative(reading.error)
    detail = f"off by {format_error(error)}, where {format_error(allowed)} is allowed"
    worst = factor = None
    if error > allowed:
        worst = max(reading.error, key=reading.error.__getitem__)
        scale = ratio(total(sizes(reading.found)), total(reading.size))
        scaled = {tensor: each * scale for tensor, each in reading.expected.items()}
        if not math.isfinite(total(reading.error)):
            detail = "not finite"
        elif not scale:
            detail = "zero"
        elif total(distances(reading.found, scaled)) < _SCALED * total(reading.error):
            detail, factor = f"{scale:.4g} times the reference's", scale
        else:
            detail += f", most of all in `{worst}`"
        detail = f"the {name} {'are' if name.endswith('s') else 'is'} {detail}"
    check = _check(name, error, allowed, noise, reading.step.number, detail)
    check.tensor, check.factor = worst, factor
    return check


def _tensor_failed(name: str, reading: _Reading, tensor: str, limit: float) -> Check:
    size = reading.size.get(tensor, 0.0)
    error, allowed = ratio(reading.error[tensor], size), ratio(limit, size)
    subject = f"`{tensor}`" if name == "buffers" else f"the {name} of `{tensor}`"
    detail = f"{subject} is off by {format_error(error)}, where {format_error(allowed)} is allowed"
    if not size:
        detail = f"{subject} is not zero, as it is in the reference"
    noise = ratio(reading.noise.get(tensor, 0.0), size)
    check = _check(name, error, allowed, noise, reading.step.number, detail)
    check.passed, check.tensor = False, tensor
    return check


def _check(
    name: str, error: float, allowed: float, noise: float, update: int | None, detail: str
) -> Check:
    def finite(value: float) -> float | None:
        return value if math.isfinite(value) else None

    return Check(
        name=name,
        passed=error <= allowed and math.isfinite(error),
        detail=detail,
        update=update,
        error=finite(error),
        tolerance=finite(allowed),
        noise=finite(noise),
    )
