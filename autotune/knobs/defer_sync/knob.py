"""Declares `defer_gradient_sync`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ..base import Config, Knob
from ..common.values import check_switch, ddp_setup_of
from .constants import KEY, OWN_HOOK

if TYPE_CHECKING:
    from ...probes.runtime.events import Runtime
    from ...reports.summary import Summary

# The two trainers defer by themselves, unless told not to or the script optimizes by hand.
_IN_FRAMEWORKS = {
    "transformers": (
        "TrainingArguments(accelerator_config="
        '{"gradient_accumulation_kwargs": {"sync_each_batch": False}})'
    ),
    "lightning": (
        "with self.optimizers().toggle_model(sync_grad=last_micro_batch): "
        "...  # forward and manual_backward"
    ),
    "accelerate": (
        "with contextlib.nullcontext() if last_micro_batch else accelerator.no_sync(model): "
        "...  # forward and backward"
    ),
}


class DeferGradientSync(Knob[bool]):
    key = KEY
    switches = "step"
    leaves_draws = True
    relieves = ("comm_transfer", "comm_wait")

    def check(self, value: object) -> None:
        check_switch(value)

    def hand_edit(self, value: bool, config: Config) -> str:
        if not value:
            return "pass  # the script's own gradient sync"
        # Under a static graph, torch asserts that the very first pass is synced.
        syncs = "last_micro_batch" + " or first_update" * bool(config.get("static_graph"))
        return (
            f"with contextlib.nullcontext() if {syncs} else model.no_sync(): "
            "...  # forward and backward"
        )

    def hand_code(self, value: bool, config: Config) -> str | None:
        if not value:
            return None
        if config.get("static_graph"):
            return '''
                import contextlib


                def gradient_sync(model, last_micro_batch):
                    """`with gradient_sync(model, last):` around each forward and backward pass."""
                    # A static graph's very first pass must be synced.
                    syncs = last_micro_batch or not getattr(model, "has_synced", False)
                    model.has_synced = True
                    return contextlib.nullcontext() if syncs else model.no_sync()
            '''
        return '''
            import contextlib


            def gradient_sync(model, last_micro_batch):
                """`with gradient_sync(model, last):` around each forward and backward pass."""
                return contextlib.nullcontext() if last_micro_batch else model.no_sync()
        '''

    def in_framework(self, value: bool, config: Config, framework: str) -> str | None:
        return _IN_FRAMEWORKS.get(framework) if value else None

    def candidates(self, baseline: "Summary") -> Sequence[bool]:
        setup = ddp_setup_of(baseline, self.key)
        if setup.gradient_syncs <= 1:
            self.decline("the script already all-reduces only once for each update")
        if setup.micro_batches == 1:
            self.decline("the script uses the gradients of each backward pass by themselves")
        if setup.comm_hook:
            self.decline(OWN_HOOK)
        return [True]

    def normalise(self, config: dict[str, Any], baseline: "Summary") -> None:
        passes = baseline.setup.micro_batches if baseline.setup else None
        # A split inside `forward` leaves the number of backward passes as it is.
        if config.get("accumulation_args"):
            passes = config.get("accumulation_steps", passes)
        if passes == 1 or not config.get(self.key):
            config.pop(self.key, None)

    def install(self, value: bool, config: Config, runtime: "Runtime") -> None:
        from .patch import Deferring

        if value:
            Deferring(runtime, hook_is_ours="gradient_compression" in config)
