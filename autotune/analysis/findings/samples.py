"""`duplicate_data`, `missing_set_epoch` and `unsynced_ranks`: another model is being trained."""

from collections.abc import Iterator

from ...probes.records import LoaderRecord, RankRecord
from ...reports.summary import Finding
from ...reports.units import format_ranks
from ..job import Job
from ..shared_batches import (
    load_the_same,
    main_loader,
    sampling_of,
    sharing_samples,
    slice_each_batch,
)
from .sampler_edits import epoch_edit, sharding_edit
from .wording import capitalised

# Collectives with less than this share of the gradients' bytes carry only metrics.
_METRICS = 0.05


def find(job: Job) -> Iterator[Finding]:
    records = {record.rank: record for record in job.records}
    if ranks := _ranks_with_the_same_samples(job):
        record = records[ranks[-1]]
        assert record.model
        sampling = sampling_of(record, main_loader(record))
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
    if _never_syncs(job):
        shares_out = _shares_out(job)
        data = "share out the data" if shares_out else "all read the whole dataset"
        sampler = "" if shares_out else " Give the DataLoader a DistributedSampler."
        yield Finding(
            kind="unsynced_ranks",
            severity="error",
            ranks=job.ranks,
            message=(
                f"The ranks {data} and exchange no gradients, so each trains a model of its own."
            ),
            where=[line.where for line in [job.lines.costliest("forward")] if line],
            advice=(
                "Wrap the model in DistributedDataParallel, and call the wrapper, not its "
                f"`.module`.{sampler} If the script averages the weights now and then, or trains "
                "an ensemble, this is as intended."
            ),
            edit="model = torch.nn.parallel.DistributedDataParallel(model)",
            evidence={"updates_seen": job.records[0].warmup_steps + len(job.all_rows)},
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


def _never_syncs(job: Job) -> bool:
    records, model = job.records, job.model
    digests = [record.weights_digest for record in records]
    if not model or len(records) < 2 or None in digests or job.gradient_syncs:
        return False
    # Equal weights from other samples show a sync that we do not see.
    if len(set(digests)) == 1 and not load_the_same(records):
        return False
    alike = all(
        r.model and r.model.gradient_sizes_bytes == model.gradient_sizes_bytes for r in records
    )
    if not alike or model.parallelism not in ("none", "ddp") or not records[0].sampled.steps:
        return False
    sent = sum(each.bytes for each in records[0].sampled.lines if each.label != "ddp_buffers")
    if _shares_out(job):
        return sent < _METRICS * sum(model.gradient_sizes_bytes)
    # Ranks that split one model between them read the same data too, and may send little, in ways
    # that only a trace shows.
    traced = (each.name for own in job.collectives.values() for each in own)
    return bool(job.traces) and not sent and all(name == "barrier" for name in traced)


def _shares_out(job: Job) -> bool:
    return any(each.kind == "distributed" or each.knows_rank for each in job.records[0].sampling)


def _ranks_with_the_same_samples(job: Job) -> list[int]:
    """Among DDP's replicas only: ranks that split one model between them must share samples."""
    groups = sharing_samples(each for each in job.records if each.model and each.model.replicas)
    return sorted({each.rank for group in groups if not slice_each_batch(group) for each in group})


def _stuck_loader(record: RankRecord) -> LoaderRecord | None:
    """A training loader that made several passes, and all in one order."""
    stuck = (
        loader
        for loader in record.loaders
        if loader.trains and loader.sampler_epochs[1:] and len(set(loader.sampler_epochs)) == 1
    )
    return max(stuck, key=lambda loader: len(loader.sampler_epochs), default=None)
