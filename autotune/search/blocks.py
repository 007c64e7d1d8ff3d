"""Times configs in short blocks, each beside another's, so that the machine's drift cancels."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from itertools import pairwise

from ..knobs.common.values import keeps_ahead, training_loaders
from ..probes.schedule import Window
from ..reports.summary import Summary
from .crashes import Crashes
from .objective import (
    CLEARLY_WORSE,
    block_steps,
    block_window,
    has_long_epochs,
    is_slow_by_chance,
    mean_budget_ms,
    period_of,
    queued_steps,
    step_series,
)
from .options import Options
from .space import MIN_GAIN, Space, identity
from .speedups import USUAL_PAIRS, Speedups, pairs_for_a_tie
from .trial_runner import Config, Measurement, TrialRunner

# An open comparison always gets the first number of pairs, and the second if time is to spare.
_MOST_PAIRS = USUAL_PAIRS, 12
# Until blocks have shown how far they differ, stretches of the baseline stand in for them.
_STEPS_A_STRETCH, _LEAST_FIRST_GAP = 4, 0.03
# A gap between blocks counts for at most this many medians.
_STRAY_GAP = 3.0
# Once the script has ended this many launches, only the pairs that are needed are timed: while
# exploring, while confirming, and while a likely gain would be lost without more.
_ENDS_TO_EXPLORE, _ENDS_TO_CONFIRM, _ENDS_TO_PROVE = 2, 4, 6
# In blocks: one for the baseline and each tier, and one to spare.
_ROOM_FOR_A_ROUND = 5
_TRIES_PAST_AN_EPOCH = 2
# For a switch, and for the ranks' records to be analysed, until blocks have shown it.
_OVERHEAD_S = 0.1


class Unusable(Exception):
    """A config that has run before fails."""

    def __init__(self, config: Config, measured: Measurement) -> None:
        assert measured.failure is not None
        super().__init__(f"when it was run again, {measured.failure.headline}")
        self.config, self.measured = config, measured


@dataclass
class Block:
    config: Config
    launch: int
    ms: float
    switched: bool
    peak_bytes: int | None
    # The step budget, as a mean over the ranks.
    budget_ms: dict[str, float]

    def ms_in(self, parts: Collection[str]) -> float:
        return sum(self.budget_ms.get(part, 0.0) for part in parts)


def speedup_in(parts: Collection[str], before: Block, after: Block) -> float:
    """Of the step, were the rest of it the same in both blocks."""
    before_ms, after_ms = before.ms_in(parts), after.ms_in(parts)
    rest_ms = (before.ms - before_ms + after.ms - after_ms) / 2
    return (before_ms + rest_ms) / (after_ms + rest_ms)


class Blocks:
    def __init__(
        self, runner: TrialRunner, space: Space, baseline: Summary, options: Options
    ) -> None:
        self._runner, self._space, self._baseline, self._options = runner, space, baseline, options
        self.timed: list[Block] = []
        self.crashes = Crashes(runner, space, baseline, options, self.add)
        # The configs whose workers have been seen to keep ahead.
        self._fed: list[Config] = []
        # What blocks took beside their steps, with the script's evaluations and saves.
        self._overheads_s = [_OVERHEAD_S]
        series = step_series(baseline)
        size = max(period_of(baseline, {}), _STEPS_A_STRETCH)
        paces = [sum(series[at : at + size]) for at in range(0, len(series) - size + 1, size)]
        gaps = [abs(math.log(after / before)) for before, after in pairwise(paces)]
        self._first_gap = max(statistics.fmean(gaps or [0]), _LEAST_FIRST_GAP)

    def measure(
        self, title: str, config: Config, to_beat_ms: float | None = None, traced: bool = False
    ) -> Measurement:
        known_ms = min((block.ms for block in self.of(config)), default=0.0)
        window = block_window(self._options, self._baseline, config, to_beat_ms, traced, known_ms)
        window.keeps_workers = config in self._fed and not traced
        launch, measured = self._runner.launches, self._within_an_epoch(title, config, window)
        if known_ms and not traced and measured.step_ms and measured.launch == launch:
            steps_s = block_steps(window, measured.step_ms) * measured.step_ms / 1e3
            self._overheads_s.append(max(measured.wall_s - steps_s, 0))
        if to_beat_ms and _may_mislead(measured, window, to_beat_ms):
            again = self.measure(title, config, traced=traced)
            again.compile_ms = measured.compile_ms or again.compile_ms
            return again
        self.add(config, measured)
        return measured

    def _within_an_epoch(self, title: str, config: Config, window: Window) -> Measurement:
        """The last steps of a long epoch wait for no worker, and share no core with one."""
        measured = self.crashes.measure(title, config, window)
        for _ in range(_TRIES_PAST_AN_EPOCH if has_long_epochs(self._baseline) else 0):
            if measured.drained and measured.summary and not measured.cut_short:
                drained, measured = measured, self.crashes.measure(title, config, window)
                measured.compile_ms = drained.compile_ms or measured.compile_ms
                measured.wall_s += drained.wall_s
        return measured

    def add(self, config: Config, measured: Measurement) -> None:
        summary, launch, ms = measured.summary, measured.launch, measured.step_ms
        if summary and ms:
            # A launch's first block is a cold start even if it had to be timed again.
            switched = any(block.launch == launch for block in self.timed)
            budget_ms = mean_budget_ms(summary)
            self.timed.append(Block(config, launch, ms, switched, measured.peak_bytes, budget_ms))
            self._note_workers(config, summary)

    def _note_workers(self, config: Config, summary: Summary) -> None:
        loaders = [each for each in training_loaders(summary) if each.num_workers]
        # Slow workers stall one step in each of their turns, which a shorter block may miss.
        whole_turn = all(summary.steps >= each.num_workers for each in loaders)
        if not (loaders and all(map(keeps_ahead, loaders))):
            self._fed = [each for each in self._fed if each != config]
        elif whole_turn and config not in self._fed:
            self._fed.append(config)

    def ms(self, title: str, config: Config) -> float:
        """For a config that has run before."""
        measured = self.measure(title, config)
        if measured.failure and measured.switched:
            measured = self.crashes.reproduce(config, measured) or self.measure(title, config)
        elif measured.failure and not config:
            measured = self.measure(title, config)
        if measured.step_ms is None:
            raise Unusable(config, measured)
        return measured.step_ms

    def rival_ms(self, title: str, config: Config) -> float:
        """One far slower than all its others is timed again: a lone stall is no other's gain."""
        slowest_ms = max((block.ms for block in self.of(config)), default=math.inf)
        ms = self.ms(title, config)
        stalled = ms > slowest_ms and self.speedups([ms / slowest_ms]).is_clear
        return self.ms(title, config) if stalled else ms

    def in_turn(
        self, title: str, configs: list[Config], timer: Callable[[str, Config], float] | None = None
    ) -> list[float]:
        """A block of each. Where the script ends in between, the first ones are timed again."""
        timer = timer or self.ms
        found = [(timer(title, config), self._runner.launches) for config in configs]
        return [
            ms if launch == found[-1][1] else timer(title, config)
            for config, (ms, launch) in zip(configs, found, strict=True)
        ]

    def has_job(self) -> bool:
        return self._last_of_running_job() is not None

    def can_switch(self) -> bool:
        """Whether a job is running that can take the script's own settings."""
        last = self._last_of_running_job()
        return last is not None and self._space.is_live(last.config)

    def just_before(self, title: str, config: Config) -> float:
        """The running job's last block if it is this config's, or else a new one."""
        last = self._last_of_running_job()
        return last.ms if last and last.config == config else self.rival_ms(title, config)

    def _last_of_running_job(self) -> Block | None:
        return self.timed[-1] if self.timed and self._runner.runs(self.timed[-1].launch) else None

    def of(self, config: Config) -> list[Block]:
        return [block for block in self.timed if block.config == config]

    def by_launch(self, config: Config, cold: bool = False) -> dict[int, float]:
        """With `cold`, only from the blocks that a launch began with."""
        launches = defaultdict(list)
        for block in self.of(config):
            if not (cold and block.switched):
                launches[block.launch].append(block.ms)
        return {launch: statistics.geometric_mean(each) for launch, each in launches.items()}

    def speedups(self, ratios: list[float]) -> Speedups:
        return Speedups(ratios, self.noise())

    def most_pairs(self, step_ms: float, spare_s: float) -> float:
        """Half of the spare time is left for later comparisons."""
        pairs = self.usual_pairs() + spare_s / 2 / (2 * self.seconds(step_ms))
        return min(max(pairs, _MOST_PAIRS[0]), _MOST_PAIRS[1])

    def usual_pairs(self, margin: float = MIN_GAIN) -> float:
        """For a change that makes no difference."""
        pairs = pairs_for_a_tie(self.noise(), margin)
        return min(max(pairs, 1), _MOST_PAIRS[0]) if self.are_cheap() else 1

    def are_cheap(self) -> bool:
        return self._runner.script_ends < _ENDS_TO_EXPLORE

    def allow_a_round(self, proves_a_gain: bool) -> bool:
        ends = self._runner.script_ends
        most = _ENDS_TO_PROVE if proves_a_gain else _ENDS_TO_CONFIRM
        return ends < most or (ends == most and self._has_room_for_a_round())

    def _has_room_for_a_round(self) -> bool:
        """Whether the running job will last, if it is as long as the one before."""
        counts, launch = Counter(block.launch for block in self.timed), self._runner.launches
        return counts[launch] + _ROOM_FOR_A_ROUND <= counts[launch - 1]

    def cheap_s(self) -> float:
        """About how long exploring can go on before the script has ended too often for repeats."""
        runner = self._runner
        launch_s = runner.script_s + (runner.startup_s or 0)
        return (_ENDS_TO_EXPLORE - runner.script_ends) * launch_s if self.are_cheap() else 0

    def noise(self, parts: Collection[str] = ()) -> float:
        """The standard deviation of a block, relative to the last of the same config.

        With `parts`, what those add to it.
        """
        last: dict[tuple[str, int], Block] = {}
        share = max(each.ms_in(parts) / each.ms for each in self.timed) if parts else 1
        gaps = [share * self._first_gap]
        for block in self.timed:
            key = identity(block.config), block.launch
            if before := last.get(key):
                ratio = speedup_in(parts, before, block) if parts else before.ms / block.ms
                gaps.append(math.log(ratio))
            last[key] = block
        # From the mean distance, which stray blocks move less than they would the squares.
        most = max(_STRAY_GAP * statistics.median_high(map(abs, gaps)), _LEAST_FIRST_GAP)
        return statistics.fmean(min(abs(gap), most) for gap in gaps) * math.sqrt(math.pi) / 2

    def seconds(self, step_ms: float, traced: bool = False) -> float:
        """What a block of such steps takes, with its share of a new launch if the script ends."""
        window = block_window(
            self._options, self._baseline, {}, None, traced, 0 if traced else step_ms
        )
        if traced or not self._fed:
            window.least_warmup = max(window.least_warmup, math.ceil(queued_steps(self._baseline)))
        own_s = statistics.fmean(self._overheads_s) + block_steps(window, step_ms) * step_ms / 1e3
        return own_s * (1 + (self._runner.startup_s or 0) / max(self._runner.script_s, own_s))


def _may_mislead(measured: Measurement, window: Window, to_beat_ms: float) -> bool:
    """For a trial's first block, which may be its only one."""
    if not (measured.summary and measured.step_ms):
        return False
    # It only started slowly, and the few steps since may have been fed from a queue.
    recovered = measured.gave_up and measured.step_ms < CLEARLY_WORSE * to_beat_ms
    return recovered or is_slow_by_chance(measured.summary, window, to_beat_ms)
