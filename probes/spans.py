"""Reads the timers' log, after the timed steps, into steps and their spans."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from .records import AMID_LOSS, GRADIENT_SYNC, Phase, Span, Step
from .runtime.clock import Clock, Mark, seconds_of

# What a span is: its phase, label and process group.
Kind = tuple[Phase, str, str]
Marks = list[tuple[Mark, Kind]]
# Labels of optimizer spans that may lie between a forward pass and its backward pass.
STEP, CLOSURE, ZERO_GRAD = "step", "closure", "zero_grad"
RESTART = "restart"
# Labels the end of a backward pass inside the one in which a gradient sync is due.
PERHAPS_SYNC = "perhaps_sync"
_OTHER: Kind = ("other", "", "")


class LogReader:
    """A log alternates between a mark and what happened then:

    - a `Kind`: a call began;
    - a number: a call ended, and so many are still open;
    - a list of one `Kind`: the rest of the open call is of that kind;
    - a `Step`: that step ended, and the next began;
    - `RESTART`: the step begins only now.
    """

    def __init__(self) -> None:
        self.steps: list[tuple[Step, Marks]] = []
        self._open: list[Kind] = [_OTHER]
        # Each starts a span of its kind.
        self._marks: Marks = []
        # Backward passes since the gradients were last used or cleared, and the most in this step.
        self._accumulated = self._micro_batches = 0
        self._reevaluating = False

    def read(self, log: list[Any]) -> None:
        """It may come in parts."""
        for mark, event in zip(log[::2], log[1::2], strict=True):
            if isinstance(event, tuple):
                self._began(event)
            elif isinstance(event, int):
                self._ended(event)
            elif event is RESTART:
                self._marks = []
            self._marks.append((mark, event[0] if isinstance(event, list) else self._open[-1]))
            if isinstance(event, Step):
                event.micro_batches, self._micro_batches = self._micro_batches, 0
                self.steps.append((event, self._marks))
                self._marks = self._marks[-1:]

    def _began(self, kind: Kind) -> None:
        outer = self._open[-1]
        if kind[0] == "comm" and outer[0] == "checkpoint":
            kind = outer  # A distributed checkpoint's collectives are part of saving.
        elif kind[0] == "backward" and not self._reevaluating:
            self._accumulated += 1
            self._micro_batches = max(self._micro_batches, self._accumulated)
            self._reevaluating = outer[1] == CLOSURE
        self._open.append(kind)

    def _ended(self, depth: int) -> None:
        for phase, label, _ in self._open[depth + 1 : depth + 2]:
            if phase == "optimizer" and label:
                self._accumulated, self._reevaluating = 0, False
        del self._open[depth + 1 :]


def spans_of(marks: Marks, pauses: list[tuple[Mark, Kind | None]], clock: Clock) -> list[Span]:
    """`pauses` are the beginnings and ends of all garbage collections."""
    starts = _with_pauses(marks, pauses) if pauses else marks
    spans = [
        Span(
            phase,
            (seconds_of(end) - seconds_of(start)) * 1e3,
            clock.device_ms(start, end),
            label,
            group,
        )
        for (start, (phase, label, group)), (end, _) in pairwise(starts)
    ]
    _place_syncs(spans)
    _count_loss_as_forward(spans)
    for span in spans:
        if span.phase != "comm" and span.label in (STEP, CLOSURE, ZERO_GRAD):
            span.label = ""
    return _merged(spans)


def _with_pauses(
    marks: Marks, pauses: list[tuple[Mark, Kind | None]]
) -> Iterator[tuple[Mark, Kind]]:
    first, last = seconds_of(marks[0][0]), seconds_of(marks[-1][0])
    inside = [pause for pause in pauses if first < seconds_of(pause[0]) < last]
    current = marks[0][1]
    for mark, kind in sorted([*marks, *inside], key=lambda entry: seconds_of(entry[0])):
        if kind and kind[0] != "gc":
            current = kind
        yield mark, kind or current


def _place_syncs(spans: list[Span]) -> None:
    """DDP waits at the end of the pass that has its last gradient. The others end at once."""
    ends: list[Span] = []
    for span in spans:
        if span.label == PERHAPS_SYNC or (ends and span.label == GRADIENT_SYNC):
            ends.append(span)
            sync, group = span.label == GRADIENT_SYNC, span.group
            span.phase, span.label, span.group = "backward", "", ""
            if sync:
                longest, ends = max(ends, key=lambda each: each.ms), []
                longest.phase, longest.label, longest.group = "comm", GRADIENT_SYNC, group


def _count_loss_as_forward(spans: list[Span]) -> None:
    """The loss is usually computed outside any module, between the model and `backward`."""
    gap: list[Span] | None = None
    for span in spans:
        if span.phase in ("forward", "backward"):
            for between in gap or ():
                between.phase = "forward"
            gap = [] if span.phase == "forward" else None
        elif (span.phase == "other" or span.label == CLOSURE) and gap is not None:
            gap.append(span)
        elif span.phase not in AMID_LOSS and span.label != ZERO_GRAD:
            gap = None


def _merged(spans: list[Span]) -> list[Span]:
    merged: list[Span] = []
    for span in spans:
        last = merged[-1] if merged else None
        if last and span.phase != "comm" and (last.phase, last.label) == (span.phase, span.label):
            timed_on_device = last.device_ms is not None or span.device_ms is not None
            last.device_ms = last.ms + span.ms if timed_on_device else None
            last.host_ms += span.host_ms
        else:
            merged.append(span)
    return merged
