"""The number of micro-batches in an update, at the same global batch."""

import re
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from .base import Config, Effect, Footprint, Knob
from .bystanders import takes_flags
from .script_flags import canonical, is_flag_name, rewrite_flags
from .values import COMPUTE, check_count, setup_of, share_of

if TYPE_CHECKING:
    from ..probes.runtime.events import Runtime
    from ..probes.runtime.patching import Patcher
    from ..reports.summary import Summary

_BATCH_FLAG = re.compile(r"(^|_)((micro|mini)?batch(size)?|bs|bsz|mbs)($|_)|^b$")
_ACCUMULATION_FLAG = re.compile(
    r"accum|(^|_)(grad_acc|acc_steps|gas|update_freq|iter_size|(num|n)_micro_?(batches|steps))($|_)"
)
_NOT_FOR_TRAINING = re.compile(r"(^|_)(eval|val|valid|validation|test|global|total)($|_)")
BATCH_NORM = "BatchNorm takes its statistics over a micro-batch, so their size changes the model"

_TRADE = '''
def micro_batches(batch, accumulate):
    """From the script's `{batch}` and `{many}`, the values to use instead."""
    assert batch * accumulate % {steps} == 0
    return batch * accumulate // {steps}, {steps}
'''
_SPLIT = '''
import torch
from torch.utils.checkpoint import checkpoint


def split_forward(network, own_micro_batches=1):
    """Call it before wrapping in DDP, on a network whose inputs and output have a row a sample."""
    forward = network.forward

    def in_parts(*inputs):
        count = min({steps} // own_micro_batches, len(inputs[0]))
        parts = zip(*(tensor.tensor_split(count) for tensor in inputs))
        return torch.cat([checkpoint(forward, *part, use_reentrant=False) for part in parts])

    network.forward = in_parts
'''


class AccumulationSteps(Knob):
    key = "accumulation_steps"
    relieves = ("forward", "backward", "comm_transfer", "comm_wait", "memory")

    def check(self, value: Any) -> None:
        check_count(value, 1)

    def effect(self, value: Any, config: Config) -> Effect:
        # Dropout draws its masks for other shapes, and workers take turns at other samples.
        return "resampled"

    def hand_edit(self, value: Any, config: Config) -> str:
        if flags := config.get("accumulation_args"):
            batch, accumulate = flags
            return (
                f"# set {accumulate} to {value}, and {batch} so that their product stays the same"
            )
        return (
            "output = torch.cat([checkpoint(network, chunk, use_reentrant=False) "
            f"for chunk in inputs.tensor_split({value} // micro_batches)])  # inside forward"
        )

    def hand_code(self, value: Any, config: Config) -> str | None:
        if flags := config.get("accumulation_args"):
            return _TRADE.format(steps=value, batch=canonical(flags[0]), many=canonical(flags[1]))
        return _SPLIT.format(steps=value)

    def in_framework(self, value: Any, config: Config, framework: str) -> str | None:
        setting = {
            "transformers": f"TrainingArguments(gradient_accumulation_steps={value})",
            "lightning": f"Trainer(accumulate_grad_batches={value})",
            "accelerate": f"Accelerator(gradient_accumulation_steps={value})",
        }.get(framework)
        # A framework's accumulation is no split inside `forward`: it may change the loss.
        if setting and config.get("accumulation_args"):
            return f"{setting}  # with the batch size that keeps their product"
        return None

    def warning(self, value: Any, config: Config) -> str | None:
        if config.get("accumulation_args"):
            return (
                "Whatever the script counts in batches, and what it does with the last samples "
                "of an epoch, follows the new batch size. So does a loss that is averaged over "
                "each micro-batch's tokens, which only `autotune verify` can show."
            )
        return "The run stops if the model later returns something that has no row for each sample."

    def candidates(self, baseline: "Summary") -> Sequence[Any]:
        setup = setup_of(baseline, self.key)
        if setup.batch_norm:
            self.decline(BATCH_NORM)
        own, batch = setup.micro_batches, _micro_batch(baseline)
        finer = [own * parts for parts in (2, 4) if batch is None or batch >= parts]
        if batch is None or not recognised_flags(baseline):
            return finer
        coarser = [steps for steps in range(1, own) if own * batch % steps == 0]
        halfway = [steps for steps in coarser[1:] if steps <= own / 2][-1:]
        return [*coarser[:1], *halfway, *finer]

    def shrink(self, value: Any, footprint: Footprint, baseline: "Summary") -> None:
        footprint.activations *= setup_of(baseline, self.key).micro_batches / value

    def gain(self, value: Any, summary: "Summary") -> float:
        if summary.setup and value > summary.setup.micro_batches:
            return 0.0
        return share_of(summary, "comm_transfer", "comm_wait") + share_of(summary, *COMPUTE) / 4

    def normalise(self, config: dict[str, Any], baseline: "Summary") -> None:
        own = baseline.setup.micro_batches if baseline.setup else None
        if config.get(self.key, own) == own:
            config.pop(self.key, None)
            config.pop("accumulation_args", None)
        elif "accumulation_args" not in config and (flags := recognised_flags(baseline)):
            assert baseline.setup is not None
            batch, accumulate = (baseline.setup.flags[name] for name in flags)
            if batch * accumulate % config[self.key] == 0:
                config["accumulation_args"] = flags

    def prepare(self, value: Any, config: Config, patcher: "Patcher") -> None:
        if flags := config.get("accumulation_args"):
            rewrite_flags(patcher, self.key, flags, partial(self._traded, value))

    def install(self, value: Any, config: Config, runtime: "Runtime") -> None:
        if flags := config.get("accumulation_args"):
            from .trading import Trading

            if takes_flags(self.key, runtime):
                Trading(value, flags, runtime)
        else:
            from .splitting import Splitting

            Splitting(value, runtime)

    def _traded(self, steps: int, batch: object, accumulate: object) -> tuple[int, int]:
        if not (str(batch).isdecimal() and str(accumulate).isdecimal()):
            self.decline(f"the script's flags are {batch!r} and {accumulate!r}, not whole numbers")
        samples = int(str(batch)) * int(str(accumulate))
        if samples % steps:
            self.decline(f"a rank's {samples} samples do not divide into {steps} micro-batches")
        return samples // steps, steps


