"""The settings that can be changed in an unmodified script."""

from importlib import import_module
from typing import TYPE_CHECKING, Any, get_args

from .base import AnyKnob, Config, Effect
from .common import fallback, heap

if TYPE_CHECKING:
    from ..probes.runtime.events import Runtime
    from ..probes.runtime.patching import Patcher
    from ..reports.summary import Summary

# A package, and a class in its `knob.py`. They are installed in this order, so a later knob's
# patches wrap an earlier one's.
_DECLARED = (
    "script_args.ScriptArgs",
    "env.Env",
    "backend.Backend",
    "expandable_segments.ExpandableSegments",
    "checkpoint.AsyncCheckpoint",
    "checkpoint.CompressCheckpoint",
    "compile.Compile",
    "activation_checkpointing.ActivationCheckpointing",
    "channels_last.ChannelsLast",
    "fused_optimizer.FusedOptimizer",
    "accumulation.AccumulationArgs",
    "accumulation.AccumulationSteps",
    "cache.CacheDataset",
    "dataloader.NumWorkers",
    "dataloader.PrefetchFactor",
    "dataloader.PersistentWorkers",
    "dataloader.PinMemory",
    "non_blocking.NonBlocking",
    "cudnn_benchmark.CudnnBenchmark",
    "ddp.BucketCap",
    "ddp.BucketView",
    "ddp.StaticGraph",
    "defer_sync.DeferGradientSync",
    "compression.GradientCompression",
    "precision.Precision",
    "sharding.Sharding",
    "fsdp2.ReshardAfterForward",
    "fsdp2.FsdpPrefetch",
    "balance.Balance",
    "align_gc.AlignGc",
)


def _load(name: str) -> AnyKnob:
    package, kind = name.split(".")
    knob: AnyKnob = getattr(import_module(f"{__name__}.{package}.knob"), kind)()
    return knob


KNOBS = {knob.key: knob for knob in map(_load, _DECLARED)}


def prepare(config: Config, patcher: "Patcher") -> None:
    for knob in used_by(config):
        knob.prepare(config[knob.key], config, patcher)


def release(config: Config) -> None:
    for knob in used_by(config):
        knob.release(config[knob.key])


def prepare_child(config: Config, patcher: "Patcher") -> None:
    for knob in used_by(config):
        knob.prepare_child(config[knob.key], patcher)


def install(config: Config, runtime: "Runtime", measured: bool = False) -> None:
    fallback.install(runtime, measured)
    if config:
        heap.raise_trim_threshold()
    for knob in used_by(config):
        knob.install(config[knob.key], config, runtime)


def switchable(config: Config, baseline: "Summary") -> dict[str, Any]:
    """The keys that a job of this script can change as it runs with the others."""
    used = used_by(config)
    held = {part for knob in used for part in knob.holds}
    return {
        knob.key: config[knob.key]
        for knob in used
        if knob.switches not in held and knob.can_switch(config[knob.key], config, baseline)
    }


def used_by(config: Config) -> list[AnyKnob]:
    return [knob for knob in KNOBS.values() if knob.key in config]


def effect_of(config: Config) -> Effect:
    """The strongest effect that any of the config's keys has on the maths."""
    effects: list[Effect] = [knob.effect(config[knob.key], config) for knob in used_by(config)]
    return max(effects, key=get_args(Effect).index, default="exact")
