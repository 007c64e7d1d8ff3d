"""Tells whose fault a failure in mid-run is: a config's, the script's own, or nobody's."""

import dataclasses
import math
import re
from collections.abc import Callable

from ..launch.local.failures import JobFailure
from ..probes.schedule import Window
from ..reports.summary import Summary
from ..reports.units import format_config, format_count
from .objective import block_window
from .options import Options
from .space import Space
from .trial_runner import Config, Measurement, TrialRunner

_TITLE = "Checking a failure"
# A switch may start a stream again, so the same place in the script can come at another update.
_FURTHER = 1.25
# How much slower than the baseline's the updates of a replay may be, before it counts as hung.
_SLOWEST = 10
# The other failures of a trial are taken for its config's.
_OWN_KINDS = "error", "hang", "timeout"


class Crashes:
    def __init__(
        self,
        runner: TrialRunner,
        space: Space,
        baseline: Summary,
        options: Options,
        on_block: Callable[[Config, Measurement], object],
    ) -> None:
        self._runner, self._space, self._baseline = runner, space, baseline
        self._options, self._on_block = options, on_block
        # How the script has failed with its own settings, and after how many updates.
        self._own: dict[str, int] = {}
        # The same, in words.
        self.script_faults: dict[str, str] = {}
        self._unexplained: list[tuple[Config, Measurement]] = []
        # The keys that may be behind a config's late failure, and that failure.
        self._suspects: list[tuple[set[str], Measurement]] = []
        # The most updates for which the script's own settings have been replayed.
        self._checked = 0

    def measure(self, title: str, config: Config, window: Window) -> Measurement:
        """The script's own failure counts as its end, so the block is timed in a new launch."""
        fixed = self._space.fixed_part(config)
        measured = self._runner.measure(title, config, fixed, window)
        if measured.failure and measured.switched:
            if self._is_own(measured):
                self._runner.script_ends += 1
                return self._runner.measure(title, config, fixed, window)
            self._unexplained.append((config, measured))
            if declined := measured.failure.declined:
                self._suspects.append(({declined.key}, measured))
        return measured

    def excuse(self) -> list[Config]:
        """The configs whose failure has turned out to be the script's own, each once."""
        found = [each for each in self._unexplained if self._is_own(each[1])]
        self._unexplained = [each for each in self._unexplained if each not in found]
        return [config for config, _ in found]

    def reproduce(self, config: Config, failed: Measurement) -> Measurement | None:
        """The failure from a cold start, if the config is to blame.

        It may have been an earlier config's doing, or lie at a place such as an epoch's end.
        """
        assert failed.failure is not None
        # Before the replay, which the time may cut short.
        self._suspects.append(({*config}, failed))
        unchecked = (
            f"A launch failed with {format_config(config)}, and the search ended before it had "
            f"found the cause: {failed.failure.headline}"
        )
        self._runner.notes[unchecked] = None
        again = self._replay(config, failed.updates)
        if not again.failure:
            self._suspects.pop()
            self._runner.notes[
                f"A launch failed once with {format_config(config)}, which got further from a "
                f"cold start: {failed.failure.headline}"
            ] = None
        blamed = self._blamed(config, again)
        del self._runner.notes[unchecked]
        return blamed

    def inherited(self, config: Config) -> Measurement | None:
        """Its failure where a config that shares a key with it has failed, if it is to blame."""
        ends = [
            failed.updates
            for keys, failed in self._suspects
            if keys & config.keys() and not self._is_own(failed)
        ]
        return self._blamed(config, self._replay(config, max(ends))) if ends else None

    def _blamed(self, config: Config, again: Measurement) -> Measurement | None:
        if not again.failure:
            return None
        # If the script's own settings do not fit, nothing can show that the failure is theirs.
        if again.failure.declined or self._baseline.environment.config:
            return again
        self._learn(self._replay({}, again.updates) if config else again)
        return None if self._is_own(again) else again

    def check_trials(self) -> None:
        """Trains the script's own settings as far as any launch that has failed in mid-run.

        The running job does for that, so a trial that fails still costs one launch.
        """
        failed = (each for _, each in self._unexplained)
        ends = [each.updates for each in failed if each.failure and each.failure.kind in _OWN_KINDS]
        if max(ends, default=0) > self._checked and not self._baseline.environment.config:
            self._learn(self._replay({}, max(ends), cold=False))

    def _learn(self, control: Measurement) -> None:
        if control.failure:
            signature = _signature(control.failure)
            self._own[signature] = control.updates
            self.script_faults[signature] = (
                f"The script fails by itself within {format_count(control.updates, 'update')}, "
                f"which the search took for its end: {control.failure.headline}"
            )

    def _is_own(self, failed: Measurement) -> bool:
        assert failed.failure is not None
        return self._own.get(_signature(failed.failure), math.inf) <= _FURTHER * failed.updates

    def _replay(self, config: Config, updates: int, cold: bool = True) -> Measurement:
        runner, window = self._runner, block_window(self._options, self._baseline, config)
        steps = max(math.ceil(_FURTHER * updates), window.min_steps)
        window = dataclasses.replace(window, steps=steps)
        usual_s = runner.timeout_s
        if cold:
            runner.stop()
        runner.timeout_s = usual_s and usual_s + _SLOWEST * steps * self._baseline.step_ms / 1e3
        try:
            measured = runner.measure(_TITLE, config, self._space.fixed_part(config), window)
        finally:
            runner.timeout_s = usual_s
        self._on_block(config, measured)
        if not config:
            self._checked = max(self._checked, updates)
        return measured


def _signature(failure: JobFailure) -> str:
    """Another rank may be the first to fail, at another step. A hang may come at any stage."""
    return failure.kind if failure.kind == "timeout" else re.sub(r"\d+", "", failure.headline)
