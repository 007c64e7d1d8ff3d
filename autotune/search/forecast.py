"""How long the rest of a search will take, from the measured start-up and step times."""

import itertools
import math

from ..knobs import KNOBS
from ..knobs.common.values import on_cuda
from ..verification import streams
from ..verification.search_verifier import needs_own_draws
from ..verification.verifier import UPDATES
from .blocks import Blocks
from .budget import Budget
from .compile_time import CompileTime
from .consent import Tier
from .history import History
from .intervals import ERRORS_TO_PROVE, FEWEST_ROUNDS, ROUNDS_TO_PROVE, USUAL_ROUNDS
from .journal import Entry
from .proposals import Proposer
from .space import SMALL_GAIN, Space, choice_of, identity
from .trial_runner import Config, TrialRunner

# To export and read a trace, and to end a launch.
_TRACE_S, _STOP_S = 0.3, 0.5
# Of a step, whatever its findings promise together.
_LEAST_LEFT = 0.2
_TO_SPARE = 1.15
# Findings that promise this share of the step are taken to yield a gain.
_SURE_SAVING = 0.1
# Otherwise, the chance that each key yields one. With few keys, neither outcome may be far off.
_CHANCE_OF_A_KEY, _LEAST_CHANCE = 0.3, 0.5
# Beside the config's own: the reference twice, to see whether its order repeats, and both epochs.
_STREAM_LAUNCHES = 4
# For a deep net: steadied runs with the noise floor that calls for them, or else a flipped ReLU.
# `--timeout` keeps time for the first, since time for the second would leave none for trials.
_STEADYING_LAUNCHES, _FLIP_LAUNCHES = 3, 6


