"""Whether a stream with other workers still gives each epoch the same samples."""

from collections import Counter
from collections.abc import Hashable, Sequence

from ..probes.fingerprint.format import Epoch
from ..reports.units import format_count
from ..reports.verification import Check
from .runs import Run

NAME = "epoch"
# How long, and for how many samples a rank, the reference's stream is read.
SECONDS, SAMPLES = 120.0, 500_000
# Two parts of one epoch need not hold equally many samples that are alike by nature.
_CHANCE_DUPLICATES = 0.01
# A field is taken for a sample's name if this share of its values is distinct.
_NAMING = 0.9


def workers(run: Run) -> list[int]:
    return [stream.workers for streams in run.streams for stream in streams]


def reorders(reference: Run, run: Run) -> bool:
    """One worker keeps the order. But what a stream notes in itself then stays in that worker."""
    streams = (stream for rank in reference.streams for stream in rank)
    return any(
        count != stream.workers and (max(count, stream.workers) > 1 or stream.keeps_state)
        for stream, count in zip(streams, workers(run), strict=False)
    )


def epochs(run: Run) -> list[Epoch]:
    return [stream.epoch for streams in run.streams for stream in streams if stream.epoch]


def samples_to_read(reference: Run) -> int:
    """Enough of the config's epoch to see whether it is longer or shorter."""
    most = max(len(epoch.samples) for epoch in epochs(reference))
    return 2 * most if was_read_whole(reference) else most


def was_read_whole(run: Run) -> bool:
    return all(epoch.ended for epoch in epochs(run))


def same_epoch(reference: Run, run: Run) -> Check:
    theirs, ours = epochs(reference), epochs(run)
    whole = was_read_whole(reference) and was_read_whole(run)
    if not whole:
        # Equally many from each rank, so that their duplicates compare.
        counts = [min(len(a.samples), len(b.samples)) for a, b in zip(theirs, ours, strict=False)]
    else:
        counts = [SAMPLES * 4] * len(theirs)
    expected, found = (
        [
            tuple(s)
            for epoch, count in zip(each, counts, strict=False)
            for s in epoch.samples[:count]
        ]
        for each in (theirs, ours)
    )
    fault = (
        _duplicates(expected, found, 0 if whole else _CHANCE_DUPLICATES)
        or _other_length(reference, run)
        or (whole and _missing(expected, found))
        or (whole and _uneven(reference, run))
        or _frozen(theirs, ours)
    )
    if fault:
        return Check(name=NAME, passed=False, detail=fault)
    if not whole:
        detail = (
            f"no sample comes twice among the first {len(found)}, but an epoch is too long to "
            "read, so a loss later in it would not show"
        )
        return Check(name=NAME, passed=True, detail=detail)
    detail = f"an epoch has the same {format_count(len(found), 'sample')}"
    if Counter(expected) != Counter(found):
        detail += " (known by a field that is not drawn at random)"
    batches = [sum(epoch.batches for epoch in each) for each in (ours, theirs)]
    if batches[0] != batches[1]:
        detail += ", in {} batches where the reference has {}".format(*batches)
    return Check(name=NAME, passed=True, detail=detail)


def _duplicates(
    expected: Sequence[tuple[int, ...]], found: Sequence[tuple[int, ...]], slack: float
) -> str | None:
    def repeats(values: Sequence[Hashable]) -> int:
        return len(values) - len(set(values))

    # Augmentation makes a duplicate look new, but leaves its key or its text alone.
    names = [
        (theirs, ours)
        for theirs, ours in _fields(expected, found)
        if len(set(theirs)) >= _NAMING * len(theirs)
    ]
    for theirs, ours in [(expected, found), *names]:
        if repeats(ours) > (2 if slack else 1) * repeats(theirs) + slack * len(ours):
            return f"{repeats(ours) - repeats(theirs)} of {len(ours)} samples are duplicates"
    return None


def _other_length(reference: Run, run: Run) -> str | None:
    expected, found = (
        sum(len(epoch.samples) for epoch in epochs(each)) for each in (reference, run)
    )
    shorter, longer = found < expected and was_read_whole(run), found > expected
    if not (shorter or (longer and was_read_whole(reference))):
        return None
    ours, theirs = ("" if was_read_whole(each) else "at least " for each in (run, reference))
    return f"an epoch has {ours}{found} samples, where the reference's has {theirs}{expected}"


def _missing(expected: Sequence[tuple[int, ...]], found: Sequence[tuple[int, ...]]) -> str | None:
    missing = (Counter(expected) - Counter(found)).total()
    # Under augmentation, a field that it leaves alone must do.
    steady = (Counter(a) == Counter(b) for a, b in _fields(expected, found) if len(set(a)) > 1)
    if not missing or any(steady):
        return None
    return f"{missing} of the {len(expected)} samples of an epoch are missing"


def _uneven(reference: Run, run: Run) -> str | None:
    expected, found = (
        {sum(stream.epoch.batches for stream in rank if stream.epoch) for rank in each.streams}
        - {0}
        for each in (reference, run)
    )
    if len(found) > 1 and len(expected) == 1:
        return f"ranks get {min(found)} to {max(found)} batches an epoch, so they would hang"
    return None


def _frozen(theirs: list[Epoch], ours: list[Epoch]) -> str | None:
    if any(now.repeats and not before.repeats for before, now in zip(theirs, ours, strict=False)):
        return "the second epoch repeats the order of the first, and the reference's does not"
    return None


def _fields(
    expected: Sequence[tuple[int, ...]], found: Sequence[tuple[int, ...]]
) -> list[tuple[Sequence[Hashable], Sequence[Hashable]]]:
    columns = (zip(*samples, strict=False) for samples in (expected, found))
    return list(zip(*columns, strict=False))
