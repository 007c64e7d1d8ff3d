"""Says of each family of settings whether the search tried it, and why or why not."""

from ..reports.search import Family, SearchResult
from ..reports.units import format_config, format_list, format_value
from .exploring import Explorer
from .space import WORTHWHILE

FAMILIES = {
    "buckets": ("bucket_cap_mb", "gradient_as_bucket_view"),
    "workers": ("num_workers", "prefetch_factor", "persistent_workers"),
    "precision": ("precision",),
    "sharding": ("sharding",),
    "accumulation": ("accumulation_steps", "defer_gradient_sync"),
}


def families(explorer: Explorer, result: SearchResult, finished: bool) -> list[Family]:
    return [_family(name, explorer, result, finished) for name in FAMILIES]


def _family(name: str, explorer: Explorer, result: SearchResult, finished: bool) -> Family:
    keys, options, space = FAMILIES[name], explorer.options, explorer.space
    declined = [each for each in result.declined if each.key in keys]
    if tried := _values_tried(keys, explorer):
        outcome = _outcome(keys, result) if finished else "the search did not finish"
        return Family(name=name, status="tried", reason=f"{tried}; {outcome}")
    if any(space.allowed(key) for key in keys):
        return Family(name=name, status="skipped", reason=_untried(keys, explorer, finished))
    if declined:
        return Family(name=name, status="declined", reason=declined[0].reason)
    if options.knobs is not None and not {*keys} & {*options.knobs}:
        return Family(name=name, status="skipped", reason="--knobs leaves it out")
    return Family(name=name, status="skipped", reason="it has no value but the script's own")


def _values_tried(keys: tuple[str, ...], explorer: Explorer) -> str:
    """A trial that a key declined to start has tried nothing."""
    ran = [t for t in explorer.history if t.state != "rejected" or t.step_ms is not None]
    values = {
        key: dict.fromkeys(format_value(t.config[key]) for t in ran if key in t.config)
        for key in keys
    }
    return format_list([f"{key}: {', '.join(each)}" for key, each in values.items() if each])


def _outcome(keys: tuple[str, ...], result: SearchResult) -> str:
    taken: dict[str, object] = {}
    outcomes = []
    for word, chosen in (("recommended", result.recommended), ("offered", result.offered)):
        config = chosen.config if chosen else {}
        if part := {k: config[k] for k in keys if k in config and taken.get(k) != config[k]}:
            outcomes.append(f"{format_config(part)} is {word}")
            taken |= part
    if outcomes:
        return ", and ".join(outcomes)
    trials = [trial for trial in result.trials if {*keys} & {*trial.config}]
    if all(trial.state == "pruned" for trial in trials):
        return "it was slower"
    if any(trial.state in ("complete", "pruned") for trial in trials):
        return "it brought no reliable gain"
    return f"trial {trials[-1].number} is ruled out: {trials[-1].reason}"


def _untried(keys: tuple[str, ...], explorer: Explorer, finished: bool) -> str:
    if not {*keys} & {*explorer.relevant()}:
        return f"by the diagnosis, it could save under {WORTHWHILE:.0%} of a step"
    if not {*keys} & {*explorer.relevant(launches=True)}:
        return "by the diagnosis, it could save too little for the launch that it needs"
    if explorer.budget.ran_out:
        return "--timeout left no time for it"
    if len(explorer.history) >= explorer.options.trials:
        return f"--trials {explorer.options.trials} left no trial for it"
    if not finished:
        return "the search had not reached it"
    return "beside the fastest config, no value of it was both worth a trial and able to fit"
