"""Puts a search's state into `search.json`, and writes the files beside it."""

from collections.abc import Iterator
from pathlib import Path
from typing import get_args

from msgspec.structs import replace

from .. import knobs
from ..knobs.by_hand import by_hand
from ..provenance import TunedOn
from ..reports import storage
from ..reports.page import write_page
from ..reports.recommended import recommended_yaml
from ..reports.search import Baseline, Change, Recommendation, SearchResult, Trial
from ..reports.summary import Summary
from ..reports.tensorboard import write_search_events
from ..reports.units import (
    format_config,
    format_count,
    format_list,
    format_ms,
)
from ..reports.verification import NEED_CONSENT, Effect
from .deciding import Decision
from .exploring import Explorer
from .families import families
from .finalist import Finalist
from .objective import baseline_window
from .verdict import has_answer, verdict_of
from .worth import worth_of

RESULT = "search.json"
RECOMMENDED = "recommended.yaml"
RECOMMENDED_EXACT = "recommended-exact.yaml"
OFFERED = "offered.yaml"
BY_HAND, BY_HAND_OFFERED = "by_hand.py", "by_hand_offered.py"


def so_far(explorer: Explorer) -> SearchResult:
    """Recommends nothing: no trial has been confirmed yet."""
    own, best = explorer.history.entries[0].trial, explorer.history.best()
    verdict = f"Not finished: nothing in {format_count(len(explorer.history), 'trial')} is better."
    if best and best.trial.config:
        verdict = (
            f"Not finished: the best so far is {format_config(best.trial.config)}, "
            f"at {format_ms(best.trial.step_ms)} a step, not yet confirmed."
        )
    errors = (each.message for each in explorer.baseline.findings if each.severity == "error")
    declined, baseline = explorer.space.declined, explorer.baseline
    result = SearchResult(
        verdict=verdict,
        command=explorer.runner.target.arguments(),
        world_size=explorer.baseline.world_size,
        baseline=Baseline(
            step_ms=own.step_ms, peak_bytes=own.peak_bytes, samples_per_s=own.samples_per_s
        ),
        recommended=Recommendation(config={}, step_ms=own.step_ms, peak_bytes=own.peak_bytes),
        trials=list(explorer.history),
        declined=[each for index, each in enumerate(declined) if each not in declined[:index]],
        wall_s=explorer.budget.spent_s(),
        launches=explorer.runner.launches,
        tuned_on=TunedOn(
            baseline.world_size, baseline.environment.device_name or "cpu"
        ).as_comment(),
        script_faults=[
            *(f"No setting mends this: {error}" for error in errors),
            *explorer.blocks.crashes.script_faults.values(),
        ],
        notes=list(explorer.runner.notes),
    )
    result.families = families(explorer, result, finished=False)
    return result


def final(explorer: Explorer, decision: Decision, interrupted: bool) -> SearchResult:
    result, chosen = so_far(explorer), decision.winner or decision.offered
    result.notes, result.interrupted = [*dict.fromkeys(decision.notes), *result.notes], interrupted
    if not decision.complete:
        cause = "The time ran out" if explorer.budget.ran_out else "The search stopped"
        cause = "The search was interrupted" if interrupted else cause
        held = "This is what had been verified by then, and its interval may be wider for it"
        more = "" if interrupted or not explorer.budget.ran_out else ", so raise --timeout"
        held = held if chosen else f"No gain had been verified by then{more}"
        result.notes.append(f"{cause} before it had done all that it would have. {held}.")
    if not (chosen or decision.complete):
        return result
    if chosen and chosen.baseline_ms:
        batch = explorer.baseline.global_batch
        result.baseline.step_ms = result.recommended.step_ms = chosen.baseline_ms
        result.baseline.samples_per_s = batch and batch * 1e3 / chosen.baseline_ms
    keep = result.recommended
    if result.trials[0].state == "complete":
        keep.speedup = 1.0
    if decision.winner:
        result.recommended = _recommendation(explorer, decision, decision.winner)
    if result.recommended.effect == "lossy":
        if decision.exact:
            result.best_exact = _recommendation(explorer, decision, decision.exact)
        elif result.trials[0].state == "complete":
            result.best_exact = keep
    if decision.offered:
        result.offered = _recommendation(explorer, decision, decision.offered)
    result.verdict = verdict_of(result, explorer.baseline, explorer.limit)
    result.families = families(explorer, result, finished=decision.complete)
    result.trials = list(_explained(explorer, decision))
    result.notes += [*_payback(explorer), *_caveats(explorer, result)]
    return result


