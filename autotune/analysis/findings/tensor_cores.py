"""`tensor_cores_unused`: a busy GPU spends the step on matrix products in plain float32."""

from collections.abc import Iterator

from ...reports.summary import Finding
from ..job import Job
from ..peaks import peak_tflops
from .proposals import Proposal, propose
from .wording import of_a_step

_WORTH_REPORTING = 0.25
# Of the model's time. Where the host sets the pace, faster kernels only leave the GPU idle.
_BUSY = 0.8
# Of the tensor cores' lead in the data sheet. Smaller products do not fill them.
_REALISED = 0.5
_ADVICE = "Autocast to {} runs them on the tensor cores, with less precise arithmetic."


def find(job: Job) -> Iterator[Finding]:
    table, record = job.lines, job.lines.record
    trace = job.traces.get(record.rank)
    plain = {
        kind: ms
        for kind, ms in table.product_ms.items()
        if kind.startswith("float32") and not record.tf32[kind.endswith("convolution")]
    }
    own, best = (
        peak_tflops(record.device_name, {k: 1}, (False, False)) for k in ("float32", "float16")
    )
    if not (plain and own and best and trace and trace.device_use):
        return
    passes_ms = job.typical("forward") + job.typical("backward")
    products_ms = min(sum(plain.values()), passes_ms)
    cost_ms = products_ms * (1 - own / (_REALISED * best))
    if trace.device_use.work_ms < _BUSY * passes_ms or job.share(cost_ms) < _WORTH_REPORTING:
        return
    finding = Finding(
        kind="tensor_cores_unused",
        severity="warning",
        ranks=job.ranks,
        cause="backward",
        cost_ms=cost_ms,
        predicted_speedup=job.speedup_from(cost_ms),
        message=(
            "Matrix products run in float32, without the GPU's tensor cores: "
            f"{of_a_step(job, products_ms)}."
        ),
        advice=(
            "Run them under autocast, or allow TF32 with "
            '`torch.set_float32_matmul_precision("high")`. Both are less precise.'
        ),
        evidence={"float32_ms": products_ms, "float32_tflops": own, "half_tflops": best},
    )
    proposals = (Proposal("precision", each, _ADVICE.format(each)) for each in ("bf16", "fp16"))
    yield propose(job, finding, *proposals)
