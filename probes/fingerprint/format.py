"""What a rank is asked to record, and the file that it writes. Needs only the standard library."""

import base64
import json
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

SCHEMA = 1
# A sketch is a square of this many projections a side.
SIDE = 6
# Of the sums that tell one dropout call's input from another's.
POWERS = (1, 2, 4)
ATTENTION = "scaled_dot_product_attention"

# `pinned` turns dropout off, ties each sample's augmentation to its index and seeds the loop anew
# for each update. `fixed` also gives all samples the same noise inside the model. The last two are
# like `fixed`: one with another seed for the draws that are left, and one with autocast off.
Draws = Literal["natural", "pinned", "fixed", "redrawn", "unrounded"]
# The digests of one sample: as it is; without what may be padding at its end, and at its start;
# and with one element of each of those left on.
Sample = list[int]
# By parameter name: which part of the tensor this rank holds, and the sketch of that part.
Sketches = dict[str, tuple[str, str]]


@dataclass
class Request:
    updates: int
    draws: Draws = "natural"
    # Move the first weights in their last bits, to see how far rounding carries in this script.
    # -1 moves each the other way than 1 does.
    nudge: int = 0
    # Give each `random.Random` a fixed seed, for a stream that seeds its shuffle by the clock.
    fixed_seeds: bool = False
    # At the end, go on reading the streams that were trained on, for this long and this many.
    epoch_seconds: float = 0.0
    epoch_samples: int = 0
    # Slow the last rank down, for a key that does nothing until a rank is late.
    straggler: bool = False
    # Unless 0, start from other first weights: the same ones in every run with this number.
    start: int = 0
    # Turn torch.compile off, to see the dropout rates that its graphs hide.
    eager: bool = False
    # Note where the dropout that is turned off would have acted.
    dropout_sites: bool = False
    # Give each stream this many workers, whatever the script's flags say.
    stream_workers: int | None = None
    # Turn autocast and TF32 off, whatever the draws are.
    float32: bool = False
    # Replace ReLUs and max-pools with smooth functions.
    smooth: bool = False
    # With `fixed_seeds`: the digests of the seeds that stay. Each rank has its own for the others.
    # None is for a record in which all became 0.
    kept_seeds: list[int] | None = None


@dataclass
class DropoutSite:
    """One call of dropout in the forward pass, over all micro-batches of an update."""

    # How many came before it since the last backward pass.
    call: int
    function: str
    rate: float
    # Of the `POWERS` of its input's magnitudes, or for `ATTENTION` its output's.
    sums: list[float] = field(default_factory=lambda: [0.0] * len(POWERS))
    # The same over the rows that get a gradient, and so without padding.
    trained_sums: list[float] = field(default_factory=lambda: [0.0] * len(POWERS))
    # Whether each row adds up to 1, as in attention that is written out.
    probabilities: bool = False


@dataclass
class Epoch:
    # The digest of each field of each sample, those that `drop_last` drops among them.
    samples: list[Sample] = field(default_factory=list)
    batches: int = 0
    ended: bool = False
    # Whether the next epoch began with the same samples.
    repeats: bool = False


@dataclass
class Stream:
    """An IterableDataset that is trained on."""

    workers: int
    # False only if it loads in the rank, and is the same after its batches as before.
    keeps_state: bool
    epoch: Epoch | None = None


@dataclass
class Update:
    # What loaders handed out for training, and the rows that entered the model.
    fetched: list[Sample] = field(default_factory=list)
    inputs: list[Sample] = field(default_factory=list)
    # The numbers in the optimizers' parameter groups.
    settings: dict[str, list[float]] = field(default_factory=dict)
    finite_loss: bool = True
    backward_passes: int = 0
    # On entry to clipping or the optimizer. `weights` is empty if the sketches were not kept.
    gradients: Sketches = field(default_factory=dict)
    # As `backward` left them, where that differs.
    raw_gradients: Sketches = field(default_factory=dict)
    weights: Sketches = field(default_factory=dict)
    buffers: Sketches = field(default_factory=dict)


@dataclass
class Save:
    """One call of `torch.save`. The dictionaries are by a tensor's path in what was saved."""

    # How many updates came before it.
    update: int
    shapes: dict[str, str]
    # Of the floating-point tensors. Empty if that update's sketches were not kept.
    values: Sketches


@dataclass
class Fingerprint:
    rank: int = 0
    world_size: int = 1
    schema: int = SCHEMA
    # The formats that training computes in, such as "float32" and "bfloat16".
    arithmetic: list[str] = field(default_factory=list)
    first_weights: Sketches = field(default_factory=dict)
    updates: list[Update] = field(default_factory=list)
    # True if the script ended by itself.
    ended: bool = False
    # The rates of the dropout that was turned off, unless torch.compile may have hidden some.
    dropout: list[float] | None = None
    # Whether draws inside the model were replaced by a pattern. Known only where `dropout` is.
    model_noise: bool | None = None
    # By update, if they were asked for.
    dropout_sites: list[list[DropoutSite]] | None = None
    saves: list[Save] = field(default_factory=list)
    streams: list[Stream] = field(default_factory=list)
    # With streams: the digests of the seeds that a `random.Random` got, outside loader workers.
    seeds: list[int] = field(default_factory=list)
    # How many of the script's optimizers have not stepped in these updates.
    idle_optimizers: int = 0
    # How far copies of the weights have moved, over how far those have: 0 without any.
    copies_pace: float | None = None
    # The same for those that did not equal the first weights, but were found close to the weights.
    near_copies_pace: float | None = None


def keeps_sketches(update: int) -> bool:
    """Each of the first 15 updates does, and then eight for each doubling of the run."""
    return update % (1 << max(0, update.bit_length() - 4)) == 0


def pack(values: Sequence[float]) -> str:
    """`values` are the projections, and then the sum of squares."""
    return base64.b64encode(struct.pack(f"<{len(values)}d", *values)).decode()


def unpack(text: str) -> tuple[float, ...]:
    return struct.unpack(f"<{SIDE * SIDE + 1}d", base64.b64decode(text))


def fingerprint_path(folder: Path, rank: int) -> Path:
    return folder / "fingerprints" / f"rank-{rank}.json"


def read_fingerprints(folder: Path) -> list[Fingerprint]:
    """In the order of ranks. Raise ValueError, naming the file, for one that cannot be read."""
    found = []
    for path in fingerprint_path(folder, 0).parent.glob("rank-*.json"):
        try:
            document = json.loads(path.read_text())
            if document["schema"] != SCHEMA:
                raise ValueError(f"it has schema {document['schema']}, not {SCHEMA}")
            document["updates"] = [Update(**update) for update in document["updates"]]
            document["saves"] = [Save(**save) for save in document["saves"]]
            document["streams"] = [
                Stream(**stream | {"epoch": stream["epoch"] and Epoch(**stream["epoch"])})
                for stream in document.get("streams", ())
            ]
            if sites := document.get("dropout_sites"):
                document["dropout_sites"] = [[DropoutSite(**s) for s in each] for each in sites]
            found.append(Fingerprint(**document))
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"cannot read {path}: {error}") from error
    return sorted(found, key=lambda fingerprint: fingerprint.rank)
