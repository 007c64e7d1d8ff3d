"""Reads from a loss's graph how it weighs each sample, and restores that after samples have moved.

A loss is taken as a sum of terms, each a constant times a sum or a mean. Comparing the constants of
ranks with different batches shows what they depend on: nothing, the batch's size, or its content.
"""

import math
import zlib
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..batch_splits import Split
from ..private import saved, shape_of

_MEAN = 1
_UNCHANGED = ("ToCopy", "Clone", "View", "UnsafeView", "Squeeze", "Unsqueeze", "Alias")
# With `find_unused_parameters` or a static graph, DDP sends all outputs through one such node.
_DDP_SINK = "_DDPSink"
_COUNTED = ("NllLoss", "NllLoss2D")
_OF_A_PENALTY = (
    *_UNCHANGED,
    *("torch::autograd::AccumulateGrad", "Add", "Mul", "Div", "Pow", "Abs", "Sqrt"),
    *("Sum", "Mean", "Norm", "LinalgVectorNorm", "Stack", "Cat"),
)
_TOLERANCE = 1e-5

_DEPENDS_ON_BATCH = (
    "the loss is scaled by something that depends on which samples share a batch, as in a masked "
    "mean or a mean over padding. `cross_entropy` with `ignore_index` can be balanced"
)
_OWN_WEIGHTS = "the loss weighs samples by numbers of its own, which may depend on the whole batch"


class Unbalanceable(ValueError):
    """Moving samples between ranks would change what is trained."""


class Scale(NamedTuple):
    """All that other ranks need to know of a term."""

    kind: str
    # Each element counts `factor / divisor` in the loss.
    factor: float
    divisor: float
    # What each sample adds to the divisor, where that is a number of targets.
    counts: list[float] | None = None


@dataclass
class Term:
    node: Any
    scale: Scale
    # False for one of the parameters alone, such as weight decay.
    of_samples: bool = True
    # Whether its divisor is likely to differ between batches of one size.
    varies: bool = False


# One number, or one for each sample.
Weight = float | list[float]
# A node of the autograd graph, and which of its results is meant.
Edge = tuple[Any, int]


def terms_of(loss: torch.Tensor, rows: int) -> list[Term]:
    if loss.numel() != 1:
        raise Unbalanceable("the backward pass starts from a tensor that is not a single loss")
    found: dict[Any, Term] = {}
    pending: list[tuple[Edge, float]] = [((loss.grad_fn, loss.output_nr), 1.0)]
    while pending:
        edge, factor = pending.pop()
        node = edge[0]
        if node is None:
            continue
        if original := copied_from(edge):
            pending.append((original, factor))
            continue
        if (parts := _linear(node)) is not None:
            pending += [(part, factor * each) for part, each in parts]
            continue
        term = _term(node, factor, rows)
        if node in found:
            term.scale = term.scale._replace(factor=term.scale.factor + found[node].scale.factor)
        found[node] = term
    return list(found.values())


def kind_of(node: Any) -> str:
    return str(node.name()).rstrip("0123456789").removesuffix("Backward")


def operands(node: Any) -> Iterator[Edge]:
    return (edge for edge in node.next_functions if edge[0] is not None)


def copied_from(edge: Edge) -> Edge | None:
    """The tensor of which this one is a copy, perhaps in another type."""
    node, place = edge
    if kind_of(node) == _DDP_SINK:
        # Its first argument is no result, and only arguments with a gradient are operands.
        return list(operands(node))[sum(node.needs_input_grad[1 : place + 1])]
    return next(operands(node)) if kind_of(node) in ("ToCopy", "Clone") else None


def _linear(node: Any) -> list[tuple[Edge, float]] | None:
    """The single numbers that this one is a weighted sum of, if it is one."""
    kind, inputs = kind_of(node), node.next_functions
    if kind in _UNCHANGED or kind == "Neg":
        return [(inputs[0], -1.0 if kind == "Neg" else 1.0)]
    if kind in ("Add", "Sub"):
        second = float(saved(node, "alpha") or 1) * (1 if kind == "Add" else -1)
        return list(zip(inputs, (1.0, second), strict=False))
    if (constant := _constant(node)) is not None:
        return [(next(operands(node)), _applied(kind, constant))]
    if kind in ("Sum", "Mean"):
        count = shape_of(*node.next_functions[0]).numel()
        stacked = inputs[0][0].next_functions
        if count == 1:
            return [(inputs[0], 1.0)]
        if kind_of(inputs[0][0]) == "Stack" and len(stacked) == count:
            return [(each, 1 / count if kind == "Mean" else 1.0) for each in stacked]
    return None


def _constant(node: Any) -> torch.Tensor | None:
    """What the node multiplies or divides by, if that has no gradient."""
    kind, live = kind_of(node), [each is not None for each, _ in node.next_functions]
    if kind not in ("Mul", "Div") or sum(live) != 1 or (kind == "Div" and not live[0]):
        return None
    constant = saved(node, "other" if live[0] else "self")
    return constant if torch.is_tensor(constant) else torch.tensor(constant, dtype=torch.float64)


def _applied(kind: str, constant: torch.Tensor) -> float:
    value = float(constant)
    return value if kind == "Mul" else 1 / value if value else math.inf


def graph_from(root: Any, stops: Container[Any] = ()) -> Iterator[Any]:
    """This node and all that it was computed from, short of `stops`."""
    seen, pending = set(), [root]
    while pending:
        if (node := pending.pop()) not in seen and node not in stops:
            seen.add(node)
            yield node
            pending += (each for each, _ in operands(node))


