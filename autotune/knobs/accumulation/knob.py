"""Declares `accumulation_steps` and `accumulation_args`."""

import shlex
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from ...probes.flags.names import canonical
from ..base import COMPUTE, Config, Effect, Footprint, Knob, share_of
from ..common.script_flags import is_flag_name, rewrite_flags, rewrite_variables
from ..common.traded_flags import (
    TradedFlag,
    micro_batch_size,
    recognised_flags,
    recorded_name,
    traded_values,
    with_ranks,
)
from ..common.values import check_count, runs_compiled, setup_of
from .constants import ARGS_KEY, BATCH_NORM, STEPS_KEY

if TYPE_CHECKING:
    from ...probes.runtime.events import Runtime
    from ...probes.runtime.patching import Patcher
    from ...reports.summary import Summary


# The share of a pass's time that may not depend on its batch's size.
_FIXED_COST_OF_A_PASS = 0.3

_TRADE = '''
def micro_batches(batch, accumulate):
    """From the script's `{batch}` and `{accumulate}`, the values for its command line."""
    {body}
'''
_SPLIT = '''
import functools
import torch
from torch.utils.checkpoint import checkpoint


def split_forward(network, own_micro_batches=1):
    """Call it before wrapping in DDP, on a network whose inputs and output have a row a sample."""
    # Unlike a closure, this follows the network into a deep copy.
    network.forward = functools.partial(in_parts, network.forward, {steps} // own_micro_batches)


def in_parts(forward, count, *inputs):
    parts = zip(*(tensor.tensor_split(min(count, len(tensor))) for tensor in inputs))
    return torch.cat([checkpoint(forward, *part, use_reentrant=False) for part in parts])
'''


class AccumulationSteps(Knob[int]):
    key = STEPS_KEY
    switches = "step"
    relieves = ("forward", "backward", "comm_transfer", "comm_wait", "memory")

    def check(self, value: object) -> None:
        check_count(value, 1)

    def effect(self, value: int, config: Config) -> Effect:
        # Dropout draws its masks for other shapes, and workers take turns at other samples.
        return "recounted" if config.get("accumulation_args") else "resampled"

    def effect_on(self, value: int, config: Config, baseline: "Summary") -> Effect:
        # Trainer's schedule, evaluations, saves and end all count updates, and never batches.
        # But a custom loss may compare a batch's samples in a term that starts at zero, as KTO's.
        if baseline.environment.custom_trainer_loss is False:
            return "resampled"
        return self.effect(value, config)

    def hand_edit(self, value: int, config: Config) -> str:
        if flags := traded_flags(config):
            batch, accumulate = flags
            count = value * (accumulate.ranks or 1)
            return (
                f"# set {accumulate.name} to {count}, and {batch.name} so that their product "
                "stays the same"
            )
        return (
            "output = torch.cat([checkpoint(network, chunk, use_reentrant=False) "
            f"for chunk in inputs.tensor_split({value} // micro_batches)])  # inside forward"
        )

    def hand_edit_on(self, value: int, config: Config, baseline: "Summary") -> str | None:
        values = _new_values(traded_flags(config), value, baseline)
        if not values:
            return None
        prefixes = setup_of(baseline, self.key).flag_prefixes
        if values.keys() <= prefixes.keys():
            words = " ".join(f"{prefixes[name]}{new}" for name, new in values.items()).split()
            return f"# on the script's command line: {shlex.join(words)}"
        settings = " and ".join(f"{name} to {new}" for name, new in values.items())
        return f"# where the script gets its settings, set {settings}"

    def hand_code(self, value: int, config: Config) -> str | None:
        if not (flags := traded_flags(config)):
            return _SPLIT.format(steps=value)
        batch, accumulate = (canonical(flag.name) for flag in flags)
        count = value * (flags[1].ranks or 1)
        body = "return batch * accumulate, 1"
        if count > 1:
            body = (
                f'assert batch * accumulate % {count} == 0, "the global batch would change"\n'
                f"    return batch * accumulate // {count}, {count}"
            )
        return _TRADE.format(batch=batch, accumulate=accumulate, body=body)

    def in_framework(self, value: int, config: Config, framework: str) -> str | None:
        setting = {
            "transformers": f"TrainingArguments(gradient_accumulation_steps={value})",
            "lightning": f"Trainer(accumulate_grad_batches={value})",
            "accelerate": f"Accelerator(gradient_accumulation_steps={value})",
        }.get(framework)
        # A framework's accumulation is no split inside `forward`: it may change the loss.
        if setting and config.get("accumulation_args"):
            return f"{setting}  # with the batch size that keeps their product"
        return None

    def warning(self, value: int, config: Config) -> str | None:
        if config.get("accumulation_args"):
            return (
                "Whatever the script counts in batches, and what it does with the last samples "
                "of an epoch, follows the new batch size. So does a loss that is averaged over "
                "each micro-batch's tokens, or compares its samples. `autotune verify` shows that, "
                "unless the term is still near zero in the first updates."
            )
        return "A forward hook on an inner module runs for each part, and again to recompute it."

    def candidates(self, baseline: "Summary") -> Sequence[int]:
        setup = setup_of(baseline, self.key)
        if setup.batch_norm:
            self.decline(BATCH_NORM)
        own, batch = setup.micro_batches, micro_batch_size(baseline)
        finer = [own * parts for parts in (2, 4) if batch is None or batch >= parts]
        if batch is None or not recognised_flags(baseline):
            return finer
        coarser = [steps for steps in range(1, own) if own * batch % steps == 0]
        halfway = [steps for steps in coarser[1:] if steps <= own / 2][-1:]
        return [*coarser[:1], *halfway, *finer]

    def can_switch(self, value: int, config: Config, baseline: "Summary") -> bool:
        return _splits_live(config, baseline)

    def shrink(self, value: int, footprint: Footprint, baseline: "Summary") -> None:
        footprint.activations *= setup_of(baseline, self.key).micro_batches / value

    def gain(self, value: int, summary: "Summary") -> float:
        setup = summary.setup
        if setup is None or value > setup.micro_batches:
            return 0.0
        syncs = max(1 - value / max(setup.gradient_syncs, 1), 0)
        passes = (1 - value / setup.micro_batches) * _FIXED_COST_OF_A_PASS
        waits = share_of(summary, "comm_transfer", "comm_wait")
        return syncs * waits + passes * share_of(summary, *COMPUTE)

    def normalise(self, config: dict[str, Any], baseline: "Summary") -> None:
        own = baseline.setup.micro_batches if baseline.setup else None
        if config.get(self.key, own) == own:
            config.pop(self.key, None)
            config.pop("accumulation_args", None)
        elif written := config.get("accumulation_args"):
            config["accumulation_args"] = with_ranks(written, baseline)
        elif written is None:
            found = recognised_flags(baseline) or []
            if _new_values(list(map(TradedFlag.parse, found)), config[self.key], baseline):
                config["accumulation_args"] = found

    def prepare(self, value: int, config: Config, patcher: "Patcher") -> None:
        if flags := [flag.in_this_job() for flag in traded_flags(config)]:
            names, change = [flag.name for flag in flags], partial(self._traded, flags, value)
            rewrite_flags(patcher, self.key, names, change)
            rewrite_variables(patcher, self.key, names, change)

    def install(self, value: int, config: Config, runtime: "Runtime") -> None:
        if flags := traded_flags(config):
            from .check_flags import Trading

            Trading(value, flags, runtime)
        else:
            from .split_forward import Splitting

            Splitting(value, runtime)

    def _traded(
        self, flags: list[TradedFlag], steps: int, batch: object, accumulate: object
    ) -> tuple[int, int] | None:
        if batch is None or accumulate is None:
            return None  # The script may yet fill it in from a config file.
        if not (str(batch).isdecimal() and str(accumulate).isdecimal()):
            self.decline(f"the script's flags are {batch!r} and {accumulate!r}, not whole numbers")
        try:
            return traded_values(flags, int(str(batch)), int(str(accumulate)), steps)
        except ValueError as error:
            self.decline(str(error))


