"""Works out how many samples went into each step. Importable without torch."""

from collections.abc import Sequence
from itertools import accumulate, islice, pairwise


def samples_used(fetched: Sequence[Sequence[int]], passes: Sequence[int]) -> list[int]:
    """For each step, given the sizes of the batches that a loader fed it and its backward passes.

    A loader that reads ahead hands out a batch a step early, and none in an epoch's last step. It
    shows by leading the backward passes from the start, and never by more than it did then.
    """
    leads = list(
        accumulate(len(sizes) - count for sizes, count in zip(fetched, passes, strict=True))
    )
    falls_back = any(after < before for before, after in pairwise(leads))
    if falls_back and min(leads) >= 0 and max(leads) == leads[0]:
        in_order = (size for sizes in fetched for size in sizes)
        return [sum(islice(in_order, count)) for count in passes]
    return [sum(sizes) for sizes in fetched]
