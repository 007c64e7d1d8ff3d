"""What a search shows while it runs, on stderr: a live table, or a line a trial for a log."""

import time
from typing import Self

from rich.console import Console, Group
from rich.live import Live
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from ..launch.target import Target
from ..probes.status import Progress
from ..reports.redaction import for_terminal
from ..reports.search import SearchResult, Trial
from ..reports.units import format_config, format_list, format_ms, format_value, one_line
from ..search.progress import Outlook
from .output import say, say_relaunching, warn_of

_ROWS = 8


class SearchDisplay:
    def __init__(self) -> None:
        console = Console(stderr=True, highlight=False)
        self._spinner = Spinner("dots")
        self._trials: list[Trial] = []
        self._title = self._stage = ""
        self._ends: float | None = None
        # Few redraws: this process shares its cores with the ranks that are being timed.
        self._live = Live(
            console=console, transient=True, refresh_per_second=2, get_renderable=self._draw
        )
        self._is_live = console.is_terminal

    def __enter__(self) -> Self:
        if self._is_live:
            self._live.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._live.stop()

    def progress(self, title: str, progress: Progress) -> None:
        # A trial gets its line when it has ended.
        phase = title.partition(",")[0]
        is_new = phase != self._title.partition(",")[0] and not phase.startswith("Trial")
        if is_new and not self._is_live:
            say(f"{phase} ...{self._time_left()}")
        self._title, self._stage = title, progress.stage
        warn_of(progress)

    def relaunching(self, target: Target) -> None:
        say_relaunching(target)

    def planned(self, outlook: Outlook) -> None:
        say(f"{self.describe(outlook)}\n")

    def updated(self, result: SearchResult, seconds_left: float) -> None:
        result = for_terminal(result)
        if not self._is_live:
            for trial in result.trials[len(self._trials) :]:
                say("Trial {}: {}, {}: {}".format(*_cells(trial)))
        self._trials, self._ends = result.trials, time.monotonic() + seconds_left

    @staticmethod
    def describe(outlook: Outlook) -> str:
        outlook = for_terminal(outlook)
        step, sustained = format_ms(outlook.step_ms), format_ms(outlook.sustained_ms)
        if sustained != step:
            step += f", or {sustained} with its share of each epoch's restart, which trials count"
        lines = [f"A step takes {step}. {outlook.diagnosis}"]
        whole = f"about {_about(outlook.seconds)} in all"
        lines.append(f"Plan: up to {outlook.trials} trials and their verification, {whole}, of")
        lines += [
            f"  {name}: {', '.join(map(format_value, values))}"
            for name, values in outlook.values.items()
            if name not in outlook.idle
        ] or ["  no key, since none applies to this script"]
        if outlook.idle:
            lines.append(f"  and {format_list(outlook.idle)} only if the bottleneck moves there.")
        lines.append(
            "The time depends on what is found: a gain mostly takes one to four launches to "
            f"verify, of about {_about(outlook.launch_seconds)} each."
        )
        return "\n".join(lines)

    def _draw(self) -> Group:
        table = Table(box=None, padding=(0, 2, 0, 0), header_style="dim")
        for name in ("#", "step", "result", "config"):
            table.add_column(name, justify="right" if name in ("#", "step") else "left")
        ranked = sorted(self._trials, key=lambda t: (t.state != "complete", t.step_ms or 0))
        for place, trial in enumerate(ranked[:_ROWS]):
            table.add_row(*map(Text, _cells(trial)), style="" if place else "bold")
        status = f"{self._title}: {self._stage}" if self._title else "Starting"
        self._spinner.update(text=Text(status + self._time_left()))
        return Group(*([table] if ranked else []), self._spinner)

    def _time_left(self) -> str:
        left_s = self._ends - time.monotonic() if self._ends else 0
        return f" (about {_about(left_s)} left)" if left_s > 0 else ""


def _cells(trial: Trial) -> list[str]:
    step = "no time" if trial.step_ms is None else format_ms(trial.step_ms)
    state = trial.state.replace("_", " ")
    return [str(trial.number), step, state, one_line(format_config(trial.config))]


def _about(seconds: float) -> str:
    return f"{max(round(seconds / 5), 1) * 5} s" if seconds < 120 else f"{seconds / 60:.0f} min"
