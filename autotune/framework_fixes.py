"""A finding's fix in the words of the framework that drives the loop, and so owns the setting."""

import ast
import json
import math
import shlex
from collections.abc import Callable
from typing import NamedTuple

from .knobs import KNOBS
from .knobs.common.values import ddp_argument, training_loaders
from .reports.summary import Finding, Kind, Summary

# The share of the training time that saves may keep.
_SAVING_SHARE = 0.01


class _Fix(NamedTuple):
    code: str | None = None
    # Where the finding's own is in plain PyTorch's words.
    advice: str | None = None


def put_in_framework(finding: Finding, summary: Summary) -> None:
    if not summary.environment.frameworks:
        return
    # Trainer drives Accelerate, whose arguments a Trainer script does not contain.
    framework = summary.environment.frameworks[0]
    fix = _FIXES[finding.kind](finding, summary, framework) if finding.kind in _FIXES else _Fix()
    settings = [fix.code] if fix.code else _of_config(finding, framework)
    finding.advice = fix.advice or finding.advice
    if settings:
        finding.edit = "\n".join(settings)
        finding.flags = " ".join(filter(None, map(_as_flags, settings))) or None


def _of_config(finding: Finding, framework: str) -> list[str]:
    config = finding.config
    settings = (KNOBS[key].in_framework(value, config, framework) for key, value in config.items())
    return [setting for setting in settings if setting]


def _as_flags(setting: str) -> str | None:
    """`HfArgumentParser` has a flag for each of the arguments of `TrainingArguments`."""
    if not setting.startswith("TrainingArguments("):
        return None
    call = ast.parse(setting, mode="eval").body
    assert isinstance(call, ast.Call)
    words = []
    for keyword in call.keywords:
        value = ast.literal_eval(keyword.value)
        words += [f"--{keyword.arg}", json.dumps(value) if isinstance(value, dict) else str(value)]
    return shlex.join(words)


def _find_unused(finding: Finding, summary: Summary, framework: str) -> _Fix:
    if framework == "transformers":
        return _Fix("TrainingArguments(ddp_find_unused_parameters=False)")
    return _Fix(ddp_argument(framework, "find_unused_parameters=False"))


def _redundant_sync(finding: Finding, summary: Summary, framework: str) -> _Fix:
    return _Fix(
        KNOBS["defer_gradient_sync"].in_framework(True, finding.config, framework),
        "Sync the gradients only in the last micro-batch of an update.",
    )


def _duplicate_data(finding: Finding, summary: Summary, framework: str) -> _Fix:
    advice = "Let the framework split the DataLoader between the ranks."
    if framework == "accelerate":
        return _Fix("loader = accelerator.prepare(loader)", advice)
    if framework == "transformers":
        return _Fix("return self.accelerator.prepare(loader)  # in get_train_dataloader", advice)
    if any(loader.iterable for loader in training_loaders(summary)):
        return _Fix()  # Lightning leaves a stream to the script.
    return _Fix("Trainer(use_distributed_sampler=True)", advice)


def _straggler(finding: Finding, summary: Summary, framework: str) -> _Fix:
    by_turns = finding.evidence["pattern"] == "rotating"
    if framework != "transformers" or not by_turns or finding.cause not in ("forward", "backward"):
        return _Fix()
    return _Fix(
        'TrainingArguments(train_sampling_strategy="group_by_length")',
        f"{finding.advice} Trainer can group samples that have `input_ids` by length, which "
        "changes the batches (before transformers 5, with `group_by_length`).",
    )


def _checkpoint_stall(finding: Finding, summary: Summary, framework: str) -> _Fix:
    if framework == "lightning":
        code = KNOBS["async_checkpoint"].in_framework(True, finding.config, framework)
        return _Fix(code, "Write it in the background, or save less often.")
    if framework == "accelerate":
        return _Fix(advice=None if finding.config else "Call `accelerator.save_state` less often.")
    # A multiple of the script's own, which `load_best_model_at_end` ties to its evaluations.
    times = math.ceil((finding.cost_ms or 0) / summary.step_ms / _SAVING_SHARE)
    steps = times * round(float(finding.evidence["every_steps"] or 1))
    code = f'TrainingArguments(save_strategy="steps", save_steps={steps})'
    return _Fix(code, None if finding.config else "Save less often.")


def _memory_pressure(finding: Finding, summary: Summary, framework: str) -> _Fix:
    steps = finding.config.get("accumulation_steps")
    batch = next((loader.batch_size for loader in training_loaders(summary)), None)
    if not (steps and batch and summary.setup):
        return _Fix()
    smaller, rest = divmod(batch * summary.setup.micro_batches, steps)
    if rest:
        return _Fix()
    in_loader = f"  # and DataLoader(..., batch_size={smaller})"
    return _Fix(
        {
            "transformers": f"TrainingArguments(per_device_train_batch_size={smaller}, "
            f"gradient_accumulation_steps={steps})",
            "lightning": f"Trainer(accumulate_grad_batches={steps}){in_loader}",
            "accelerate": f"Accelerator(gradient_accumulation_steps={steps}){in_loader}",
        }[framework]
    )


# Where the fix by hand is not the finding's config, in the words that its knobs have for it.
_FIXES: dict[Kind, Callable[[Finding, Summary, str], _Fix]] = {
    "needless_find_unused": _find_unused,
    "redundant_gradient_sync": _redundant_sync,
    "duplicate_data": _duplicate_data,
    "straggler": _straggler,
    "checkpoint_stall": _checkpoint_stall,
    "memory_pressure": _memory_pressure,
}
