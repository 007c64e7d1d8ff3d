"""Whether a search is running, has ended or was killed, and how that is said."""

from typing import Literal

from .outline import Block, Item, Line
from .search import HEARTBEAT_S, Running, SearchResult
from .units import format_config, format_duration, format_ms

Status = Literal["running", "not responding", "interrupted", "finished"]

MAX_SILENCE_S = 4 * HEARTBEAT_S
_RESUME = "To resume it, run the same search with this folder as --output."


def search_status(result: SearchResult, now: float) -> Status:
    if result.running is None:
        return "interrupted" if result.interrupted else "finished"
    return "running" if now - result.running.written_at <= MAX_SILENCE_S else "not responding"


def status_blocks(result: SearchResult, now: float | None) -> list[Block]:
    """`now` is None for a report that is read later, and so cannot know how the search stands."""
    running = result.running
    if running is None:
        return [Line(_interrupted(result), "warning")] if result.interrupted else []
    if now is None:
        text = "The search was still running when this was written. The Autotune tab follows it."
        return [Item(Line(text, "warning"), [("phase", running.phase), *_figures(result)])]
    if search_status(result, now) == "running":
        times = [("phase", running.phase), *_times(result, running)]
        return [Item(Line("The search is running.", "strong"), [*times, *_figures(result)])]
    silence = format_duration(now - running.written_at)
    text = f"The search has written nothing for {silence}: it was probably killed. {_RESUME}"
    return [Item(Line(text, "warning"), [("last phase", running.phase), *_figures(result)])]


def _interrupted(result: SearchResult) -> str:
    if result.recommended.config:
        return f"The search was interrupted, and recommends what it had verified by then. {_RESUME}"
    return f"The search was interrupted before it could recommend a change. {_RESUME}"


def _times(result: SearchResult, running: Running) -> list[tuple[str, str]]:
    left = "not known until the baseline has been measured"
    if running.seconds_left is not None:
        left = f"about {format_duration(running.seconds_left)}"
    elapsed = format_duration(result.wall_s)
    if result.estimate_s is not None:
        elapsed += f", of {format_duration(result.estimate_s)} first estimated"
    return [("time left", left), ("elapsed", elapsed)]


def _figures(result: SearchResult) -> list[tuple[str, str]]:
    figures = [("trials", str(len(result.trials)))] if result.trials else []
    if result.baseline.step_ms is not None:
        figures.append(("baseline", f"{format_ms(result.baseline.step_ms)} a step"))
    timed = [trial for trial in result.trials if trial.state == "complete" and trial.step_ms]
    fastest = min(timed, key=lambda trial: trial.step_ms or 0, default=None)
    if fastest and fastest.config:
        text = f"{format_ms(fastest.step_ms)} a step, with {format_config(fastest.config)}"
        figures.append(("fastest so far", text))
    return figures
