"""Puts a search result into words."""

import shlex
from collections import defaultdict
from pathlib import Path

from .outline import MISSING, Block, Grid, Item, Line, Section
from .search import Change, Recommendation, SearchResult, Trial
from .search_status import status_blocks
from .units import (
    format_bytes,
    format_config,
    format_count,
    format_duration,
    format_ms,
    format_speedup,
    format_value,
)
from .verification import NEED_CONSENT, Effect

EFFECTS: dict[Effect, str] = {
    "exact": "the same gradients, up to rounding",
    "resampled": "the same data distribution, with other random draws",
    "reordered": "each epoch has the same samples in another order",
    "recounted": "the script's batch and accumulation flags change, and so may whatever it counts "
    "or averages in batches, such as a schedule or a term of its loss",
    "lossy": "less precise arithmetic, which can change the trained model",
}
MAX_REASON_CHARACTERS = 1000


def search_outline(
    result: SearchResult,
    max_trials: int | None = None,
    folder: Path = Path(),
    now: float | None = None,
) -> list[Section]:
    """Logs are named as paths under `folder`. Only a view that keeps up to date gives `now`."""
    recommended = result.recommended
    opening: list[Block] = [Line(result.verdict, "strong")]
    opening[:0] = [Line(warning, "warning") for warning in consent_warnings(recommended)]
    opening += [Line(fault, "warning") for fault in result.script_faults]
    opening += status_blocks(result, now)
    sections = [
        Section(None, opening),
        Section("Recommended", _recommendation(result, recommended)),
        Section("Best without loss of precision", _best_exact(result.best_exact)),
        Section("Offered", _offer(result), "needs your consent"),
        _trials(result, max_trials),
        Section("Failed and rejected trials", _failures(result, folder)),
        Section("Declined", _declined(result)),
        Section("Notes", [Line(note) for note in result.notes]),
        Section("Families", [Line(f"{f.name}: {f.status}: {f.reason}") for f in result.families]),
    ]
    return [section for section in sections if section.blocks]


def consent_warnings(chosen: Recommendation) -> list[str]:
    effects = {chosen.effect, *(change.effect for change in chosen.changes)}
    word = "offered" if chosen.needs else "recommended"
    return [
        f"The {word} config is {effect}: {EFFECTS[effect]}."
        + " Check the final quality." * (effect == "lossy")
        for effect in NEED_CONSENT
        if effect in effects
    ]


def describe_speedup(recommendation: Recommendation) -> str:
    if recommendation.speedup is None:
        return "not confirmed against the baseline"
    text = format_speedup(recommendation.speedup)
    if recommendation.speedup_interval:
        low, high = recommendation.speedup_interval
        # A proven gain must not read as none.
        lowest = f"{low:.3f}x" if 1 < low < 1.01 else format_speedup(low)
        text += f" (95% interval {lowest} to {format_speedup(high)})"
    return text


def describe_verification(recommendation: Recommendation) -> str:
    verification = recommendation.verification
    if verification is None:
        return "not run"
    outcome = "passed" if verification.passed else "FAILED"
    return f"{outcome} on {format_count(verification.updates, 'update')}. {verification.verdict}"


def describe_change(change: Change) -> list[tuple[str, str]]:
    details = [("effect", f"{change.effect}: {EFFECTS[change.effect]}")]
    if change.worth is not None:
        details.append(("worth", f"{format_speedup(change.worth)} over the same config without it"))
    if change.hand_edit:
        details.append(("by hand", change.hand_edit))
    if change.warning:
        details.append(("warning", change.warning))
    return details


def describe_outcome(result: SearchResult, chosen: Recommendation) -> list[tuple[str, str]]:
    baseline = result.baseline
    details = [
        ("speed-up", describe_speedup(chosen)),
        ("step", f"{format_ms(baseline.step_ms)} -> {format_ms(chosen.step_ms)}"),
    ]
    if baseline.peak_bytes is not None or chosen.peak_bytes is not None:
        peaks = f"{format_bytes(baseline.peak_bytes)} -> {format_bytes(chosen.peak_bytes)}"
        details.append(("peak memory", peaks))
    return [*details, ("verification", describe_verification(chosen))]


def describe_trial(result: SearchResult, trial: Trial) -> str:
    if trial.state != "complete":
        return trial.state.replace("_", " ")
    if not trial.config:
        return "baseline"
    if result.offered and trial.config == result.offered.config:
        return "offered"
    if trial.config == result.recommended.config:
        return "recommended"
    return "passed over" if trial.passed_over else "complete"


def failed_trials(result: SearchResult) -> list[Trial]:
    # A pruned trial was only slow, which its row already says.
    return [
        trial
        for trial in result.trials
        if trial.state != "pruned" and (trial.reason or trial.detail or trial.log or trial.output)
    ]


