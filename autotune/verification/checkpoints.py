"""Whether a config's checkpoints hold what the reference's do."""

from collections.abc import Iterator

from ..reports.units import format_count
from ..reports.verification import Check
from ..reports.verification_outline import format_error
from .runs import Checkpoint, Run, distances, ratio, sizes, total
from .tolerances import MARGIN, NEGLIGIBLE, REPLICAS, SAVED

_NAME = "checkpoints"


def saves(reference: Run, repeat: Run, run: Run) -> Check | None:
    # A script that saves by the clock does so at other updates in every run.
    usual = reference.checkpoints.keys() & repeat.checkpoints.keys()
    for key in sorted(usual):
        rank, update, _ = key
        if key not in run.checkpoints:
            detail = f"rank {rank} does not save, as it does in the reference"
            return Check(name=_NAME, passed=False, detail=detail, update=update)
        for path, fault in _faults(reference, run, key):
            detail = f"in a checkpoint `{path}` is {fault}"
            return Check(name=_NAME, passed=False, detail=detail, update=update, tensor=path)
    count = format_count(len(usual), "save")
    detail = f"the same tensors and shapes, and the current weights, in {count}"
    return Check(name=_NAME, passed=True, detail=detail) if usual else None


def saved_state(reference: Run, repeat: Run, run: Run) -> Check | None:
    """The values of all that is saved, the optimizer's state too, for runs that should match."""
    name, count = "saved state", 0
    for key in sorted(
        reference.checkpoints.keys() & repeat.checkpoints.keys() & run.checkpoints.keys()
    ):
        theirs, again, ours = (each.checkpoints[key] for each in (reference, repeat, run))
        size, noise = sizes(theirs.values), distances(again.values, theirs.values)
        negligible = NEGLIGIBLE * total(size)
        for path, error in distances(ours.values, theirs.values).items():
            # A single number is likely to be a log entry, such as one micro-batch's loss.
            if path not in ours.values or path not in size or theirs.shapes[path] == "[]":
                continue
            count += 1
            if error > SAVED * size[path] + 2 * MARGIN * noise[path] + negligible:
                gap = format_error(ratio(error, size[path]))
                detail = f"in a checkpoint `{path}` is off by {gap}"
                return Check(
                    name=name, passed=False, detail=detail, update=theirs.update, tensor=path
                )
    detail = f"close to the reference's in {format_count(count, 'tensor')}"
    return Check(name=name, passed=True, detail=detail) if count else None


def weight_copies(reference: Run, run: Run) -> Check | None:
    """An EMA follows its weights at one pace, even where other random draws move those."""
    checks = [_same_pace(reference.copies_pace, run.copies_pace, len(run.steps))]
    # What only lies near the weights may be a snapshot for a log, which may come or go.
    if reference.near_copies_pace and run.near_copies_pace:
        checks.append(_same_pace(reference.near_copies_pace, run.near_copies_pace, len(run.steps)))
    return min(filter(None, checks), key=lambda check: check.passed, default=None)


def _same_pace(theirs: float | None, ours: float | None, update: int) -> Check | None:
    name = "weight copies"
    if theirs is None or ours is None or not (theirs or ours):
        return None
    if abs(ours - theirs) <= SAVED * theirs:
        return Check(name=name, passed=True, detail="follow the weights as the reference's do")
    subject = "copy of the weights, such as an EMA,"
    if theirs and ours:
        detail = f"a {subject} follows them {ours / theirs:.2g} times as fast as the reference's"
    else:
        detail = f"a {subject} follows them in only one of the runs"
    return Check(name=name, passed=False, detail=detail, update=update)


def _faults(reference: Run, run: Run, key: tuple[int, int, int]) -> Iterator[tuple[str, str]]:
    theirs, ours = reference.checkpoints[key], run.checkpoints[key]
    for path, shape in theirs.shapes.items():
        if (found := ours.shapes.get(path, "missing")) != shape:
            yield path, f"{found}, where the reference has {shape}"
    if ours.update > min(len(run.steps), len(reference.steps)):
        return
    # Each run is held to its own weights, so this is as strict for a lossy config.
    current = run.steps[ours.update - 1].weights
    for path, names in _saved_weights(reference, theirs).items():
        if path in ours.values and (held := [current[n] for n in names if n in current]):
            gap = min(total(distances({path: ours.values[path]}, {path: each})) for each in held)
            if not gap <= REPLICAS * total(held[0]):
                yield path, "not the weight that the run has then"


def _saved_weights(run: Run, checkpoint: Checkpoint) -> dict[str, list[str]]:
    """For each saved tensor that is a copy of a weight, the weights that have its values."""
    names: dict[bytes, list[str]] = {}
    for name, each in run.steps[checkpoint.update - 1].weights.items():
        # Rounded, since the mean of three equal replicas may differ from each in its last bit.
        if each.any():
            names.setdefault(each.astype("float32").tobytes(), []).append(name)
    found = {path: each.astype("float32").tobytes() for path, each in checkpoint.values.items()}
    return {path: names[digest] for path, digest in found.items() if digest in names}
