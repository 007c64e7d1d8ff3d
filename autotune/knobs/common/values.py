"""Checks of values, and questions to the baseline, that several knobs share."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from ...errors import Declined

if TYPE_CHECKING:
    from ...reports.summary import Loader, Setup, Summary

NO_LOADER = "the script trains on no DataLoader"
NO_GPU = "it needs a GPU"
NO_DDP = "the script does not train through DistributedDataParallel"


def check_switch(value: object) -> None:
    if not isinstance(value, bool):
        raise ValueError("must be true or false")


def check_count(value: object, least: int) -> None:
    if type(value) is not int or value < least:
        raise ValueError(f"must be a whole number, {least} or more")


def check_choice(value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"must be one of {', '.join(choices)}")


def on_cuda(baseline: "Summary") -> bool:
    return any(rank.device.startswith("cuda") for rank in baseline.ranks)


def compiles(baseline: "Summary") -> bool:
    return bool(baseline.setup and baseline.setup.compiled)


def runs_compiled(config: Mapping[str, object], baseline: "Summary") -> bool:
    """Dynamo then keeps its graphs through a switch that changes nothing that it guards."""
    return compiles(baseline) or bool(config.get("compile"))


def training_loaders(baseline: "Summary") -> list["Loader"]:
    return [each for rank in baseline.ranks for each in rank.loaders if each.trains]


def keeps_ahead(loader: "Loader") -> bool:
    """Whether it has workers that are idle at times, which is why their pace is unknown."""
    return loader.num_workers > 0 and loader.batch_ms is None


def setup_of(baseline: "Summary", key: str) -> "Setup":
    if baseline.setup is None:
        raise Declined(key, "the baseline does not show how the script trains")
    return baseline.setup


def ddp_setup_of(baseline: "Summary", key: str) -> "Setup":
    setup = setup_of(baseline, key)
    if setup.parallelism != "ddp":
        raise Declined(key, NO_DDP)
    if baseline.world_size == 1:
        raise Declined(key, "a single rank exchanges no gradients")
    return setup


def ddp_argument(framework: str, argument: str) -> str | None:
    """Where a framework that builds DDP itself takes an argument for it."""
    return {
        "lightning": f"Trainer(strategy=DDPStrategy({argument}))",
        "accelerate": f"Accelerator(kwargs_handlers=[DistributedDataParallelKwargs({argument})])",
    }.get(framework)


DTYPES = {"bf16": "bfloat16", "fp16": "float16"}
# The values that put FSDP in the place of DDP.
FSDP = ("zero2", "zero3", "hybrid")
