"""Made-up records of a DDP job, whose true costs are known."""

from autotune.advice import advise
from autotune.probes.records import (
    FULL_COLLECTION,
    GRADIENT_SYNC,
    LoaderRecord,
    MemoryRecord,
    ModelRecord,
    RankRecord,
    Span,
    Step,
)
from autotune.reports.summary import Environment

MIB = 1 << 20
GIB = 1 << 30
USUAL = {"data": 0.5, "forward": 30.0, "backward": 50.0, "optimizer": 8.0, "other": 0.5}
_LABELS = {"data": "0", "gc": FULL_COLLECTION}


def job(
    times=lambda rank, step: {},
    *,
    ranks=2,
    steps=20,
    transfer_ms=2.0,
    micro_batches=1,
    syncs=None,
    workers=0,
    batch=8,
    host_ms=None,
    memory=None,
):
    """`times` overrides `USUAL`, per step. With `host_ms`, the job is on GPUs, and those times are
    the device's: `host_ms` maps a phase to what the host spends in each of its spans.
    """
    syncs = micro_batches if syncs is None else syncs
    made = [
        [Step([], batch * micro_batches, micro_batches) for _ in range(steps)] for _ in range(ranks)
    ]
    clocks = [0.0] * ranks

    def add(rank, step, phase, ms, label="", group=""):
        own = Span(phase, ms, None, label or _LABELS.get(phase, ""), group)
        if host_ms is not None:
            own.host_ms, own.device_ms = host_ms.get(phase, 0.05), ms
        made[rank][step].spans.append(own)
        clocks[rank] += ms

    for step in range(steps):
        costs = [USUAL | times(rank, step) for rank in range(ranks)]
        for micro_batch in range(micro_batches):
            for rank in range(ranks):
                for phase in ("inference", "checkpoint", "gc"):
                    if micro_batch == 0 and costs[rank].get(phase):
                        add(rank, step, phase, costs[rank][phase])
                for phase in ("data", "other", "forward", "backward"):
                    add(rank, step, phase, costs[rank][phase] / micro_batches)
            if ranks > 1 and micro_batch >= micro_batches - syncs:
                end = max(clocks) + transfer_ms
                for rank in range(ranks):
                    add(rank, step, "comm", end - clocks[rank], GRADIENT_SYNC, "0")
        for rank in range(ranks):
            add(rank, step, "optimizer", costs[rank]["optimizer"])
    return [
        _record(rank, ranks, own, workers, batch, host_ms is not None, memory)
        for rank, own in enumerate(made)
    ]


def _record(rank, ranks, steps, workers, batch, on_gpu, memory):
    fetches = [span.ms for step in steps for span in step.spans if span.phase == "data"]
    loader = LoaderRecord(
        "Rows",
        batch_size=batch,
        batches_per_epoch=100_000,
        num_workers=workers,
        trains=True,
        batches=len(fetches),
        fetch_ms=sum(fetches),
        cpu_ms=0.02 * sum(fetches),
    )
    model = ModelRecord(
        parallelism="ddp" if ranks > 1 else "none",
        replicas=list(range(ranks)),
        gradient_sizes_bytes=[MIB // 4] * 4,
        parameter_dtype="float32",
        optimizers=["AdamW"],
    )
    return RankRecord(
        rank=rank,
        world_size=ranks,
        host="node",
        device=f"cuda:{rank}" if on_gpu else "cpu",
        cpus=8.0 * ranks,
        updates=len(steps) + 3,
        warmup_steps=3,
        steps=steps,
        groups={"0": list(range(ranks))},
        loaders=[loader],
        model=model,
        memory=memory and MemoryRecord(**memory),
    )


def summary_of(records, config=None):
    return advise(records, {}, Environment(config=config or {}))


def kinds(summary):
    return [finding.kind for finding in summary.findings]
