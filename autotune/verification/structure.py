"""The checks that no class of config may bend: updates, samples, schedule and ranks."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator

from ..probes.fingerprint.format import Sample
from ..reports.units import format_count
from ..reports.verification import Check
from .runs import Run, Step
from .tolerances import MARGIN, REPLICAS, SETTINGS


def updates(reference: Run, run: Run, any_ranks: bool = False) -> Check:
    def told(each: Run) -> str:
        least, most = min(each.update_counts), max(each.update_counts)
        count = format_count(most, "update") if least == most else f"{least} to {most} updates"
        return f"ends after {count}" if each.ended else f"goes on after {count}"

    def counts(each: Run) -> object:
        return set(each.update_counts) if any_ranks else each.update_counts

    if run.world_size != reference.world_size and not any_ranks:
        detail = f"{run.world_size} ranks train, where the reference has {reference.world_size}"
    elif (counts(run), run.ended) != (counts(reference), reference.ended):
        detail = f"the script {told(run)}, where the reference {told(reference)}"
    else:
        return Check(name="updates", passed=True, detail=f"the script {told(run)} in both runs")
    return Check(name="updates", passed=False, detail=detail)


def global_batch(reference: Run, run: Run) -> Check | None:
    seen = []
    for theirs, ours in _pairs(reference, run):
        counts = [(len(ours.fetched), len(theirs.fetched)), (len(ours.inputs), len(theirs.inputs))]
        counts = [pair for pair in counts if any(pair)]
        # A loader may be read ahead, and a model called twice: one count that agrees will do.
        if agreed := [count for count, expected in counts if count == expected]:
            seen.append(min(agreed))
        elif counts:
            detail = "the global batch is {}, where the reference has {}".format(*counts[0])
            return Check(name="global batch", passed=False, detail=detail, update=ours.number)
    if not seen:
        return None
    span = f"{min(seen)} to {max(seen)}" if min(seen) < max(seen) else str(seen[0])
    return Check(name="global batch", passed=True, detail=f"{span} samples an update in both runs")


def samples(reference: Run, run: Run) -> Check | None:
    """The same multiset in each update, whichever rank and micro-batch each sample fell to."""
    # What each run has fetched so far that the other has not.
    ahead: list[Sample] = []
    behind: list[Sample] = []
    fetched = inputs = 0
    for theirs, ours in _pairs(reference, run):
        ahead, behind = unmatched(ahead + ours.fetched, behind + theirs.fetched)
        extra, missing = unmatched(ours.inputs, theirs.inputs)
        same_inputs = bool(ours.inputs) and not extra and not missing
        if ours.fetched or theirs.fetched:
            read_ahead = not (ahead and behind) and len(ours.inputs) == len(theirs.inputs) > 0
            same = same_inputs or read_ahead or not (ahead or behind)
            missing, expected = behind, theirs.fetched
        else:
            same, expected = not extra and not missing, theirs.inputs
        if not same:
            detail = _other_samples(ours, theirs, min(len(missing), len(expected)), len(expected))
            return Check(name="samples", passed=False, detail=detail, update=ours.number)
        fetched, inputs = fetched + len(theirs.fetched), inputs + len(theirs.inputs)
    # A loader may be read ahead, and a model called twice.
    count = min(filter(None, (fetched, inputs)), default=0)
    detail = f"the same in each update, {count} in all"
    return Check(name="samples", passed=True, detail=detail) if count else None


def _other_samples(ours: Step, theirs: Step, missing: int, expected: int) -> str:
    def repeats(step: Step) -> int:
        counts = Counter(sample[0] for sample in step.fetched or step.inputs)
        return counts.total() - len(counts)

    detail = f"{missing} of the reference's {expected} samples are missing"
    if not missing:
        detail = "there are samples that the reference does not use"
    if repeats(ours) > repeats(theirs):
        detail += f", and {repeats(ours) - repeats(theirs)} are duplicates"
    return detail


def unmatched(ours: list[Sample], theirs: list[Sample]) -> tuple[list[Sample], list[Sample]]:
    """What is left of each after pairing equal samples, and then those equal but for padding."""
    for mine, other in ((0, 0), (1, 0), (0, 1), (2, 0), (0, 2), (3, 3), (4, 4)):
        waiting = defaultdict(list)
        for sample in theirs:
            waiting[sample[min(other, len(sample) - 1)]].append(sample)
        left = []
        for sample in ours:
            if partners := waiting.get(sample[min(mine, len(sample) - 1)]):
                partners.pop()
            else:
                left.append(sample)
        ours, theirs = left, [sample for rest in waiting.values() for sample in rest]
    return ours, theirs


def settings(reference: Run, repeat: Run, run: Run) -> Check:
    name = "learning rate"
    for theirs, again, ours in zip(reference.steps, repeat.steps, run.steps, strict=False):
        for key in sorted({"lr"} | (theirs.settings.keys() & ours.settings.keys())):
            expected, found = theirs.settings.get(key, []), ours.settings.get(key, [])
            # Some optimizers work these out from the gradients.
            noise = _gap(expected, again.settings.get(key, []))
            if _gap(expected, found) > SETTINGS + MARGIN * noise:
                what = "the learning rate" if key == "lr" else f"the optimizer's {key}"
                detail = f"{what} is {_listed(found)}, where the reference has {_listed(expected)}"
                return Check(name=name, passed=False, detail=detail, update=ours.number)
    return Check(name=name, passed=True, detail="the same, as are the optimizer's other settings")


def _gap(ours: list[float], theirs: list[float]) -> float:
    """How far, relatively, a value of either list is from the nearest in the other."""
    gaps = [
        min((abs(a - b) / max(abs(a), abs(b)) if a != b else 0.0 for b in others), default=math.inf)
        for values, others in ((ours, theirs), (theirs, ours))
        for a in values
    ]
    return max(gaps, default=0.0)


def _listed(values: list[float]) -> str:
    return " and ".join(f"{value:.7g}" for value in values[:4]) or "not set"


def dropout(reference: Run, run: Run) -> Check | None:
    """With dropout turned off, no gradient can show that its rate has changed."""
    theirs, ours = reference.dropout, run.dropout
    if theirs is None or ours is None or not (theirs or ours):
        return None
    if ours == theirs:
        return Check(name="dropout", passed=True, detail=f"{_listed(ours)} in both runs")
    detail = f"dropout is {_listed(ours)}, where the reference's is {_listed(theirs)}"
    return Check(name="dropout", passed=False, detail=detail)


def loss(reference: Run, run: Run) -> Check:
    for theirs, ours in _pairs(reference, run):
        if theirs.finite_loss and not ours.finite_loss:
            detail = "the loss is not finite"
            return Check(name="loss", passed=False, detail=detail, update=ours.number)
    always = all(step.finite_loss for step in run.steps)
    detail = "finite" if always else "finite wherever the reference's is"
    return Check(name="loss", passed=True, detail=detail)


def ranks_agree(reference: Run, run: Run) -> Check | None:
    if run.world_size == 1:
        return None
    # As in a script that splits its model by hand, or that never synchronises it.
    own = {n for step in reference.steps for n, gap in step.disagreement.items() if gap > REPLICAS}
    for step in run.steps:
        for name, gap in step.disagreement.items():
            if gap > REPLICAS and name not in own:
                detail = f"the ranks hold different values of `{name}`"
                return Check(
                    name="ranks", passed=False, detail=detail, update=step.number, tensor=name
                )
    but = f", but for {format_count(len(own), 'tensor')} that the reference's do not share"
    return Check(name="ranks", passed=True, detail=f"all hold the same weights{but if own else ''}")


def _pairs(reference: Run, run: Run) -> Iterator[tuple[Step, Step]]:
    return zip(reference.steps, run.steps, strict=False)
