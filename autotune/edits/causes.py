"""Names the likely cause of a difference, from the first check that it has failed."""

from ..reports.verification import Check, Difference, DifferenceKind
from ..verification.runs import Run

_KINDS: dict[str, DifferenceKind] = {
    "global batch": "samples",
    "samples": "samples",
    "updates": "schedule",
    "learning rate": "schedule",
    "first weights": "start",
    "precision": "precision",
    "ranks": "gradient sync",
    "weight change": "optimizer",
    "weight copies": "checkpoint",
    "checkpoints": "checkpoint",
    "saved state": "checkpoint",
}
_ADVICE: dict[DifferenceKind, str] = {
    "samples": "the samples: their order, the batch size, or how the ranks share them out",
    "loss scale": "the loss scale: a sum for a mean, or a division by micro-batches or ranks",
    "schedule": "the schedule: the learning rate, the optimizer's settings or the number of steps",
    "start": "the start: the seed, the order in which layers are built, or the weights loaded",
    "gradient sync": "the gradient sync between the ranks",
    "precision": "the precision that the script computes in",
    "model or loss": "the model or the loss, or what is done to a sample or a gradient",
    "optimizer": "the optimizer or its state, since the gradients agree until then",
    "checkpoint": "what is saved, since the training agrees until then",
}


def first_difference(checks: list[Check], reference: Run, run: Run) -> Difference:
    """`checks` has causes before their effects."""
    failed = [check for check in checks if not check.passed]
    first = failed[0]
    kind = _KINDS.get(first.name)
    if kind is None and (first.factor or first.name == "gradient scale"):
        kind = "loss scale"
    elif kind is None:
        kind = "model or loss" if reference.arithmetic == run.arithmetic else "precision"
    tensor = next((check.tensor for check in failed if check.tensor), None)
    update = min(len(reference.steps), len(run.steps)) if first.name == "updates" else first.update
    return Difference(update=update or 1, tensor=tensor, kind=kind)


def describe_difference(difference: Difference) -> str:
    tensor = f" It shows first in `{difference.tensor}`." if difference.tensor else ""
    return f"The likely cause is {_ADVICE[difference.kind]}.{tensor}"
