"""Asks the knobs about each config that a finding proposes, and drops what they decline."""

from collections.abc import Callable, Mapping, Sequence

from .analysis.summarize import summarize
from .analysis.traces import Trace
from .config import check_config
from .errors import Declined
from .framework_fixes import put_in_framework
from .knobs import KNOBS
from .knobs.common.values import training_loaders
from .knobs.dataloader.constants import OWN_ITERATOR, STATEFUL
from .probes.records import RankRecord
from .reports.summary import Environment, Finding, Refusal, Summary

# What goes wrong when the script is really started with this summary's configs.
DryRun = Callable[[Summary], Sequence[Refusal]]


def advise(
    records: Sequence[RankRecord],
    traces: Mapping[int, Trace],
    environment: Environment,
    notes: Sequence[str] = (),
    dry_run: DryRun | None = None,
) -> Summary:
    """`summarize`, again after each refusal: a finding may then propose its next best config."""
    refusals: list[Refusal] = []
    while True:
        summary = summarize(records, traces, environment, notes, refusals)
        found = _evident_refusals(summary) or (dry_run(summary) if dry_run else ())
        if not (new := [each for each in found if each not in refusals]):
            break
        refusals += new
    for finding in summary.findings:
        put_in_framework(finding, summary)
        _add_loader_edit(finding)
    return summary


def _add_loader_edit(finding: Finding) -> None:
    """What no key may set on a subclass of DataLoader still helps, if the script sets it."""
    for refusal in finding.declined:
        if refusal.reason in (STATEFUL, OWN_ITERATOR):
            edit = f"Or give the loader `{refusal.key}={refusal.value}` by hand"
            if refusal.reason == STATEFUL:
                edit += ", at the start of a run: its earlier checkpoints may not resume with that"
            finding.advice = f"{finding.advice} {edit}."
            return


def without_a_launch(summary: Summary) -> list[Refusal]:
    """Stands in for a dry run: rules out the values that ordinary datasets and losses decline."""
    stream = any(loader.iterable for loader in training_loaders(summary))
    reason = "only a dry run by `autotune profile` can show that this script allows it"
    return [
        Refusal(key=key, value=value, reason=reason)
        for finding in summary.findings
        for key, value in finding.config.items()
        if key in ("cache_dataset", "balance") or (stream and key == "num_workers" and value > 1)
    ]


def _evident_refusals(summary: Summary) -> list[Refusal]:
    """Those that take no launch to find."""
    refusals = []
    for finding in summary.findings:
        for key, value in finding.config.items():
            try:
                check_config({**summary.environment.config, key: value})
                KNOBS[key].candidates(summary)
            except Declined as declined:
                refusals.append(Refusal(key=key, value=value, reason=declined.reason))
    return refusals
