"""Declares `sharding`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ..base import UNSHOWN, Config, Footprint, Knob, share_of
from ..common.values import FSDP, check_choice, ddp_setup_of, setup_of
from . import by_hand
from .constants import COMPILED, KEY, OWN_SHARDING, PER_PARAMETER

if TYPE_CHECKING:
    from ...probes.runtime.events import Runtime
    from ...reports.summary import Summary


_DDP_KEYS = (
    *("bucket_cap_mb", "gradient_as_bucket_view", "static_graph"),
    *("defer_gradient_sync", "gradient_compression"),
)
_OUTSIDE_DDP = "the split layers' gradients never pass through DDP's all-reduce"
_NOT_WITH_TENSOR = {
    "compile": COMPILED,
    "defer_gradient_sync": _OUTSIDE_DDP,
    "gradient_compression": _OUTSIDE_DDP,
}


class Sharding(Knob[str]):
    key = KEY
    holds = ("reducer", "step")
    examples = ("none", "zero1", *FSDP, "tensor")
    relieves = ("memory", "optimizer")

    def check(self, value: object) -> None:
        check_choice(value, ("none", "zero1", *FSDP, "tensor"))

    def conflict(self, value: str, config: Config) -> str | None:
        if value in FSDP:
            for key in _DDP_KEYS:
                if config.get(key):
                    return f"{value} does away with DDP's all-reduce, which `{key}` tunes"
        if value == "tensor":
            for key, reason in _NOT_WITH_TENSOR.items():
                if config.get(key):
                    return f"tensor does not go with `{key}`: {reason}"
        return None

    def hand_edit(self, value: str, config: Config) -> str:
        return by_hand.EDITS[value]

    def hand_code(self, value: str, config: Config) -> str | None:
        return by_hand.code(value)

    def in_framework(self, value: str, config: Config, framework: str) -> str | None:
        return by_hand.IN_FRAMEWORKS.get(framework, {}).get(value)

    def warning(self, value: str, config: Config) -> str | None:
        if value == "none":
            return None
        needs_all = "A checkpoint needs every rank: none can be written once a rank has died."
        if value == "zero1":
            return needs_all
        hidden = " So it does if a pair's hidden tensor is put to a new use." * (value == "tensor")
        return (
            f"{needs_all} The run stops if only some ranks change the weights or train, or if a "
            f"gradient is taken outside the wrapped model's forward pass.{hidden}"
        )

    def candidates(self, baseline: "Summary") -> Sequence[str]:
        if setup_of(baseline, self.key).parallelism in ("fsdp", "tensor"):
            self.decline(OWN_SHARDING)
        setup = ddp_setup_of(baseline, self.key)
        if "ZeroRedundancyOptimizer" in setup.optimizers:
            self.decline("the script shards its optimizer itself")
        if "LBFGS" in setup.optimizers:
            self.decline("LBFGS needs all parameters at once")
        whole_parameters = set(setup.optimizers) & set(PER_PARAMETER)
        if setup.comm_hook or whole_parameters:
            return ["zero1"]
        # On one machine, hybrid saves less than zero3 and has no slow link to avoid.
        nodes = len({rank.host for rank in baseline.ranks})
        hybrid = 1 < nodes < baseline.world_size
        return ["zero1", "zero3", "zero2", *["hybrid"] * hybrid, *["tensor"] * (not setup.compiled)]

    def held_back(self, value: str, baseline: "Summary") -> str | None:
        # Its traffic grows with the batch, and a later pass may use a hidden tensor otherwise.
        return UNSHOWN if value == "tensor" else None

    def shrink(self, value: str, footprint: Footprint, baseline: "Summary") -> None:
        if value != "none":
            footprint.optimizer /= baseline.world_size
        if value not in ("none", "zero1"):
            footprint.gradients /= baseline.world_size
            footprint.buckets = 0.0
        if value not in ("none", "zero1", "zero2"):
            footprint.parameters /= baseline.world_size

    def gain(self, value: str, summary: "Summary") -> float:
        """Each rank updates only its own shard, but half as many bytes again are sent."""
        saved = share_of(summary, "optimizer") * (1 - 1 / summary.world_size)
        return max(saved - share_of(summary, "comm_transfer") / 2, 0.0)

    def normalise(self, config: dict[str, Any], baseline: "Summary") -> None:
        if config.get(self.key) == "none":
            del config[self.key]
        elif config.get(self.key) in FSDP:
            for key in _DDP_KEYS:
                config.pop(key, None)
        elif config.get(self.key) == "tensor":
            for key in _NOT_WITH_TENSOR:
                config.pop(key, None)

    def install(self, value: str, config: Config, runtime: "Runtime") -> None:
        if value == "zero1":
            from .zero1 import Zero1

            Zero1(runtime, syncs_late=bool(config.get("defer_gradient_sync")))
        elif value in FSDP:
            from .fsdp.sharder import Fsdp

            Fsdp(runtime, value)
        elif value == "tensor":
            from .tensor import Tensor

            Tensor(runtime)
        else:
            from .sharder import forbid_own_sharding

            forbid_own_sharding(runtime)