class AccumulationArgs(Knob):
    """Names the flags through which `accumulation_steps` acts. Empty, it acts inside `forward`."""

    key = "accumulation_args"

    def check(self, value: Any) -> None:
        names = isinstance(value, list | tuple) and all(map(is_flag_name, value))
        if not names or len(value) not in (0, 2) or len({*map(canonical, value)}) != len(value):
            raise ValueError("must be the script's batch flag and its accumulation flag, as a list")

    def conflict(self, value: Any, config: Config) -> str | None:
        if value and "accumulation_steps" not in config:
            return "it does nothing without `accumulation_steps`"
        return None

    def hand_edit(self, value: Any, config: Config) -> str:
        return "# see accumulation_steps"

    def hand_code(self, value: Any, config: Config) -> str | None:
        steps = config.get(AccumulationSteps.key)
        return AccumulationSteps().hand_code(steps, config) if steps else ""

    def install(self, value: Any, config: Config, runtime: "Runtime") -> None:
        return


def recognised_flags(baseline: "Summary") -> list[str] | None:
    """The batch and accumulation flags: named as usual, and with the values that were measured."""
    if baseline.setup is None:
        return None
    flags, found = baseline.setup.flags, []
    for pattern, measured in (
        (_BATCH_FLAG, _micro_batch(baseline)),
        (_ACCUMULATION_FLAG, baseline.setup.micro_batches),
    ):
        names = [
            name
            for name, value in flags.items()
            if value == measured
            and pattern.search(name.lower())
            and not _NOT_FOR_TRAINING.search(name.lower())
            and (pattern is _ACCUMULATION_FLAG or not _ACCUMULATION_FLAG.search(name.lower()))
        ]
        if not names:
            return None
        found.append(min(names, key=lambda name: ("train" not in name, len(name))))
    return found


def _micro_batch(baseline: "Summary") -> int | None:
    if not baseline.global_batch or baseline.setup is None:
        return None
    return baseline.global_batch // (baseline.world_size * max(baseline.setup.micro_batches, 1))