def _recommendation(result: SearchResult, chosen: Recommendation) -> list[Block]:
    if not chosen.config:
        return []
    details = {change.key: describe_change(change) for change in chosen.changes}
    changes = [
        Item(Line(format_config({key: value}), "strong"), details.get(key, []), ("by hand",))
        for key, value in chosen.config.items()
    ]
    outcome = Item(Line("Against the script's own settings"), describe_outcome(result, chosen))
    return [*changes, outcome]


def _offer(result: SearchResult) -> list[Block]:
    if result.offered is None:
        return []
    accept = ",".join(result.offered.needs)
    ways = f"To take it, train with offered.yaml. With --accept {accept}, a search recommends it."
    return [*_recommendation(result, result.offered), Line(ways)]


def offer_command(result: SearchResult, folder: Path = Path()) -> str:
    config = str(folder / "offered.yaml")
    return shlex.join(["autotune", "run", "--config", config, *result.command])


def _best_exact(best: Recommendation | None) -> list[Block]:
    if best is None:
        return []
    details = [("speed-up", describe_speedup(best)), ("verification", describe_verification(best))]
    return [Item(Line(format_config(best.config), "strong"), details if best.config else [])]


def _trials(result: SearchResult, limit: int | None) -> Section:
    def by_speed(trial: Trial) -> tuple[bool, float]:
        return trial.state != "complete", trial.step_ms or float("inf")

    def optional(trial: Trial) -> bool:
        chosen = describe_trial(result, trial) in ("recommended", "offered")
        return bool(trial.config) and not chosen

    kept = sorted(result.trials, key=lambda trial: (optional(trial), by_speed(trial)))[:limit]
    shown = sorted(kept, key=by_speed)
    rows = [
        [
            str(trial.number),
            MISSING if trial.step_ms is None else format_ms(trial.step_ms),
            MISSING if trial.peak_bytes is None else format_bytes(trial.peak_bytes),
            describe_trial(result, trial),
            format_config(trial.config),
        ]
        for trial in shown
    ]
    # Before the table, whose first rows they explain.
    blocks = _passed_over(shown)
    if rows:
        blocks.append(Grid(["#", "step", "peak", "result", "config"], rows, ("result", "config")))
    subtitle = f"{_effort(result)}, best first"
    if len(shown) < len(result.trials):
        subtitle += f"; {len(result.trials) - len(shown)} more in search.json"
    return Section("Trials", blocks, subtitle)


def _effort(result: SearchResult) -> str:
    if result.running:
        return f"{len(result.trials)} so far"
    text = f"{len(result.trials)} in {format_ms(result.wall_s * 1000)}"
    if (result.launches or 0) > 1:
        text += f" and {result.launches} launches"
    if result.estimate_s is not None:
        text += f", first estimated at {format_duration(result.estimate_s)}"
    return text


def _numbers(trials: list[Trial]) -> str:
    return ", ".join(f"#{trial.number}" for trial in trials)


def _passed_over(trials: list[Trial]) -> list[Block]:
    by_reason = defaultdict(list)
    for trial in trials:
        if trial.passed_over:
            by_reason[trial.passed_over].append(trial)
    blocks: list[Block] = []
    for reason, alike in by_reason.items():
        subject = f"Each of {_numbers(alike)}" if len(alike) > 1 else _numbers(alike)
        blocks.append(Line(f"{subject} timed faster, but not recommended: {reason}"))
    return blocks


def _failures(result: SearchResult, folder: Path) -> list[Block]:
    by_reason = defaultdict(list)
    for trial in failed_trials(result):
        by_reason[describe_trial(result, trial), trial.reason].append(trial)
    blocks: list[Block] = []
    for (outcome, reason), alike in by_reason.items():
        head = f"{_numbers(alike)} {outcome}" + (f": {_shorten(reason)}" if reason else "")
        logs = dict.fromkeys(str(folder / trial.log) for trial in alike if trial.log)
        blocks.append(Item(Line(head), [("log", log) for log in logs]))
    return blocks


def _shorten(reason: str) -> str:
    """Keep both ends: a traceback names its error last."""
    if len(reason) <= MAX_REASON_CHARACTERS:
        return reason
    half = MAX_REASON_CHARACTERS // 2
    return f"{reason[:half]} ... {reason[-half:]}"


def _declined(result: SearchResult) -> list[Block]:
    by_reason: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for declined in result.declined:
        values = by_reason[declined.reason][declined.key]
        # With no value, the whole key was declined.
        if declined.value is not None:
            values.append(format_value(declined.value))

    def name(key: str, values: list[str]) -> str:
        return f"{key}: {', '.join(values)}" if values else key

    return [
        Item(
            Line("; ".join(name(key, values) for key, values in keys.items())),
            [("why", reason)],
        )
        for reason, keys in by_reason.items()
    ]