class AccumulationArgs(Knob[Sequence[str]]):
    """Names the flags through which `accumulation_steps` acts. Empty, it acts inside `forward`."""

    key = ARGS_KEY
    switches = "step"

    def check(self, value: object) -> None:
        if isinstance(value, list | tuple) and all(map(is_flag_name, value)):
            flags = traded_flags({self.key: value})
            distinct = {canonical(flag.name) for flag in flags if flag.ranks != 0}
            if len(value) in (0, 2) and len(distinct) == len(value):
                return
        raise ValueError("must be the script's batch flag and its accumulation flag, as a list")

    def conflict(self, value: Sequence[str], config: Config) -> str | None:
        if value and "accumulation_steps" not in config:
            return "it does nothing without `accumulation_steps`"
        return None

    def hand_edit(self, value: Sequence[str], config: Config) -> str:
        steps = config.get(AccumulationSteps.key)
        return AccumulationSteps().hand_edit(steps, config) if steps else "# nothing to change"

    def hand_edit_on(self, value: Sequence[str], config: Config, baseline: "Summary") -> str | None:
        return AccumulationSteps().hand_edit_on(
            config.get(AccumulationSteps.key, 0), config, baseline
        )

    def hand_code(self, value: Sequence[str], config: Config) -> str | None:
        steps = config.get(AccumulationSteps.key)
        return AccumulationSteps().hand_code(steps, config) if steps else ""

    def can_switch(self, value: Sequence[str], config: Config, baseline: "Summary") -> bool:
        return _splits_live(config, baseline)

    def install(self, value: Sequence[str], config: Config, runtime: "Runtime") -> None:
        return


def _splits_live(config: Config, baseline: "Summary") -> bool:
    return not (config.get(ARGS_KEY) or runs_compiled(config, baseline))


def traded_flags(config: Config) -> list[TradedFlag]:
    return [TradedFlag.parse(text) for text in config.get(AccumulationArgs.key, ())]


def _new_values(flags: list[TradedFlag], steps: int, baseline: "Summary") -> dict[str, int]:
    """By the baseline's names for the flags. Empty if it lacks one, or they do not divide."""
    names = [name for flag in flags if (name := recorded_name(flag.name, baseline))]
    if len(names) < 2 or baseline.setup is None:
        return {}
    batch, accumulate = (baseline.setup.flags[name] for name in names)
    try:
        return dict(zip(names, traded_values(flags, batch, accumulate, steps), strict=True))
    except ValueError:
        return {}
