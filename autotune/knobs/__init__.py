"""The settings that can be changed in an unmodified script."""

from typing import TYPE_CHECKING, get_args

from .accumulation.knob import AccumulationArgs, AccumulationSteps
from .activation_checkpointing.knob import ActivationCheckpointing
from .align_gc.knob import AlignGc
from .backend.knob import Backend
from .balance.knob import Balance
from .base import Config, Effect, Knob
from .cache.knob import CacheDataset
from .channels_last.knob import ChannelsLast
from .checkpoint.knob import AsyncCheckpoint, CompressCheckpoint
from .common import fallback
from .compile.knob import Compile
from .compression.knob import GradientCompression
from .dataloader.knob import NumWorkers, PersistentWorkers, PinMemory, PrefetchFactor
from .ddp.knob import BucketCap, BucketView, StaticGraph
from .defer_sync.knob import DeferGradientSync
from .env.knob import Env
from .fused_optimizer.knob import FusedOptimizer
from .precision.knob import Precision
from .script_args.knob import ScriptArgs
from .sharding.knob import Sharding

if TYPE_CHECKING:
    from ..probes.runtime.events import Runtime
    from ..probes.runtime.patching import Patcher

# In the order of installation: a later knob's patches wrap an earlier one's.
_KNOBS: tuple[Knob, ...] = (
    ScriptArgs(),
    Env(),
    Backend(),
    AsyncCheckpoint(),
    CompressCheckpoint(),
    Compile(),
    ActivationCheckpointing(),
    ChannelsLast(),
    FusedOptimizer(),
    AccumulationArgs(),
    AccumulationSteps(),
    CacheDataset(),
    NumWorkers(),
    PrefetchFactor(),
    PersistentWorkers(),
    PinMemory(),
    BucketCap(),
    BucketView(),
    StaticGraph(),
    DeferGradientSync(),
    GradientCompression(),
    Precision(),
    Sharding(),
    Balance(),
    AlignGc(),
)

KNOBS: dict[str, Knob] = {knob.key: knob for knob in _KNOBS}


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
    for knob in used_by(config):
        knob.install(config[knob.key], config, runtime)


def used_by(config: Config) -> list[Knob]:
    return [knob for knob in _KNOBS if knob.key in config]


def effect_of(config: Config) -> Effect:
    """The strongest effect that any of the config's keys has on the maths."""
    effects: list[Effect] = [knob.effect(config[knob.key], config) for knob in used_by(config)]
    return max(effects, key=get_args(Effect).index, default="exact")
