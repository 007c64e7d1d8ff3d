"""Declares its keys."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ...remedies.buckets import CAPS_MB, MIB, MOST_BUCKETS, bucket_layout
from ..base import Config, Footprint, Knob, share_of
from ..common.values import check_switch, ddp_argument, ddp_setup_of, runs_compiled

if TYPE_CHECKING:
    from ...probes.runtime.events import Runtime
    from ...reports.summary import Summary

_MOST_CANDIDATES = 3
_KEYS = ("bucket_cap_mb", "gradient_as_bucket_view", "static_graph")


class _Argument(Knob[float]):
    switches = "reducer"
    leaves_draws = True

    def check(self, value: object) -> None:
        check_switch(value)

    def hand_edit(self, value: float, config: Config) -> str:
        return f"DistributedDataParallel(..., {self.key}={value})"

    def hand_code(self, value: float, config: Config) -> str | None:
        options = {key: config[key] for key in _KEYS if key in config}
        lines = [
            "# DistributedDataParallel(network, ..., **DDP_OPTIONS)",
            f"DDP_OPTIONS = {options}",
        ]
        if options.get("static_graph"):
            lines.insert(1, "# With a static graph, the very first pass must be outside no_sync().")
        return "\n".join(lines)

    def in_framework(self, value: float, config: Config, framework: str) -> str | None:
        return ddp_argument(framework, f"{self.key}={value}")

    def candidates(self, baseline: "Summary") -> Sequence[float]:
        return [] if getattr(ddp_setup_of(baseline, self.key), self.key) else [True]

    def normalise(self, config: dict[str, Any], baseline: "Summary") -> None:
        if self.key in config and config[self.key] == getattr(baseline.setup, self.key, None):
            del config[self.key]

    def install(self, value: float, config: Config, runtime: "Runtime") -> None:
        from .arguments import pass_argument

        pass_argument(runtime, self.key, value)


class BucketCap(_Argument):
    key = "bucket_cap_mb"
    examples = (0.002,)
    relieves = ("comm_transfer",)

    def check(self, value: object) -> None:
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value <= MIB:
            raise ValueError("must be a positive number of MiB")

    def in_framework(self, value: float, config: Config, framework: str) -> str | None:
        if framework == "transformers":
            return f"TrainingArguments(ddp_bucket_cap_mb={math.ceil(value)})"
        return super().in_framework(value, config, framework)

    def candidates(self, baseline: "Summary") -> Sequence[float]:
        setup = ddp_setup_of(baseline, self.key)
        sizes = setup.gradient_sizes_bytes
        own = max(len(setup.bucket_sizes_bytes or bucket_layout(sizes, setup.bucket_cap_mb)), 1)
        by_count: dict[int, float] = {}
        for cap in CAPS_MB:
            by_count.setdefault(len(bucket_layout(sizes, cap)), cap)
        counts = [count for count in by_count if count != own and 0 < count <= MOST_BUCKETS]
        if not counts:
            self.decline("every bucket size gives this model the same number of buckets")
        # About three times as many or as few: a smaller change is lost in the noise.
        counts.sort(key=lambda count: abs(abs(math.log(count / own)) - 1))
        caps = [by_count[count] for count in counts]
        if predicted := baseline.link and baseline.link.bucket_cap_mb:
            layout = bucket_layout(sizes, predicted)
            caps = [predicted, *(cap for cap in caps if bucket_layout(sizes, cap) != layout)]
        return caps[:_MOST_CANDIDATES]

    def can_switch(self, value: float, config: Config, baseline: "Summary") -> bool:
        # Dynamo has split its graphs by the first bucket size.
        return not runs_compiled(config, baseline) and super().can_switch(value, config, baseline)

    def gain(self, value: float, summary: "Summary") -> float:
        """Buckets hide the transfer behind the backward passes that sync: the shorter bounds it."""
        setup = summary.setup
        syncing = min(max(setup.gradient_syncs, 1) / setup.micro_batches, 1) if setup else 1
        return min(share_of(summary, "comm_transfer"), syncing * share_of(summary, "backward"))


class BucketView(_Argument):
    key = "gradient_as_bucket_view"
    relieves = ("backward", "comm_transfer", "memory")

    def shrink(self, value: float, footprint: Footprint, baseline: "Summary") -> None:
        if value:
            footprint.buckets = 0.0

    def gain(self, value: float, summary: "Summary") -> float:
        """It saves a copy of the gradients, which costs less than the optimizer's passes."""
        return share_of(summary, "optimizer") / 2


class StaticGraph(_Argument):
    key = "static_graph"
    relieves = ("backward", "comm_transfer")

    def in_framework(self, value: float, config: Config, framework: str) -> str | None:
        if framework == "transformers":
            return f"TrainingArguments(ddp_static_graph={value})  # in recent versions"
        return super().in_framework(value, config, framework)

    def gain(self, value: float, summary: "Summary") -> float:
        searches = summary.setup and summary.setup.find_unused_parameters
        return super().gain(value, summary) if searches else share_of(summary, "backward") / 10

    def install(self, value: float, config: Config, runtime: "Runtime") -> None:
        from .static_graph import use_static_graph

        if value:
            use_static_graph(runtime)
        else:
            super().install(value, config, runtime)
