"""Decides from the ranks' pulses whether a job has hung, and says where each rank stands."""

import textwrap
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...probes import status
from ...probes.status import Pulse
from ...reports.units import format_count, format_ranks
from ..plan import HANG_VARIABLE, hang_seconds

# Multiples of the patience: before the first update, when communicators are still being set up,
# and for a rank that is idle outside any collective, where it may be waiting for a slow disk.
_WHILE_STARTING, _OUTSIDE_COLLECTIVES = 4, 10
_STEPS_OF_PATIENCE = 10
_SILENT_AFTER_BEATS = 6
_GROUPS_SHOWN = 4
_UNEQUAL = "This happens when ranks have unequal numbers of batches, or call different collectives."


@dataclass
class Hang:
    headline: str
    detail: str
    # Those of the ranks that the headline blames.
    blamed: list[Pulse]


class Watchdog:
    """Goes by this node's clock alone."""

    def __init__(self, folder: Path, clock: Callable[[], float] = time.monotonic) -> None:
        self._folder, self._clock = folder, clock
        self._patience_s = hang_seconds()
        self._heard: dict[int, tuple[int, float]] = {}
        self._pulses: list[Pulse] = []
        self._next_listen = clock()

    def listen(self) -> None:
        if self._clock() < self._next_listen:
            return
        self._next_listen = self._clock() + status.beat_seconds(len(self._pulses)) / 2
        self.hear(status.read_pulses(self._folder))

    def hear(self, pulses: list[Pulse]) -> None:
        """The latest of each rank."""
        self._pulses = pulses
        for pulse in self._pulses:
            if self._heard.get(pulse.rank, (None,))[0] != pulse.beat:
                self._heard[pulse.rank] = (pulse.beat, self._clock())

    def saving(self, but: int | None) -> bool:
        """Whether any rank that still answers has yet to write what it measured."""
        return any(not (p.saved or p.rank == but or self._silent(p)) for p in self._pulses)

    def lingers(self) -> bool:
        """Whether training ended long ago on every rank, and only its processes will not."""
        pulses, limit = self._pulses, self._patience_s * _OUTSIDE_COLLECTIVES
        over = all(p.ended and p.updates and self._still_s(p) > limit for p in pulses)
        return over and self._all_heard()

    def hang(self) -> Hang | None:
        pulses = self._pulses
        running = [pulse for pulse in pulses if not pulse.ended]
        if not running or not self._all_heard():
            return None
        outside = [pulse for pulse in running if self._silent(pulse) or not pulse.waits_in]
        training = any(pulse.updates for pulse in pulses)
        if outside and not training:
            return None
        factor = _OUTSIDE_COLLECTIVES if outside else 1 if training else _WHILE_STARTING
        step_s = max(pulse.step_s or 0 for pulse in pulses)
        still_s = min(map(self._still_s, running))
        if still_s < max(factor * self._patience_s, _STEPS_OF_PATIENCE * step_s):
            return None
        groups = self._groups()
        blamed = next((group for group in groups if group[0] in outside), None)
        blamed = blamed or min(groups, key=_suspicion)
        others = [group for group in groups if group is not blamed]
        headline = f"the job hung: {self._sentence(blamed)}"
        if others:
            headline += f", while {self._sentence(max(others, key=len))}"
        multiple = f"{factor} times " if factor > 1 else ""
        closing = (
            f"No rank had shown a sign of work for {still_s:.0f} s. The limit here is {multiple}"
            f"{HANG_VARIABLE}, which is {self._patience_s:g}, and at least {_STEPS_OF_PATIENCE} "
            "steps. Raise that variable to wait longer."
        )
        cause = [] if outside else [_UNEQUAL]
        return Hang(headline, "\n\n".join([*cause, self.rank_stacks(), closing]), blamed)

    def rank_stacks(self) -> str:
        """Empty unless some rank stands still."""
        if not any(pulse.stack or self._silent(pulse) for pulse in self._pulses):
            return ""
        groups = sorted(self._groups(), key=len)
        parts = [self._paragraph(group) for group in groups[:_GROUPS_SHOWN]]
        parts += [f"{self._sentence(group)}." for group in groups[_GROUPS_SHOWN:]]
        return "\n\n".join(part[0].upper() + part[1:] for part in parts)

    def _all_heard(self) -> bool:
        return bool(self._pulses) and len(self._pulses) >= self._pulses[0].world_size

    def _silent(self, pulse: Pulse) -> bool:
        limit_s = _SILENT_AFTER_BEATS * status.beat_seconds(pulse.world_size)
        return not pulse.ended and self._clock() - self._heard[pulse.rank][1] > limit_s

    def _still_s(self, pulse: Pulse) -> float:
        unheard_s = self._clock() - self._heard[pulse.rank][1]
        return unheard_s if pulse.ended or self._silent(pulse) else pulse.still_s

    def _groups(self) -> list[list[Pulse]]:
        groups: dict[Hashable, list[Pulse]] = {}
        for pulse in self._pulses:
            place = (self._sentence([pulse], named=False), *pulse.collectives[:1])
            groups.setdefault(place, []).append(pulse)
        return list(groups.values())

    def _sentence(self, group: Sequence[Pulse], named: bool = True) -> str:
        pulse, several = group[0], len(group) > 1
        who = format_ranks([each.rank for each in group]) if named else ""
        if self._silent(pulse):
            return f"{who} stopped responding"
        if pulse.ended:
            state = "ended"
        elif pulse.waits_in:
            state = f"{'wait' if several else 'waits'} in {pulse.waits_in} at {pulse.line}"
        else:
            doing = f"idle at {pulse.line}" if pulse.line else "at work"
            state = f"{'are' if several else 'is'} {doing}"
        return f"{who} {state} after {format_count(pulse.updates, 'update')}"

    def _paragraph(self, group: Sequence[Pulse]) -> str:
        pulse = group[0]
        hosts = {each.host for each in group}
        alone = len(hosts) == 1 < len({each.host for each in self._pulses})
        title = self._sentence(group) + (f", on {pulse.host}" if alone else "")
        if pulse.ended or self._silent(pulse) or not pulse.stack:
            return f"{title}."
        unfinished = "".join(f"unfinished: {each}\n" for each in pulse.collectives)
        return f"{title}:\n{''.join(pulse.stack)}{textwrap.indent(unfinished, '  ')}".rstrip()


def _suspicion(group: Sequence[Pulse]) -> tuple[bool, int, int, bool]:
    """Lowest for the ranks that have left the loop: ended, few, behind, or not in `backward`."""
    pulse = group[0]
    in_backward = any("backward" in frame for frame in pulse.stack)
    return not pulse.ended, len(group), pulse.updates, in_backward
