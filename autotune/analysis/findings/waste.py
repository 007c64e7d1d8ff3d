"""`padding_waste`, `wasted_backward` and `dense_gradient`: compute whose result is not needed."""

from collections.abc import Iterator

from ...reports.summary import Finding, Kind, Part
from ..job import Job
from .wording import of_a_step

# Batches of ordinary text, each padded to its longest, lie below this.
_MUCH_PADDING = 0.45
_WORTH_REPORTING = 0.15
_FEW_ROWS = 0.1


def find(job: Job) -> Iterator[Finding]:
    for finding in (_padding(job), _backward(job), _dense_gradient(job)):
        if finding and job.share(finding.cost_ms or 0) >= _WORTH_REPORTING:
            yield finding


def _padding(job: Job) -> Finding | None:
    counts = [record.sampled.tokens for record in job.records if record.sampled.tokens]
    if not (counts and all(each.costs_compute for each in counts)):
        return None
    padded = sum(each.padded for each in counts)
    share = 1 - sum(each.real for each in counts) / padded
    beyond_longest = 1 - sum(each.to_longest for each in counts) / padded
    if share < _MUCH_PADDING:
        return None
    cost_ms = share * _computing_ms(job, job.typical("forward") + job.typical("backward"))
    advice = (
        "Put sequences of like length into one batch, or pack several into each row. Either "
        "changes which samples share a batch."
    )
    if beyond_longest >= share / 2:
        advice = (
            f"Pad each batch only to its longest sequence, which saves {beyond_longest:.0%} of "
            "the tokens."
        )
    message = f"{share:.0%} of the tokens are padding"
    finding = _finding(job, "padding_waste", "forward", cost_ms, message, advice)
    finding.where = [counts[0].place.where] if counts[0].place else []
    finding.evidence = {"padding_share": share, "beyond_longest_share": beyond_longest}
    if beyond_longest >= share / 2:
        finding.edit = "torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)  # in collate_fn"
    return finding


def _backward(job: Job) -> Finding | None:
    waste = job.lines.record.sampled.waste
    if waste is None:
        return None
    message = f"{waste.share:.0%} of the backward passes computes gradients that "
    if waste.never_updated:
        message += "no optimizer has"
        advice = "Freeze those parameters with `requires_grad_(False)`."
    else:
        message += "are cleared before any update"
        advice = (
            "Pass the first model's output on with `.detach()`, or compute it under "
            "`torch.no_grad()`. Where the gradient must flow through a model that this pass does "
            "not train, use `loss.backward(inputs=...)` with the parameters that it does."
        )
    cost_ms = waste.share * job.typical("backward")
    finding = _finding(job, "wasted_backward", "backward", cost_ms, message, advice)
    finding.where = [place.where for place in waste.places]
    finding.evidence = {"share_of_backward": waste.share}
    return finding


def _dense_gradient(job: Job) -> Finding | None:
    table = job.lines
    model, tables = table.record.model, table.record.sampled.tables
    sparse = [each for each in tables if each.rows_used <= _FEW_ROWS * each.rows]
    if not (sparse and model and model.parameters):
        return None
    names = {each.module for each in sparse}
    charges = [each for each in table.of("backward", "forward") if each.place.module in names]
    share = min(sum(each.parameters for each in sparse) / model.parameters, 1.0)
    cost_ms = sum(each.ms for each in charges if each.part == "backward")
    cost_ms += share * job.typical("optimizer")
    cost_ms = _computing_ms(job, cost_ms) + share * job.typical("comm_transfer")
    largest = max(sparse, key=lambda each: each.parameters)
    message = (
        f"`{largest.module}` gets a gradient and an update for all its {largest.rows:,} rows, "
        f"where a step uses {largest.rows_used:,.0f}"
    )
    advice = (
        "Build it with `sparse=True`, and give it to SGD, Adagrad or `torch.optim.SparseAdam`. "
        "Momentum and weight decay then reach only the rows that are used, and NCCL cannot "
        "all-reduce a sparse gradient."
    )
    finding = _finding(job, "dense_gradient", "optimizer", cost_ms, message, advice)
    finding.where = list(dict.fromkeys(each.place.where for each in charges))[:3]
    finding.evidence = {"rows": largest.rows, "rows_used": largest.rows_used}
    return finding


def _computing_ms(job: Job, ms: float) -> float:
    """On a GPU, smaller tensors shorten the kernels, and not the time that launching them takes."""
    trace = job.traces.get(job.lines.record.rank)
    return min(ms, trace.device_use.work_ms) if trace and trace.device_use else ms


def _finding(job: Job, kind: Kind, cause: Part, cost_ms: float, what: str, advice: str) -> Finding:
    return Finding(
        kind=kind,
        severity="warning",
        ranks=job.ranks,
        cause=cause,
        cost_ms=cost_ms,
        predicted_speedup=job.speedup_from(cost_ms),
        message=f"{what}: {of_a_step(job, cost_ms)}.",
        advice=advice,
    )
