"""`duplicate_data` and `missing_set_epoch`: the job trains on other samples than it means to."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

from ...probes.records import LoaderRecord, RankRecord
from ...reports.summary import Finding
from ...reports.units import format_ranks
from ..job import Job
from .wording import capitalised


def find(job: Job) -> Iterator[Finding]:
    if ranks := _ranks_with_the_same_samples(job):
        yield Finding(
            kind="duplicate_data",
            severity="error",
            ranks=ranks,
            message=(
                f"{capitalised(format_ranks(ranks))} train on the same samples in the same order, "
                "so they repeat each other's work."
            ),
            advice=(
                "Give the DataLoader a DistributedSampler, or split an IterableDataset by rank."
            ),
            evidence={"identical_ranks": len(ranks)},
        )
    epochs = {record.rank: _repeated_epochs(record) for record in job.records}
    if ranks := [rank for rank, repeats in epochs.items() if repeats]:
        yield Finding(
            kind="missing_set_epoch",
            severity="error",
            ranks=ranks,
            message="Every epoch has the same order, because the sampler's epoch is never changed.",
            advice="Call `sampler.set_epoch(epoch)` before each pass over the loader.",
            evidence={"identical_epochs": max(epochs.values())},
        )


def _ranks_with_the_same_samples(job: Job) -> list[int]:
    """Among DDP's replicas only: ranks that split one model between them must share samples."""
    alike: defaultdict[object, list[int]] = defaultdict(list)
    for record in job.records:
        model = record.model
        loaders = [loader for loader in record.loaders if loader.trains]
        if model and model.replicas and loaders:
            for signature in _signatures(max(loaders, key=lambda loader: loader.batches)):
                alike[model.replicas[0], signature].append(record.rank)
    return sorted({rank for ranks in alike.values() if len(ranks) > 1 for rank in ranks})


def _signatures(loader: LoaderRecord) -> Iterator[object]:
    # Only a tensor that changes from batch to batch says anything about the samples.
    columns = enumerate(zip(*loader.content_digests, strict=False))
    varying = [(index, column) for index, column in columns if len(set(column)) > 1]
    if varying:
        yield tuple(varying)
    # Each rank may have a dataset of its own, so equal indices are not enough. Random augmentation
    # changes the inputs, but leaves the labels equal.
    if loader.index_digests:
        yield from ((tuple(loader.index_digests), column) for column in varying)


def _repeated_epochs(record: RankRecord) -> int:
    """How many passes a training loader made, if it made several and all in one order."""
    passes = (loader.sampler_epochs for loader in record.loaders if loader.trains)
    return max(
        (len(each) for each in passes if each[1:] and all(a == b for a, b in pairwise(each))),
        default=0,
    )