def _explained(explorer: Explorer, decision: Decision) -> Iterator[Trial]:
    """Each with the reason why it is not recommended, if it is the faster."""
    history, winner = explorer.history, decision.winner
    chosen = winner.source.trial if winner else history.entries[0].trial
    # A trimmed config may have had a slower trial of its own, which is the one that is marked.
    marked = history.find(winner.config) if winner else None
    slowest_ms = max(chosen.step_ms or 0, (marked and marked.trial.step_ms) or 0)
    for trial in history:
        faster = trial.state == "complete" and (trial.step_ms or 0) < slowest_ms
        if winner and trial is chosen and trial.config != winner.config:
            why = "The recommended config is this one, less the changes that were not missed."
        elif not (faster and trial.config) or (winner and trial.config == winner.config):
            why = None
        elif decision.offered and (needs := history.consent.missing(trial.config)):
            why = f"It needs your consent, as it is {format_list(needs)}."
        elif (trial.step_ms or 0) >= (chosen.step_ms or 0):
            why = f"The recommended config was trimmed from #{chosen.number}, which is faster."
        elif not history.beats(trial, chosen):
            margin = history.margin(chosen.config, trial.config)
            why = f"Its lead is under {100 * (margin - 1):.2g}%."
        elif decision.complete:
            why = "Its lead was not confirmed when it was timed again."
        else:
            why = "The search ended before it was confirmed and verified."
        yield replace(trial, passed_over=why)


def _caveats(explorer: Explorer, result: SearchResult) -> Iterator[str]:
    window, steps = baseline_window(explorer.options), explorer.baseline.steps
    if steps < (window.steps or window.min_steps):
        yield (
            f"The script ends so soon that only {format_count(steps, 'step')} could be timed, so "
            "a gain may be missed or overstated. Give it more steps: trials end by themselves."
        )
    unmeasured = has_answer(result) and result.recommended.peak_bytes is None
    if explorer.options.memory_limit_bytes and unmeasured:
        yield "No memory peak could be measured, so --memory-limit was not checked."


def _payback(explorer: Explorer) -> Iterator[str]:
    """From the first trial that compiled, which paid the most."""
    trial = next((t for t in explorer.history if t.compile_ms and t.config.get("compile")), None)
    if trial is None or trial.compile_ms is None or trial.step_ms is None:
        return
    eager = explorer.history.find({k: v for k, v in trial.config.items() if k != "compile"})
    if eager is None or eager.trial.step_ms is None:
        return
    saved_ms = eager.trial.step_ms - trial.step_ms
    outcome = "Its steps were no faster, so that never pays."
    if saved_ms > 0:
        steps = format_count(max(round(trial.compile_ms / saved_ms), 1), "step")
        outcome = f"It saved {format_ms(saved_ms)} a step, so that pays after {steps}."
    yield f"Compiling took {format_ms(trial.compile_ms)} in trial {trial.number}. {outcome}"


def save_progress(folder: Path, result: SearchResult) -> None:
    storage.write(folder / RESULT, result)
    write_search_events(folder, result)


def save_result(folder: Path, result: SearchResult) -> None:
    save_progress(folder, result)
    write_page(folder, result)


def save_configs(folder: Path, result: SearchResult, baseline: Summary) -> None:
    # What an earlier run of this search recommended no longer holds.
    for name in (RECOMMENDED, RECOMMENDED_EXACT, OFFERED, BY_HAND, BY_HAND_OFFERED):
        (folder / name).unlink(missing_ok=True)
    configs = {
        RECOMMENDED: result.recommended if has_answer(result) else None,
        RECOMMENDED_EXACT: result.best_exact,
        OFFERED: result.offered,
    }
    for name, chosen in configs.items():
        if chosen:
            (folder / name).write_text(recommended_yaml(result, chosen), encoding="utf-8")
    for name, chosen in ((BY_HAND, result.recommended), (BY_HAND_OFFERED, result.offered)):
        if chosen and chosen.config:
            code = by_hand(chosen.config, baseline.environment.frameworks, baseline)
            (folder / name).write_text(code, encoding="utf-8")


def _recommendation(explorer: Explorer, decision: Decision, finalist: Finalist) -> Recommendation:
    config, ratio = finalist.config, finalist.ratio
    verification = explorer.prover.check(config)
    winners = decision.winners.values()
    worth = worth_of(finalist, winners, explorer.space, explorer.pairing.evidence)
    flags = [value for name, value in worth.items() if name not in config]
    if len(flags) == len(config.get("script_args", ())) == 1:
        worth["script_args"] = flags[0]
    effects = explorer.history.consent.effects(config)
    if verification.reorders and "num_workers" not in config and "script_args" in config:
        effects["script_args"] = "reordered"
    for key, effect in effects.items():
        # A value that could have changed the random draws may be shown not to have.
        if effect == "resampled" and verification.effect == "exact":
            effects[key] = "exact"
    if config.get("accumulation_args"):
        effects["accumulation_args"] = effects["accumulation_steps"]
    unproven = [effect for effect in effects.values() if effect in NEED_CONSENT]
    changes = [
        Change(
            key=knob.key,
            value=config[knob.key],
            effect=effects[knob.key],
            hand_edit=knob.hand_edit_on(config[knob.key], config, explorer.baseline)
            or knob.hand_edit(config[knob.key], config),
            worth=worth.get(knob.key),
            warning=knob.warning(config[knob.key], config),
        )
        for knob in knobs.used_by(config)
    ]
    return Recommendation(
        config=config,
        step_ms=finalist.step_ms,
        peak_bytes=finalist.peak_bytes,
        speedup=ratio.estimate if ratio else None,
        speedup_interval=(ratio.low, ratio.high) if ratio else None,
        effect=max([verification.effect, *unproven], key=get_args(Effect).index),
        verification=verification,
        changes=changes,
        needs=explorer.history.consent.missing(config),
    )
