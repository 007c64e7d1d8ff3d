"""`duplicate_data` and `missing_set_epoch`: the job trains on other samples than it means to."""

from collections import defaultdict
from collections.abc import Iterator

from ...probes.records import LoaderRecord, RankRecord
from ...reports.summary import Finding
from ...reports.units import format_ranks
from ..job import Job
from .sampler_edits import epoch_edit, sampling_of, sharding_edit
from .wording import capitalised


def find(job: Job) -> Iterator[Finding]:
    records = {record.rank: record for record in job.records}
    if ranks := _ranks_with_the_same_samples(job):
        record = records[ranks[-1]]
        assert record.model
        sampling = sampling_of(record, _main_loader(record))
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
            edit=sharding_edit(sampling, record.model.replicas, record.world_size),
            evidence={"identical_ranks": len(ranks)},
        )
    stuck = {rank: loader for rank, record in records.items() if (loader := _stuck_loader(record))}
    if ranks := list(stuck):
        yield Finding(
            kind="missing_set_epoch",
            severity="error",
            ranks=ranks,
            message="Every epoch has the same order, because the sampler's epoch is never changed.",
            advice="Call `sampler.set_epoch(epoch)` before each pass over the loader.",
            edit=epoch_edit(sampling_of(records[ranks[0]], stuck[ranks[0]])),
            evidence={"identical_epochs": max(len(each.sampler_epochs) for each in stuck.values())},
        )


def _ranks_with_the_same_samples(job: Job) -> list[int]:
    """Among DDP's replicas only: ranks that split one model between them must share samples."""
    alike: defaultdict[object, list[int]] = defaultdict(list)
    for record in job.records:
        model = record.model
        if model and model.replicas and any(loader.trains for loader in record.loaders):
            for signature in _signatures(_main_loader(record)):
                alike[model.replicas[0], signature].append(record.rank)
    return sorted({rank for ranks in alike.values() if len(ranks) > 1 for rank in ranks})


def _main_loader(record: RankRecord) -> LoaderRecord:
    return max((each for each in record.loaders if each.trains), key=lambda each: each.batches)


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


def _stuck_loader(record: RankRecord) -> LoaderRecord | None:
    """A training loader that made several passes, and all in one order."""
    stuck = (
        loader
        for loader in record.loaders
        if loader.trains and loader.sampler_epochs[1:] and len(set(loader.sampler_epochs)) == 1
    )
    return max(stuck, key=lambda loader: len(loader.sampler_epochs), default=None)
