"""A search's answer in a sentence or two."""

from ..reports.search import SearchResult
from ..reports.summary import Summary
from ..reports.units import (
    format_bytes,
    format_config,
    format_count,
    format_list,
    format_ms,
    format_speedup,
)

_MUCH_EVALUATION = 0.1


def has_answer(result: SearchResult) -> bool:
    """False if neither the script's own settings nor any that may be recommended fit in memory."""
    return bool(result.recommended.config) or result.trials[0].state == "complete"


def has_verdict(result: SearchResult) -> bool:
    """False for a search that was stopped before it had verified or ruled out a gain."""
    return bool(result.recommended.speedup or result.recommended.config or result.offered)


def verdict_of(result: SearchResult, baseline: Summary, limit: int | None) -> str:
    chosen = result.recommended if result.recommended.config else result.offered
    verdict = _verdict_with_offer(result) or _verdict(result, limit)
    return verdict + _with_evaluation(baseline, (chosen and chosen.speedup) or 1)


def _with_evaluation(baseline: Summary, speedup: float) -> str:
    """Where it recurs, as an agent's rollouts do, its share of the run is known."""
    found = (each for each in baseline.interruptions if each.kind == "evaluation")
    ms = sum(each.count * each.mean_ms for each in found if each.count > 1) / baseline.steps
    share = ms / (baseline.step_ms + ms)
    if speedup <= 1 or share < _MUCH_EVALUATION:
        return ""
    whole = 1 / (share + (1 - share) / speedup)
    return (
        f" That leaves out evaluation or rollouts, which take {share:.0%} of the run: "
        f"unless they gain too, {format_speedup(speedup)} is "
        f"{format_speedup(whole)} in all."
    )


def _verdict_with_offer(result: SearchResult) -> str | None:
    offered = result.offered
    if offered is None:
        return None
    config, step = format_config(offered.config), format_ms(offered.step_ms)
    terms = f"if you accept that it is {format_list(offered.needs)}"
    if not has_answer(result):
        return f"It fits only with {config}, at {step} a step, {terms}."
    if result.recommended.config:
        return f"{_verdict(result, None)} A step takes {step} with {config}, {terms}."
    return (
        f"{format_speedup(offered.speedup)} faster with {config}, {terms}: a step goes from "
        f"{format_ms(result.baseline.step_ms)} to {step}. Without consent, no gain was confirmed."
    )


def _verdict(result: SearchResult, limit: int | None) -> str:
    chosen, own = result.recommended, result.trials[0]
    trials, config = format_count(len(result.trials), "trial"), format_config(chosen.config)
    if not has_answer(result):
        peaks = [trial.peak_bytes for trial in result.trials if trial.peak_bytes]
        least = f" The least that a trial needed was {format_bytes(min(peaks))}." if peaks else ""
        within = f"in {format_bytes(limit)}" if limit else "in memory"
        return (
            f"Nothing in {trials} both fits {within} and is shown to train the same model.{least}"
        )
    if not chosen.config:
        return f"Keep your settings: nothing in {trials} is reliably faster."
    step = format_ms(chosen.step_ms)
    if own.step_ms is None:
        return f"The script runs out of memory as it is. It fits with {config}, at {step} a step."
    change = f"{format_ms(result.baseline.step_ms)} to {step}"
    if own.state != "complete":
        memory = f"{format_bytes(own.peak_bytes)} to {format_bytes(chosen.peak_bytes)}"
        return f"It fits with {config}: memory goes from {memory}, and a step from {change}."
    return f"{format_speedup(chosen.speedup)} faster with {config}: a step goes from {change}."
