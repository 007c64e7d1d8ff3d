"""The fingerprints of a record as bytes: gzipped MessagePack, which holds nothing but data.

A sketch is kept in float32, unless the script trains in float64. A repeat only gives the noise
floor, so each of its sketches is kept as its difference from the reference's, in one byte a number.
A run from other first weights is compared to more digits, and gets two bytes a number.
"""

import gzip
import zlib
from collections.abc import Mapping
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec import Struct

from ..probes.fingerprint.format import SIDE, Draws, DropoutSite, Sample
from ..verification.pair import OTHER_STARTS
from ..verification.runs import Checkpoint, Run, Step, Tensors, Vector

_LENGTH = SIDE * SIDE
_Packed = dict[str, bytes]
# A record has only the first of them, since each takes a launch and adds a third to its size.
OTHER_START = OTHER_STARTS[0]


class Key(NamedTuple):
    draws: Draws
    nudge: int = 0
    start: int = 0
    # The script as it is, in a record whose other runs are steadied.
    unsteadied: bool = False


class _Step(Struct):
    # None where they are the reference's.
    fetched: list[Sample] | None
    inputs: list[Sample] | None
    split: list[int]
    settings: dict[str, list[float]]
    finite_loss: bool
    gradients: _Packed
    gradient_norm: float
    # Only those that differ from `gradients`.
    raw_gradients: _Packed
    weights: _Packed
    # Only what is not 0.
    disagreement: dict[str, float]
    buffers: _Packed


class _Checkpoint(Struct):
    place: tuple[int, int, int]
    shapes: dict[str, str]
    values: _Packed


class _Run(Struct):
    draws: Draws
    nudge: int
    world_size: int
    arithmetic: list[str]
    first_weights: _Packed
    steps: list[_Step]
    update_counts: list[int]
    ended: bool
    dropout: list[float] | None
    idle_optimizers: int
    checkpoints: list[_Checkpoint]
    start: int = 0
    unsteadied: bool = False
    dropout_sites: list[list[DropoutSite]] | None = None
    copies_pace: float | None = None
    near_copies_pace: float | None = None
    backward_passes: list[int] = []


def pack(runs: Mapping[Key, Run]) -> bytes:
    """Each further run must have its reference among them."""
    ordered = sorted(runs, key=lambda key: bool(key.nudge or key.start))
    packed = [_pack_run(key, runs[key], _base_of(key, runs)) for key in ordered]
    return gzip.compress(msgspec.msgpack.encode(packed), mtime=0)


def unpack(content: bytes) -> dict[Key, Run]:
    """Raise ValueError for what `pack` has not made."""
    runs: dict[Key, Run] = {}
    try:
        for run in msgspec.msgpack.decode(gzip.decompress(content), type=list[_Run]):
            key = Key(run.draws, run.nudge, run.start, run.unsteadied)
            runs[key] = _unpack_run(run, _base_of(key, runs))
    except (OSError, EOFError, LookupError, zlib.error, msgspec.MsgspecError) as error:
        raise ValueError(str(error)) from error
    return runs


def _base_of(key: Key, runs: Mapping[Key, Run]) -> Run | None:
    return runs[key._replace(nudge=0, start=0)] if key.nudge or key.start else None


def _pack_run(key: Key, run: Run, base: Run | None) -> _Run:
    dtype = "<f8" if "float64" in run.arithmetic else "<f4"

    def tensors(found: Tensors, near: Tensors) -> _Packed:
        if key.start and dtype == "<f8":
            near = {}
        return {
            name: _pack_vector(each, near.get(name), dtype, width=2 if key.start else 1)
            for name, each in found.items()
        }

    def step(ours: Step, theirs: Step) -> _Step:
        raw = {
            name: each
            for name, each in ours.raw_gradients.items()
            if not np.array_equal(each, ours.gradients.get(name, ()))
        }
        return _Step(
            fetched=None if ours.fetched == theirs.fetched else ours.fetched,
            inputs=None if ours.inputs == theirs.inputs else ours.inputs,
            split=ours.split,
            settings=ours.settings,
            finite_loss=ours.finite_loss,
            gradients=tensors(ours.gradients, theirs.gradients),
            gradient_norm=ours.gradient_norm,
            raw_gradients=tensors(raw, theirs.raw_gradients),
            weights=tensors(ours.weights, run.first_weights if key.start else theirs.weights),
            disagreement={name: gap for name, gap in ours.disagreement.items() if gap},
            buffers=tensors(ours.buffers, theirs.buffers),
        )

    return _Run(
        draws=key.draws,
        nudge=key.nudge,
        start=key.start,
        unsteadied=key.unsteadied,
        world_size=run.world_size,
        arithmetic=sorted(run.arithmetic),
        first_weights=tensors(run.first_weights, base.first_weights if base and key.nudge else {}),
        steps=[step(each, _step_of(base, each.number)) for each in run.steps],
        update_counts=run.update_counts,
        ended=run.ended,
        dropout=run.dropout,
        dropout_sites=run.dropout_sites,
        idle_optimizers=run.idle_optimizers,
        copies_pace=run.copies_pace,
        near_copies_pace=run.near_copies_pace,
        backward_passes=run.backward_passes,
        checkpoints=[
            _Checkpoint(place, save.shapes, tensors(save.values, _saved(base, place)))
            for place, save in run.checkpoints.items()
        ],
    )


