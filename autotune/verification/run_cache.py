"""The runs that have been made of one script, so that each is made when first needed, and once."""

from collections.abc import Callable

from ..knobs.base import Config
from ..probes.fingerprint.format import Draws, Request
from ..reports.record import Steadying
from . import structure
from .runner import NoReference, RunFailed
from .runs import Run

# Takes a title too, and raises `RunFailed`.
Launch = Callable[[str, Config, Request], Run]

_TITLES: dict[Draws, str] = {
    "natural": "",
    "pinned": ", draws pinned",
    "fixed": ", noise fixed",
    "redrawn": ", other draws",
    "unrounded": ", autocast off",
}
_REPEATS = {0: "", 1: " again", -1: " once more"}
# How many overflows take a GradScaler from its first scale to none.
_HALVINGS = 16


class RunCache:
    def __init__(self, launch: Launch, reference: Config, updates: int) -> None:
        self.reference = dict(reference)
        self.updates = updates
        # See `Request` for both.
        self.fixes_seeds = False
        self.kept_seeds: list[int] | None = None
        # No config moves a dropout layer, but an edit may.
        self.locates_dropout = False
        # Of the config that is being checked: see `Knob.updates_to_react`.
        self.to_react = 0
        # Of the config's runs: see `Request.stream_workers`.
        self.stream_workers: int | None = None
        # Of all runs, and whether a comparison may ask for another instead of deciding.
        self.steadying, self.may_steady = Steadying(), True
        # Whether the reference has been seen to use autocast or TF32.
        self.rounds_coarsely = False
        self._launch = launch
        self._outlasts_overflows = False
        # By title, config and request.
        self._runs: dict[str, Run | RunFailed] = {}

    def request(self, draws: Draws, nudge: int = 0, start: int = 0) -> Request:
        request = Request(self.updates + self.to_react, draws, nudge, self.fixes_seeds, start=start)
        request.dropout_sites = self.locates_dropout and draws == "pinned" and not (nudge or start)
        request.kept_seeds = self.kept_seeds
        request.float32, request.smooth = self.steadying.float32, self.steadying.smooth
        return request

    def reference_run(self, draws: Draws, nudge: int = 0, start: int = 0) -> Run:
        request = self.request(draws, nudge, start)
        run = self.run_as_reference(title_of(f"reference{_REPEATS[nudge]}", request), request)
        self.rounds_coarsely |= run.autocasts or "tf32" in run.arithmetic
        return run

    def config_run(self, config: Config, draws: Draws, start: int = 0, again: bool = False) -> Run:
        request = self.request(draws, start=start)
        request.straggler, request.stream_workers = self.to_react > 0, self.stream_workers
        return self.run(title_of(f"config{_REPEATS[again]}", request), config, request)

    def run_as_reference(self, title: str, request: Request) -> Run:
        try:
            return self.run(title, self.reference, request)
        except RunFailed as error:
            raise NoReference(error.failure) from None

    def run(self, title: str, config: Config, request: Request) -> Run:
        key = repr((title, config, request))
        if key not in self._runs:
            try:
                self._runs[key] = self._launch(title, config, request)
            except RunFailed as error:
                self._runs[key] = error
        if isinstance(result := self._runs[key], RunFailed):
            raise result
        return result

    def has_ranks_alike(self) -> bool:
        """Ranks that differ by their random draws alone are alike once those are pinned."""
        return any(isinstance(run, Run) and run.ranks_alike for run in self._runs.values())

    def outlast_overflows(self, draws: Draws) -> None:
        """A GradScaler starts too high, and may skip every update that was asked for."""
        run = self.reference_run(draws)
        skipped = not run.ended and not any(step.has_gradient for step in run.steps)
        # A scaler would have kept the weights finite.
        if skipped and not (self._outlasts_overflows or run.first_not_finite()):
            self._outlasts_overflows = True
            self.updates += _HALVINGS

    def make_streams_repeatable(self) -> None:
        reference = self.reference_run("natural")
        if any(reference.streams) and not self.fixes_seeds:
            self.fix_seeds_unless_repeated(self.reference_run("natural", nudge=1), "natural")

    def fix_seeds_unless_repeated(self, run: Run, draws: Draws) -> None:
        """`run` leaves the streams alone, so one that gives it other samples seeds itself."""
        reference = self.reference_run(draws)
        check = structure.samples(reference, run)
        if check and not (check.passed or self.fixes_seeds):
            # A seed that comes again is not the clock's, and the ranks may rely on sharing it.
            self.fixes_seeds, self.kept_seeds = True, sorted(reference.seeds & run.seeds)


def title_of(subject: str, request: Request) -> str:
    title = subject + _TITLES[request.draws] + (", in float32" if request.float32 else "")
    title += ", smoothed" if request.smooth else ""
    return title + (", other first weights" if request.start else "")