def _is_a_penalty(root: Any) -> bool:
    """Samples can enter a graph only as operands without a gradient, or as a layer's indices."""
    for node in graph_from(root):
        kind, edges = kind_of(node), node.next_functions
        if kind not in _OF_A_PENALTY:
            return False
        if any(each is None for each, _ in edges):
            other = _constant(node)
            if (shape_of(node) if other is None else other.shape).numel() > 1:
                return False
    return True


def _term(node: Any, factor: float, rows: int) -> Term:
    kind, reduction = kind_of(node), saved(node, "reduction")
    if _is_a_penalty(node):
        return Term(node, Scale(kind, factor, 1.0), of_samples=False)
    if kind not in ("Sum", "Mean") and reduction is None:
        raise Unbalanceable(
            f"the loss is not a sum or a mean over samples: it goes through `{node.name()}`"
        )
    # Weights of classes that were worked out from each batch make another term on each rank.
    for name in ("weight", "pos_weight"):
        if (weights := saved(node, name)) is not None:
            kind += f" {name} {zlib.crc32(repr(weights.tolist()).encode())}"
    if kind_of(node) in _COUNTED and reduction == _MEAN:
        return _counted(node, kind, factor, rows)
    averages = kind == "Mean" or reduction == _MEAN
    divisor = shape_of(*next(operands(node))).numel() if averages else 1
    return Term(node, Scale(kind, factor * (_beneath(node) if reduction is None else 1), divisor))


def _counted(node: Any, kind: str, factor: float, rows: int) -> Term:
    """A mean over the targets that are not ignored, each by its class's weight."""
    target, classes, ignored = (saved(node, name) for name in ("target", "weight", "ignore_index"))
    # Some releases hand this index back as an unsigned number.
    kept = target != (ignored - 2**64 if ignored >= 2**63 else ignored)
    counts = kept if classes is None else classes[target * kept].float() * kept
    if counts.numel() % rows:
        return Term(node, Scale(kind, factor, float(counts.sum())))
    each = counts.reshape(rows, -1).sum(1).tolist()
    varies = classes is not None or counts.numel() > rows
    return Term(node, Scale(kind, factor, sum(each), each), varies=varies)


def _beneath(node: Any) -> float:
    """The constants that are applied before the reduction, as in `(losses / len(batch)).sum()`."""
    factor = 1.0
    while True:
        node = next(operands(node))[0]
        kind, constant = kind_of(node), _constant(node)
        if kind == "Mean":
            factor *= shape_of(node).numel() / shape_of(*node.next_functions[0]).numel()
        elif constant is None:
            if kind not in (*_UNCHANGED, "Neg", "Sum", "MaskedFill"):
                return factor
        elif constant.numel() == 1:
            factor *= _applied(kind, constant)
        elif kind == "Mul" and ((constant != 0) & (constant != 1)).any():
            raise Unbalanceable(_OWN_WEIGHTS)


def weights_for(ranks: Sequence[Sequence[Scale]], split: Split, rank: int) -> list[Weight]:
    """For each of this rank's terms, what gives its samples the weight of the plain run."""
    if any([s.kind for s in scales] != [s.kind for s in ranks[0]] for scales in ranks):
        raise Unbalanceable("the ranks' losses differ in their terms, or in their class weights")
    return [_weight(scales, split, rank) for scales in zip(*ranks, strict=True)]


def _weight(scales: Sequence[Scale], split: Split, rank: int) -> Weight:
    each = [scale.factor / scale.divisor if scale.divisor else math.inf for scale in scales]
    counts = [scale.counts or [] for scale in scales]
    uneven = all(counts) and not _agree([count for own in counts for count in own])
    if uneven and _agree([scale.factor for scale in scales]):
        # In the plain run a sample is divided by the targets of the batch that it came from.
        homes = [0.0] * len(split)
        for places, own in zip(split, counts, strict=True):
            for place, count in zip(places, own, strict=True):
                homes[place % len(split)] += count
        return [scales[rank].divisor / (homes[place % len(split)] or 1) for place in split[rank]]
    if _agree(each):
        return 1.0
    if _agree([one * len(places) for one, places in zip(each, split, strict=True)]):
        return share_of(split, rank)
    raise Unbalanceable(_DEPENDS_ON_BATCH)


def share_of(split: Split, rank: int) -> float:
    """This rank's batch over the plain one: the weight of a mean over samples."""
    return len(split[rank]) * len(split) / sum(map(len, split))


def _agree(values: Sequence[float]) -> bool:
    return all(math.isclose(value, values[0], rel_tol=_TOLERANCE) for value in values)


def weigh(term: Term, weight: Weight) -> None:
    """Only the gradient is weighted, so the script's loss keeps its value."""

    def by_row(gradients: tuple[Any, ...], _: object) -> tuple[Any, ...]:
        first = gradients[0]
        rows = torch.tensor(weight, device=first.device, dtype=torch.float32).unsqueeze(1)
        # In place, since this gradient is as large as the logits, and nobody else has it yet.
        return (first.reshape(len(rows), -1).mul_(rows).view(first.shape), *gradients[1:])

    if isinstance(weight, list):
        term.node.register_hook(by_row)
    elif weight != 1:
        term.node.register_prehook(lambda gradients: (gradients[0] * weight, *gradients[1:]))
