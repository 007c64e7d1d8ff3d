"""Times a script in the launches that take its fingerprint, and compares two such timings."""

import dataclasses
import shutil
import statistics
from pathlib import Path

from ..analysis.job import Job
from ..errors import AutotuneError
from ..knobs.base import Config
from ..launch.local.results import read_records
from ..probes.fingerprint.format import Request
from ..probes.schedule import MIN_WARMUP, Window
from ..reports.record import Timing
from ..reports.units import format_ms, format_speedup
from ..search.intervals import Ratio, unpaired
from ..verification.runner import RunFailed, Runner, read_run
from ..verification.runs import Run

LAUNCHES = 3
# Launches in a row share the machine's state: its clocks, its page cache and its neighbours. This
# much is allowed for what they all had otherwise than the record's. Nothing here can measure it.
_DRIFT = 1.1
_WINDOW = Window(seconds=2.0, min_steps=12, traced_steps=0)
_FEWEST_STEPS = 6


class TimingRunner:
    def __init__(self, runner: Runner, config: Config) -> None:
        """Only launches with `config` are timed."""
        self.timing = Timing(step_ms=[])
        self._runner, self._config = runner, config

    def run(self, title: str, config: Config, request: Request) -> Run:
        """A run with its own draws and start goes on after its fingerprint, and is timed."""
        altered = request.draws != "natural" or request.start or request.float32 or request.smooth
        if altered or config != self._config:
            return self._runner.run(title, config, request)
        recorded = request.updates + 1
        window = dataclasses.replace(_WINDOW, least_warmup=recorded + MIN_WARMUP)
        try:
            folder = self._runner.launch(title, config, request, window)
        except RunFailed as error:
            if error.failure.declined:
                raise
            # A difference in the first updates says more than the failure that it leads to later.
            return self._runner.run(title, config, request)
        self._read(folder, after=recorded)
        return read_run(folder)

    def complete(self) -> None:
        """Launch the script until it has been timed often enough."""
        for _ in range(LAUNCHES - len(self.timing.step_ms)):
            self._read(self._runner.launch("timing", self._config, None, _WINDOW), after=None)

    def _read(self, folder: Path, after: int | None) -> None:
        """Steps up to `after` are slowed by the fingerprint. A short script may have no others."""
        try:
            records = read_records(folder)
            job = Job(records, {})
        except AutotuneError:
            return
        finally:
            shutil.rmtree(folder / "records", ignore_errors=True)
        first = records[0]
        enough = len(job.rows) >= _FEWEST_STEPS or not first.cut_short
        if after is None or (first.warmup_steps > after and enough):
            self.timing = Timing(
                step_ms=[*self.timing.step_ms, round(job.step_ms, 4)],
                torch=first.torch,
                device_name=first.device_name,
                cpus=first.cpus,
            )


def speedup(before: Timing, after: Timing) -> Ratio | None:
    if not (before.step_ms and after.step_ms):
        return None
    ratio = unpaired(before.step_ms, after.step_ms)
    return Ratio(ratio.estimate, ratio.low / _DRIFT, ratio.high * _DRIFT)


def describe_speedup(ratio: Ratio | None, before: Timing, after: Timing) -> str:
    if ratio is None:
        return "The script ends too soon for its steps to be timed."
    head = "It is faster" if ratio.low > 1 else "It is slower"
    if ratio.low <= 1 <= ratio.high:
        head = "No change in speed shows"
    estimate, low, high = map(format_speedup, (ratio.estimate, ratio.low, ratio.high))
    old, new = (format_ms(statistics.geometric_mean(each.step_ms)) for each in (before, after))
    text = f"{head}: {estimate} the record's speed ({low} to {high}), from {old} to {new} a step."
    if (before.device_name, before.cpus) != (after.device_name, after.cpus):
        text += " The record was timed on other hardware, so that is not the edit's doing alone."
    return text
