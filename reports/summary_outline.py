"""Puts a summary into words: the verdict and the findings, then the measurements."""

from .outline import Block, Item, Line, Section
from .rank_outline import rank_sections
from .summary import Finding, Summary
from .units import format_config, format_count, format_ms, format_ranks, format_speedup


def summary_outline(summary: Summary, max_ranks: int) -> list[Section]:
    sections = [
        Section(None, [Line(summary.verdict, "strong"), *describe_context(summary)]),
        Section("Findings", [describe_finding(finding, summary) for finding in summary.findings]),
        *rank_sections(summary, max_ranks),
        Section("Notes", [Line(note) for note in summary.notes]),
    ]
    return [section for section in sections if section.blocks]


def describe_context(summary: Summary) -> list[Block]:
    environment = summary.environment
    speed = f"{format_ms(summary.step_ms)} a step"
    if summary.samples_per_s is not None:
        digits = 0 if summary.samples_per_s >= 100 else 2
        speed += f", {summary.samples_per_s:,.{digits}f} samples/s"
    job = format_count(summary.world_size, "rank")
    if details := [fact for fact in (environment.device_name, environment.backend) if fact]:
        job += f" ({', '.join(details)})"
    lines: list[Block] = [
        Line(f"{speed}, over {format_count(summary.steps, 'step')} on {job}.", "quiet")
    ]
    if summary.compile_ms:
        took = f"torch.compile took {format_ms(summary.compile_ms)} before those steps"
        lines.append(Line(f"{took}, which is in none of these figures.", "quiet"))
    if environment.config:
        lines.append(Line(f"Measured with {format_config(environment.config)}.", "quiet"))
    return lines


def describe_finding(finding: Finding, summary: Summary) -> Item:
    head = f"{finding.severity}: {finding.kind}"
    if finding.ranks and summary.world_size > 1:
        everywhere = len(finding.ranks) == summary.world_size
        head += f" on {'all ranks' if everywhere else format_ranks(finding.ranks)}"
    if finding.cost_ms is not None:
        head += f", costs {format_ms(finding.cost_ms)} a step"
    details = []
    if finding.message not in summary.verdict:
        details.append(("what", finding.message))
    if finding.advice:
        details.append(("fix", finding.advice))
    if finding.edit:
        details.append(("by hand", finding.edit))
    if finding.flags:
        details.append(("as flags", finding.flags))
    if finding.config:
        details.append(("config", format_config(finding.config)))
    if finding.predicted_speedup is not None:
        how = "with this config" if finding.config else "if the cause is removed"
        details.append(("gain", f"{format_speedup(finding.predicted_speedup)} predicted {how}"))
    for refusal in finding.declined:
        ruled_out = format_config({refusal.key: refusal.value})
        details.append(("ruled out", f"{ruled_out}, since {refusal.reason}"))
    return Item(Line(head, finding.severity), details)
