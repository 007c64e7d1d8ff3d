"""Joins the ranks' fingerprints into one run, whatever way its tensors were split among them."""

import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ..probes.fingerprint.format import (
    DropoutSite,
    Fingerprint,
    Sample,
    Sketches,
    Stream,
    Update,
    unpack,
)

Vector = NDArray[np.float64]
# The sketch of each whole tensor, by name.
Tensors = dict[str, Vector]


@dataclass
class Step:
    """One update, over all ranks."""

    number: int
    fetched: list[Sample]
    # How many of those each rank had.
    split: list[int]
    inputs: list[Sample]
    settings: dict[str, list[float]]
    finite_loss: bool
    gradients: Tensors
    gradient_norm: float
    raw_gradients: Tensors
    weights: Tensors
    # For each weight, how far its replicas lie from their mean, relative to its size.
    disagreement: dict[str, float]
    buffers: Tensors

    @property
    def has_gradient(self) -> bool:
        """False where a loss scaler met an overflow, and skipped the update."""
        return bool(self.gradients) and math.isfinite(self.gradient_norm)


@dataclass
class Checkpoint:
    update: int
    shapes: dict[str, str]
    values: Tensors


@dataclass
class Run:
    world_size: int
    arithmetic: set[str]
    # Each weight as it was first seen.
    first_weights: Tensors
    steps: list[Step]
    # By rank.
    update_counts: list[int]
    ended: bool
    dropout: list[float] | None
    # By rank, update and order within that update.
    checkpoints: dict[tuple[int, int, int], Checkpoint]
    # By rank.
    streams: list[list[Stream]] = field(default_factory=list)
    # By update, over all ranks.
    dropout_sites: list[list[DropoutSite]] | None = None
    # Rank 0's.
    idle_optimizers: int = 0
    copies_pace: float | None = None
    near_copies_pace: float | None = None
    # Whether fixing the draws is known to have taken nothing but dropout out of the model.
    only_dropout: bool = False
    # Whether several ranks had the same samples in some update, and so the same gradients.
    ranks_alike: bool = False
    # By update, on rank 0. An older record has none.
    backward_passes: list[int] = field(default_factory=list)
    # See `Fingerprint.seeds`. Of all ranks.
    seeds: set[int] = field(default_factory=set)

    @property
    def autocasts(self) -> bool:
        return "float32" in self.arithmetic and bool(self.arithmetic & {"bfloat16", "float16"})

    @property
    def sketched(self) -> list[Step]:
        return [step for step in self.steps if step.weights]

    def movement(self, step: Step) -> Tensors:
        return {name: each - self.first_weights[name] for name, each in step.weights.items()}

    def first_not_finite(self) -> tuple[int, str] | None:
        """The first update that leaves a weight or a buffer so, and its name."""
        for step in self.steps:
            for name, each in (step.weights | step.buffers).items():
                if not np.isfinite(each).all():
                    return step.number, name
        return None


def join(ranks: Sequence[Fingerprint]) -> Run:
    together = zip(*(rank.updates for rank in ranks), strict=False)
    steps = [_step(number, updates) for number, updates in enumerate(together, 1)]
    first_weights = _whole([rank.first_weights for rank in ranks])[0]
    for step in steps:
        first_weights = step.weights | first_weights
    return Run(
        world_size=len(ranks),
        arithmetic={name for rank in ranks for name in rank.arithmetic},
        first_weights=first_weights,
        steps=steps,
        update_counts=[len(rank.updates) for rank in ranks],
        ended=all(rank.ended for rank in ranks),
        dropout=ranks[0].dropout,
        checkpoints=dict(_checkpoints(ranks)),
        streams=[rank.streams for rank in ranks],
        dropout_sites=_dropout_sites(ranks),
        idle_optimizers=ranks[0].idle_optimizers,
        copies_pace=ranks[0].copies_pace,
        near_copies_pace=ranks[0].near_copies_pace,
        only_dropout=all(rank.model_noise is False for rank in ranks),
        ranks_alike=_are_alike(ranks),
        backward_passes=[update.backward_passes for update in ranks[0].updates],
        seeds={seed for rank in ranks for seed in rank.seeds},
    )