def _unpack_run(run: _Run, base: Run | None) -> Run:
    def tensors(packed: _Packed, near: Tensors) -> Tensors:
        return {name: _unpack_vector(each, near, name) for name, each in packed.items()}

    first_weights = tensors(run.first_weights, base.first_weights if base else {})

    def step(number: int, ours: _Step) -> Step:
        theirs = _step_of(base, number)
        gradients = tensors(ours.gradients, theirs.gradients)
        return Step(
            number=number,
            fetched=theirs.fetched if ours.fetched is None else ours.fetched,
            split=ours.split,
            inputs=theirs.inputs if ours.inputs is None else ours.inputs,
            settings=ours.settings,
            finite_loss=ours.finite_loss,
            gradients=gradients,
            gradient_norm=ours.gradient_norm,
            raw_gradients=gradients | tensors(ours.raw_gradients, theirs.raw_gradients),
            weights=tensors(ours.weights, first_weights if run.start else theirs.weights),
            disagreement=ours.disagreement,
            buffers=tensors(ours.buffers, theirs.buffers),
        )

    def checkpoint(save: _Checkpoint) -> Checkpoint:
        values = tensors(save.values, _saved(base, save.place))
        return Checkpoint(save.place[1], save.shapes, values)

    return Run(
        world_size=run.world_size,
        arithmetic=set(run.arithmetic),
        first_weights=first_weights,
        steps=[step(number, each) for number, each in enumerate(run.steps, 1)],
        update_counts=run.update_counts,
        ended=run.ended,
        dropout=run.dropout,
        checkpoints={save.place: checkpoint(save) for save in run.checkpoints},
        dropout_sites=run.dropout_sites,
        idle_optimizers=run.idle_optimizers,
        copies_pace=run.copies_pace,
        near_copies_pace=run.near_copies_pace,
        backward_passes=run.backward_passes,
    )


def _step_of(base: Run | None, number: int) -> Step:
    if base and number <= len(base.steps):
        return base.steps[number - 1]
    return Step(number, [], [], [], {}, True, {}, 0.0, {}, {}, {}, {})


def _saved(base: Run | None, place: tuple[int, int, int]) -> Tensors:
    return base.checkpoints[place].values if base and place in base.checkpoints else {}


def _pack_vector(vector: Vector, near: Vector | None, dtype: str, width: int) -> bytes:
    """Its length tells the forms apart: none for no difference, a scale and integers, or floats."""
    with np.errstate(all="ignore"):
        if near is None or not np.isfinite(gap := vector - near).all():
            return vector.astype(dtype).tobytes()
        scale = np.abs(gap).max() / (2 ** (8 * width - 1) - 1)
        if not scale:
            return b""
        levels = np.rint(gap / scale).astype(f"<i{width}")
        return bytes(scale.astype("<f8").tobytes() + levels.tobytes())


def _unpack_vector(content: bytes, near: Tensors, name: str) -> Vector:
    if not content:
        return near[name]
    if integer := {8 + _LENGTH: "i1", 8 + 2 * _LENGTH: "<i2"}.get(len(content)):
        gap: Vector = np.frombuffer(content, "<f8", 1) * np.frombuffer(content, integer, offset=8)
        return near[name] + gap
    dtype = {4 * _LENGTH: "<f4", 8 * _LENGTH: "<f8"}[len(content)]
    return np.frombuffer(content, dtype).astype(np.float64)
