"""Declares `backend`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ..base import Config, Knob
from ..common.values import check_choice, on_cuda
from .constants import KEY, NO_NCCL, WITH_NCCL

if TYPE_CHECKING:
    from ...probes.runtime.events import Runtime
    from ...reports.summary import Summary


class Backend(Knob[str]):
    key = KEY
    examples = ("gloo", "nccl")
    relieves = ("comm_transfer",)

    def check(self, value: object) -> None:
        check_choice(value, ("nccl", "gloo"))

    def hand_edit(self, value: str, config: Config) -> str:
        name = WITH_NCCL if value == "nccl" else value
        return f'torch.distributed.init_process_group("{name}", ...)'

    def in_framework(self, value: str, config: Config, framework: str) -> str | None:
        return {
            "transformers": f'TrainingArguments(ddp_backend="{value}")',
            "lightning": f'Trainer(strategy=DDPStrategy(process_group_backend="{value}"))',
            "accelerate": (
                f'Accelerator(kwargs_handlers=[InitProcessGroupKwargs(backend="{value}")])'
            ),
        }.get(framework)

    def warning(self, value: str, config: Config) -> str | None:
        return (
            f"The run fails if the script later calls a collective that {value} does not have, "
            f"such as {'`monitored_barrier`' if value == 'nccl' else '`send` of a CUDA tensor'}."
        )

    def candidates(self, baseline: "Summary") -> Sequence[str]:
        if not on_cuda(baseline):
            self.decline(NO_NCCL)
        return ["nccl"] if any(each.kind == "slow_backend" for each in baseline.findings) else []

    def normalise(self, config: dict[str, Any], baseline: "Summary") -> None:
        if baseline.network and self.key in config and config[self.key] == baseline.network.backend:
            del config[self.key]

    def install(self, value: str, config: Config, runtime: "Runtime") -> None:
        from .patch import Joining

        Joining(runtime, value)
