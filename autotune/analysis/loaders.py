"""What each loader costs, and what more workers would do about it."""

import math
import statistics
from collections import Counter, defaultdict
from dataclasses import dataclass

from ..probes.records import LoaderRecord, RankRecord
from ..reports.summary import Loader
from .job import Job
from .replay import without

# Workers that only just keep up would stall the step at every hiccup.
_HEADROOM = 1.25
_MAX_WORKERS = 16
_STARVED = 0.25
# Below this share of a step, workers are idle at times, so their pace cannot be seen.
_SATURATED = 0.05
# To pickle a batch, pass its shared memory and wake the next worker; to fork one worker.
_HANDOVER_MS = 1.0
_WORKER_START_MS = 10.0


@dataclass
class Load:
    """One training loader on one rank. Times are per step, as one process would take them."""

    record: RankRecord
    loader: LoaderRecord
    batches: float
    stall_ms: float
    # Unknown where workers keep ahead of the training.
    load_ms: float | None
    cpu_ms: float | None
    # The part of `load_ms` in which loading was ready to run, and had no core.
    core_wait_ms: float = 0.0
    # How many passes over it began in the timed steps.
    restarts: int = 0

    @property
    def cpu_share(self) -> float | None:
        if self.cpu_ms is None or not self.load_ms:
            return None
        return min(1.0, (self.cpu_ms + self.core_wait_ms) / self.load_ms)


def loads_of(job: Job, record: RankRecord) -> list[Load]:
    stalls: Counter[str] = Counter()
    for row in job.rows:
        for piece in row.pieces[record.rank]:
            if piece.phase == "data":
                stalls[piece.label] += piece.ms / len(job.rows)  # type: ignore[assignment]
    restarts = Counter(index for step in record.steps for index in step.restarts)
    loads = []
    for index, loader in enumerate(record.loaders):
        steps, stall_ms = len(record.steps), float(stalls[str(index)])
        load_ms: float | None = loader.fetch_ms / steps
        if loader.num_workers:
            saturated = job.share(stall_ms - _HANDOVER_MS * loader.batches / steps) >= _SATURATED
            load_ms = loader.num_workers * job.step_ms if saturated else None
        cpu_ms = None if loader.cpu_ms is None else loader.cpu_ms / steps
        wait_ms = (loader.core_wait_ms or 0) / steps
        if not loader.num_workers and record.cores and record.cores.running_ms:
            wait_ms = (cpu_ms or 0) * record.cores.waiting_ms / record.cores.running_ms
        batches = loader.batches / steps
        loads.append(
            Load(record, loader, batches, stall_ms, load_ms, cpu_ms, wait_ms, restarts[index])
        )
    return loads


def describe_loaders(job: Job, record: RankRecord) -> list[Loader]:
    return [
        Loader(
            dataset=load.loader.dataset,
            trains=load.loader.trains,
            iterable=load.loader.iterable,
            batch_size=load.loader.batch_size,
            batches_per_epoch=load.loader.batches_per_epoch,
            num_workers=load.loader.num_workers,
            prefetch_factor=load.loader.prefetch_factor,
            persistent_workers=load.loader.persistent_workers,
            pin_memory=load.loader.pin_memory,
            on_device=load.loader.on_device,
            own_iterator=load.loader.own_iterator,
            stateful=load.loader.stateful,
            stall_ms=load.stall_ms,
            batch_ms=load.load_ms / load.batches if load.load_ms and load.batches else None,
            cpu_share=load.cpu_share,
            workers_needed=workers_needed(job, load),
        )
        for load in loads_of(job, record)
    ]


def training_loads(job: Job) -> list[Load]:
    return [load for record in job.records for load in loads_of(job, record) if load.loader.trains]


def handover_ms(job: Job) -> float:
    """What it takes to receive a step's batches from workers, however far ahead those are."""
    batches = (load.batches for load in training_loads(job) if load.loader.num_workers)
    return _HANDOVER_MS * max(batches, default=0)


def workers_needed(job: Job, load: Load) -> int | None:
    """Enough to feed this rank's compute even if nothing else held it up."""
    if not (load.loader.trains and load.load_ms):
        return None
    budget = job.budgets[load.record.rank]
    compute_ms = budget["forward"] + budget["backward"] + budget["optimizer"] + budget["other"]
    needed = math.ceil(_HEADROOM * load.load_ms / max(compute_ms, 1e-3))
    if load.cpu_share and load.record.cpus:
        ranks_here = sum(record.host == load.record.host for record in job.records)
        needed = min(needed, math.ceil(load.record.cpus / ranks_here / load.cpu_share))
    # A worker loads whole batches.
    needed = min(needed, load.loader.batches_per_epoch or needed)
    return min(needed, max(_MAX_WORKERS, load.loader.num_workers))


def step_ms_with_workers(job: Job, workers: int) -> float:
    """The slowest of three: the training itself, the workers, and the cores that both share."""
    loads = training_loads(job)
    added = [load for load in loads if not load.loader.num_workers]
    training_ms = job.predict(without("data"))
    training_ms += _HANDOVER_MS * max((load.batches for load in added), default=0)
    workers_ms = max(((load.load_ms or 0) / workers for load in loads), default=0)
    restart_ms = max(
        (
            ((load.load_ms or 0) + _WORKER_START_MS * workers * load.batches) / batches
            for load in added
            if (batches := load.loader.batches_per_epoch)
        ),
        default=0,
    )
    return max(training_ms, workers_ms, _cores_ms(job, loads, training_ms)) + restart_ms


def _cores_ms(job: Job, loads: list[Load], training_ms: float) -> float:
    busy_ms: defaultdict[str, float] = defaultdict(float)
    loading_in_rank: defaultdict[int, float] = defaultdict(float)
    for load in loads:
        busy_ms[load.record.host] += (load.cpu_ms or 0) + _HANDOVER_MS * load.batches
        if not load.loader.num_workers:
            loading_in_rank[load.record.rank] += load.cpu_ms or 0
    for record in job.records:
        own_ms = (record.cpu_ms or 0) / len(record.steps) - loading_in_rank[record.rank]
        # A rank that spins while it waits will spin for less time.
        busy_ms[record.host] += min(max(own_ms, 0), training_ms * (record.threads or 1))
    cores = {record.host: record.cpus for record in job.records if record.cpus}
    free_ms = max((busy_ms[host] / count for host, count in cores.items()), default=0)
    # Loading that waits for a core already gets all that its node has to give.
    starved = any(
        load.core_wait_ms > _STARVED * (load.load_ms or math.inf) for load in stalling(loads)
    )
    return max(free_ms, job.step_ms * starved)


def stalling(loads: list[Load]) -> list[Load]:
    """Those that hold the step up. What limits the others does not matter."""
    longest_ms = max((load.stall_ms for load in loads), default=0)
    return [load for load in loads if load.stall_ms >= longest_ms / 2]


def cpu_share(loads: list[Load]) -> float | None:
    shares = [load.cpu_share for load in loads if load.cpu_share is not None]
    return statistics.fmean(shares) if shares else None