def _are_alike(ranks: Sequence[Fingerprint]) -> bool:
    samples = ([sorted(each.fetched + each.inputs) for each in rank.updates] for rank in ranks)
    alike = (
        all(each == first for each in others) for first, *others in zip(*samples, strict=False)
    )
    return len(ranks) > 1 and any(alike)


def _dropout_sites(ranks: Sequence[Fingerprint]) -> list[list[DropoutSite]] | None:
    def merged(by_rank: Sequence[list[DropoutSite]]) -> list[DropoutSite]:
        alike = defaultdict(list)
        for site in itertools.chain(*by_rank):
            alike[site.call, site.function, site.rate].append(site)
        return [
            dataclasses.replace(
                sites[0],
                sums=np.sum([site.sums for site in sites], axis=0).tolist(),
                trained_sums=np.sum([site.trained_sums for site in sites], axis=0).tolist(),
            )
            for sites in alike.values()
        ]

    if ranks[0].dropout_sites is None:
        return None
    return list(map(merged, zip(*(rank.dropout_sites or [] for rank in ranks), strict=False)))


def _checkpoints(ranks: Sequence[Fingerprint]) -> Iterator[tuple[tuple[int, int, int], Checkpoint]]:
    for rank in ranks:
        for update, saves in itertools.groupby(rank.saves, lambda save: save.update):
            for order, save in enumerate(saves):
                values = _whole([save.values])[0]
                yield (rank.rank, update, order), Checkpoint(update, save.shapes, values)


def _step(number: int, ranks: Sequence[Update]) -> Step:
    settings = defaultdict(set)
    for rank in ranks:
        for key, values in rank.settings.items():
            settings[key].update(values)
    gradients, gradient_norm, _ = _whole([rank.gradients for rank in ranks])
    weights, _, disagreement = _whole([rank.weights for rank in ranks])
    return Step(
        number=number,
        fetched=[sample for rank in ranks for sample in rank.fetched],
        split=[len(rank.fetched) for rank in ranks],
        inputs=[sample for rank in ranks for sample in rank.inputs],
        settings={key: sorted(values) for key, values in settings.items()},
        finite_loss=all(rank.finite_loss for rank in ranks),
        gradients=gradients,
        gradient_norm=gradient_norm,
        raw_gradients=_whole([rank.gradients | rank.raw_gradients for rank in ranks])[0],
        weights=weights,
        disagreement=disagreement,
        buffers=_whole([ranks[0].buffers])[0],
    )


def _whole(ranks: Sequence[Sketches]) -> tuple[Tensors, float, dict[str, float]]:
    """Average the replicas of each part, and add up the parts. Also the norm and disagreement."""
    held: dict[str, dict[str, list[tuple[float, ...]]]] = defaultdict(lambda: defaultdict(list))
    for sketches in ranks:
        for name, (part, packed) in sketches.items():
            held[name][part].append(unpack(packed))
    tensors, disagreement, squares = {}, {}, 0.0
    with np.errstate(all="ignore"):
        for name, parts in held.items():
            replicas = [np.array(rows) for rows in parts.values()]
            total = np.sum([rows.mean(axis=0) for rows in replicas], axis=0)
            tensors[name], squares = total[:-1], squares + float(total[-1])
            spread = max(
                np.linalg.norm((r - r.mean(axis=0))[:, :-1], axis=1).max() for r in replicas
            )
            disagreement[name] = ratio(float(spread), math.sqrt(total[-1]))
    return tensors, math.sqrt(squares), disagreement


def sizes(tensors: Tensors) -> dict[str, float]:
    return {name: math.hypot(*each) for name, each in tensors.items()}


def distances(ours: Tensors, theirs: Tensors) -> dict[str, float]:
    """A tensor that one side lacks counts as zero there, as a gradient that is None does."""
    with np.errstate(all="ignore"):
        return sizes(
            {name: np.subtract(ours.get(name, 0), theirs.get(name, 0)) for name in ours | theirs}
        )


def total(each: Mapping[str, float] | Iterable[float]) -> float:
    return math.hypot(*(each.values() if isinstance(each, Mapping) else each))


def ratio(part: float, whole: float) -> float:
    """Infinite where it is not a number, so that no comparison with it can pass."""
    if part == 0:
        return 0.0
    return part / whole if whole > 0 and math.isfinite(part / whole) else math.inf
