"""Ranks that load the same batches: they repeat each other's work, or each trains on a slice."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations, takewhile

from ..probes.records import LayerInput, LoaderRecord, RankRecord, SamplingRecord

# Equal labels show equal samples only if they could not be equal by chance.
_LABEL_BITS = 20
# How far equal work may round apart. On a GPU, ranks may pick different kernels.
_ROUNDING_ON_CPU, _ROUNDING_ON_GPU = 1e-5, 0.05
_DDP = "DistributedDataParallel"


def sampling_of(record: RankRecord, loader: LoaderRecord) -> SamplingRecord:
    index = next(index for index, each in enumerate(record.loaders) if each is loader)
    known = record.sampling[index : index + 1]
    return known[0] if known else SamplingRecord("iterable" if loader.iterable else "unknown")


def main_loader(record: RankRecord) -> LoaderRecord:
    return max((each for each in record.loaders if each.trains), key=lambda each: each.batches)


def load_the_same(records: Sequence[RankRecord]) -> bool:
    first, *others = ([e.content_digests for e in r.loaders if e.trains] for r in records)
    return any(map(any, first)) and all(each == first for each in others)


def sharing_samples(records: Iterable[RankRecord]) -> list[list[RankRecord]]:
    """Groups of ranks, which may overlap. Under DDP, each lies within one set of replicas."""
    alike: defaultdict[object, list[RankRecord]] = defaultdict(list)
    for record in records:
        if record.model and any(loader.trains for loader in record.loaders):
            loader = main_loader(record)
            for signature in _signatures(loader, sampling_of(record, loader)):
                alike[*record.model.replicas[:1], signature].append(record)
    return list({tuple(r.rank for r in each): each for each in alike.values() if each[1:]}.values())


def slice_each_batch(group: Sequence[RankRecord]) -> bool:
    """Whether what they compute differs, and neither augmentation nor dropout is the reason."""
    loader = main_loader(group[0])
    differing = [layer for layer in _layers(group) if _differs(layer, group)]
    if not (differing and loader.second_step_elements):
        return False

    def batches(layer: Sequence[LayerInput]) -> tuple[int, int]:
        """How many they take in together, by rows and by elements."""
        rows = sum(each.rows for each in layer) / loader.second_step_rows
        elements = sum(each.elements for each in layer) / loader.second_step_elements
        return round(rows), round(elements)

    entering = (each for each in differing if each[0].raw or each[0].kind == _DDP)
    # The larger of the two: a crop has fewer elements too, and a transposed batch fewer rows.
    if any(max(batches(layer)) == 1 for layer in entering):
        return True
    first = differing[0]
    random = any(each.draws != first[0].draws for each in first)
    # Inputs that do not add up to one batch got noise, from a generator that we do not see.
    augmented = first[0].raw and batches(first)[1] != 1
    return load_the_same(group) and not (random or augmented)


def give_the_model_the_same(group: Sequence[RankRecord]) -> bool:
    return not any(_differs(layer, group) for layer in _layers(group)[:1])


def _layers(group: Sequence[RankRecord]) -> list[tuple[LayerInput, ...]]:
    """Each with all ranks' inputs, for as long as they call the same layers."""
    layers = zip(*(record.layer_inputs for record in group), strict=False)
    return list(takewhile(lambda layer: len({each.kind for each in layer}) == 1, layers))


def _differs(layer: Sequence[LayerInput], group: Sequence[RankRecord]) -> bool:
    """Between every two ranks."""
    rounding = _ROUNDING_ON_CPU if group[0].device == "cpu" else _ROUNDING_ON_GPU
    return all(
        len(one) != len(other) or math.dist(one, other) > rounding * math.hypot(*one)
        for one, other in combinations((each.values for each in layer), 2)
    )


def _signatures(loader: LoaderRecord, sampling: SamplingRecord) -> Iterator[object]:
    # Only a tensor that changes from batch to batch says anything about the samples.
    columns = enumerate(zip(*loader.content_digests, strict=False))
    varying = [(index, column) for index, column in columns if len(set(column)) > 1]
    if varying:
        yield tuple(varying)
    # Each rank may have a dataset of its own, so equal indices are not enough. Random augmentation
    # changes the inputs, but leaves the labels equal.
    # A sampler that knows its rank may repeat a sample on purpose, for another augmentation.
    if loader.index_digests and not sampling.knows_rank:
        yield from ((tuple(loader.index_digests), column) for column in varying)
    # A stream has no indices, so its labels alone must tell.
    if loader.iterable:
        bits = dict(enumerate(map(sum, zip(*loader.content_bits, strict=False))))
        yield from (column for column in varying if bits.get(column[0], 0) >= _LABEL_BITS)