class Forecast:
    def __init__(
        self,
        runner: TrialRunner,
        space: Space,
        history: History,
        blocks: Blocks,
        proposer: Proposer,
        budget: Budget,
        compile_time: CompileTime,
    ) -> None:
        assert history.anchor is not None
        self._runner, self._space, self._history = runner, space, history
        self._blocks, self._proposer, self._budget = blocks, proposer, budget
        self._anchor, self._compile_time = history.anchor, compile_time

    def trial_s(self, launches: bool = False) -> float:
        step_ms = self._best_ms()
        return self.verifying_s() + _TRACE_S if launches else self._trial_s(step_ms)

    def verifying_s(self, step_ms: float | None = None) -> float:
        """One config's cold start, with its fingerprint and its block."""
        step_ms = step_ms or self._best_ms()
        return self._launch_s(step_ms) + self._blocks.seconds(step_ms)

    def closing_s(
        self,
        rounds: float = FEWEST_ROUNDS,
        at_best: bool = False,
        configs: list[Config] | None = None,
    ) -> float:
        """What to keep back to confirm and verify `configs`, the best so far, or a winner to come.

        With `at_best`, one config passes at its first launch.
        """
        configs = configs or self._finalists() or [{}]
        rounds_s = self._rounds_s(self._best_ms(), len(configs), rounds)
        launches = self._launches_to_verify(configs, _STEADYING_LAUNCHES)
        launches += _STREAM_LAUNCHES * self._reorder(configs)
        compiling_s = (min if at_best else sum)(map(self._compile_time.to_verify, configs))
        verifying_s = (1 if at_best else launches) * self.verifying_s()
        return _TO_SPARE * (rounds_s + verifying_s + compiling_s)

    def rounds_to_keep(self) -> float:
        """On a noisy machine, the fewest rounds would not prove even a large gain."""
        needed = max(map(self._rounds_to_prove, self._history.bests()), default=0)
        return min(max(needed, FEWEST_ROUNDS), 2 * USUAL_ROUNDS)

    def whole_s(self, most_trials: int) -> float:
        """All that is still to come, were the diagnosis right."""
        history, left = self._history, max(most_trials - len(self._history), 0)
        best = history.best(Tier.RECOMMENDED)
        if best is None:
            return left / 2 * self.trial_s(launches=True) + self.closing_s()
        summary = history.summary(best)
        tried = {name for trial in history for name in choice_of(trial.config)}
        untried = self._space.values.keys() - tried if left else set()
        remedies = [each for each in summary.findings if each.config.keys() & untried]
        saved = sum(1 - 1 / (each.predicted_speedup or 1) for each in remedies)
        step_ms = self._best_ms() * max(1 - saved, _LEAST_LEFT)
        apart = self._own_launches(left)
        names = set(filter(self._switches, self._proposer.relevant(summary, launches=True)))
        room = left - len(apart) if names else 0
        firsts = min(len(names - tried) + len(remedies), room)
        # The sampler often runs out of mixes before it does of patience.
        trials = min(firsts + self._proposer.patience_left(len(names)) / 2, room)
        wanted = {key: value for each in remedies for key, value in each.config.items()}
        finalists, to_come = self._finalists(), self._winners_to_come(wanted, names & untried)
        # A winner to come is weighed and confirmed in rounds only if a job can switch to it.
        winners = finalists or (to_come if names else [])
        exploring_s, pairs = self._exploring(step_ms, firsts, trials, winners)
        configs = [*winners, *apart[:1]]
        sure = bool(saved >= _SURE_SAVING or finalists)
        if sure and firsts:
            exploring_s += self._small_gains_s((names & untried) - wanted.keys(), step_ms, winners)
        rounds = self._rounds_to_come(pairs, sure) if winners else 0
        rounds_s = self._rounds_s(step_ms, len(winners), rounds)
        chance = 1 if sure else max(1 - (1 - _CHANCE_OF_A_KEY) ** len(names), _LEAST_CHANCE)
        if_deep = (_STEADYING_LAUNCHES + _FLIP_LAUNCHES) / 2
        launches = chance * self._launches_to_verify(configs, if_deep) + len(apart)
        verifying_s = launches * self.verifying_s(step_ms) + self._epochs_s(configs, step_ms)
        # It is the last key to be tried, and on a GPU it mostly gains.
        if "compile" in names & untried and firsts < room:
            configs = [{**each, "compile": True} for each in configs]
        return exploring_s + rounds_s + verifying_s + self._compiling_s(configs, chance)

    def _compiling_s(self, winners: list[Config], chance: float) -> float:
        time = self._compile_time
        return sum(time.to_run(each) + chance * time.to_verify(each) for each in winners)

    def _winners_to_come(self, remedies: Config, names: set[str]) -> list[Config]:
        """One that needs no consent, and one above it where the diagnosis or the user asks."""
        space = self._space
        hoped = {name: space.allowed(name)[0] for name in names if space.allowed(name)}
        asked = {k: v for k, v in hoped.items() if space.tier(k, v) is Tier.RECOMMENDED}
        whole = asked | remedies
        lossless = {k: v for k, v in whole.items() if space.tier(k, v) is Tier.LOSSLESS}
        has_both = any(space.tier(k, v) is Tier.LOSSLESS for k, v in (hoped | whole).items())
        return [lossless, whole] if has_both and whole != lossless else [whole]

    def _exploring(
        self, step_ms: float, firsts: int, trials: float, winners: list[Config]
    ) -> tuple[float, float]:
        """The seconds of live trials and of weighing the changes, and the pairs that each gets."""
        changes = sum(len(each) for each in winners if len(each) > 1)
        weighing_s = changes * 2 * self._blocks.seconds(step_ms)
        pairs = self._blocks.usual_pairs()
        seconds = trials * self._trial_s(step_ms, pairs) + weighing_s
        if (cheap_s := self._blocks.cheap_s()) < seconds:
            pairs, seconds = 1, max(firsts * self._trial_s(step_ms), cheap_s)
        if trials and not self._blocks.has_job():
            seconds += self._runner.startup_s or 0
        return seconds, pairs

    def _small_gains_s(self, names: set[str], step_ms: float, winners: list[Config]) -> float:
        """On top of a winner some keys have half the margin, and so take more pairs."""
        keys = sum(KNOBS[name].leaves_draws for name in names & KNOBS.keys())
        pairs = self._blocks.usual_pairs(SMALL_GAIN) - self._blocks.usual_pairs()
        # One that gains is timed on the next winner too.
        tiers = 1 + _LEAST_CHANCE * (len(winners) > 1)
        return keys * tiers * pairs * 2 * self._blocks.seconds(step_ms)

    def _rounds_to_come(self, pairs: float, sure: bool) -> float:
        """Unless a gain is `sure` there may be a small one, which takes more."""
        rounds = max(pairs, FEWEST_ROUNDS) if sure else USUAL_ROUNDS * pairs
        for each in self._history.bests():
            if_lucky = min(self._rounds_to_prove(each, was_lucky=True), USUAL_ROUNDS * pairs)
            rounds = max(rounds, self._rounds_to_prove(each), if_lucky)
        return rounds

    def _rounds_to_prove(self, best: Entry, was_lucky: bool = False) -> float:
        """Were its trial right, or had each of its changes gained a block's noise by chance."""
        gain = math.log((self._anchor.trial.step_ms or 1) / (best.trial.step_ms or 1))
        if gain <= 0 or not self._space.is_live(best.trial.config):
            return 0
        noise = self._blocks.noise()
        gain -= was_lucky * noise * len(choice_of(best.trial.config))
        rounds = 2 * (ERRORS_TO_PROVE * noise / gain) ** 2 if gain > 0 else math.inf
        return min(rounds, ROUNDS_TO_PROVE)

    def _own_launches(self, most: int) -> list[Config]:
        """Every value that the user tunes gets one. Otherwise a key's first mostly settles it."""
        found: dict[str, Config] = {}
        for config in itertools.islice(self._proposer.launches(sampled=False), most):
            fixed = choice_of(self._space.fixed_part(config))
            tuned = {name: fixed[name] if name in self._space.tuned else None for name in fixed}
            found.setdefault(identity(tuned), config)
        return list(found.values())

    def _switches(self, name: str) -> bool:
        return not all(self._space.needs_launch(name, each) for each in self._space.allowed(name))

    def _epochs_s(self, configs: list[Config], step_ms: float) -> float:
        """To compare a stream's epoch under other workers. A short one takes less."""
        if not self._reorder(configs):
            return 0
        # The config reads as many samples as the reference, at its own pace.
        pace = step_ms / (self._anchor.trial.step_ms or step_ms)
        reading_s = self._budget.reading_s(streams.SECONDS) * (1 + pace)
        return reading_s + _STREAM_LAUNCHES * self._launch_s(step_ms)

    def _reorder(self, configs: list[Config]) -> bool:
        return any("reordered" in self._history.consent.effects(each).values() for each in configs)

    def _finalists(self) -> list[Config]:
        return [best.trial.config for best in self._history.bests() if best.trial.config]

    def _launches_to_verify(self, configs: list[Config], if_deep: float) -> float:
        """An empty config stands for a winner to come."""
        verified = [entry.trial.config for entry in self._history.entries if entry.verification]
        reference, left = self._runner.reference, [c for c in configs if c not in verified]
        own_draws = any(needs_own_draws(each, reference) for each in left)
        # A stream that seeds itself takes two launches more, and about every other one does.
        stream = bool(left and reference and any(reference.streams))
        baseline_again = bool(configs) and all(map(self._space.fixed_part, configs))
        # Time that is kept for an offer's too would cost the trials that find the recommendation.
        deep = if_deep * any(map(self._amplifies_rounding, left[:1]))
        # One launch does for both.
        return len(configs) + (own_draws or baseline_again) + stream + deep

    def _amplifies_rounding(self, config: Config) -> bool:
        """Nets with convolutions and BatchNorm mostly do. On a GPU, no two runs round alike."""
        baseline = self._history.summary(self._anchor)
        deep = baseline.setup and baseline.setup.convolutions and baseline.setup.batch_norm
        keys = KNOBS.keys() & (config or self._space.values)
        rounds = on_cuda(baseline) or any(KNOBS[key].rounds_forward for key in keys)
        return bool(deep and rounds)

    def _trial_s(self, step_ms: float, pairs: float = 1) -> float:
        """Every other trial needs a block of the rival before its first pair."""
        first_s = self._blocks.seconds(step_ms, traced=True) + _TRACE_S
        return first_s + (2 * pairs - 0.5) * self._blocks.seconds(step_ms)

    def _rounds_s(self, step_ms: float, finalists: int, rounds: float) -> float:
        own_s = self._blocks.seconds(self._anchor.trial.step_ms or step_ms)
        return rounds * (own_s + finalists * self._blocks.seconds(step_ms))

    def _launch_s(self, step_ms: float) -> float:
        return (self._runner.startup_s or 0) + _STOP_S + (UPDATES + 1) * step_ms / 1e3

    def _best_ms(self) -> float:
        return (self._history.best(Tier.RECOMMENDED) or self._anchor).trial.step_ms or 0
