"""Checks that configs train the same model, and finds the value to blame when one does not."""

from typing import get_args

from ..knobs.base import Config as AnyConfig
from ..probes.fingerprint.format import Request
from ..reports.search import DeclinedValue
from ..reports.verification import Effect, Verification
from ..verification import SearchVerifier
from ..verification.runs import Run
from .blocks import Blocks
from .history import History
from .objective import block_window
from .options import Options
from .space import Space, choice_of, identity
from .trial_runner import Config, TrialRunner


class Prover:
    def __init__(
        self,
        runner: TrialRunner,
        space: Space,
        history: History,
        blocks: Blocks,
        options: Options,
    ) -> None:
        assert history.anchor is not None
        self._runner, self._space, self._history = runner, space, history
        self._blocks, self._options = blocks, options
        self._anchor, self._baseline = history.anchor.trial.config, history.summary(history.anchor)
        self._verifiers: dict[str, SearchVerifier] = {}
        stored = ((entry.trial.config, entry.verification) for entry in history.entries)
        # In the journal, values of a verification's config may be hidden.
        self._results = {identity(config): result for config, result in stored if result}
        # Their next cold starts are timed too.
        self._to_time: list[AnyConfig] = []

    def check(self, config: Config, timed: bool = False) -> Verification:
        if identity(config) not in self._results:
            # One that cannot share a launch with the baseline needs a later figure for that.
            apart = [self._anchor] if self._space.fixed_part(config) else []
            self._to_time = [config, *apart] if timed else []
            result = self._results[identity(config)] = self._verifier_for(config).check(config)
            self._history.consent.learn(result)
        return self._results[identity(config)]

    def blame(self, config: Config) -> list[DeclinedValue]:
        """The first value of a config that failed which fails by itself, too."""
        verdict = self.check(config).verdict
        passed = [result.config for result in self._results.values() if result.passed]
        innocent = [item for each in (self._anchor, *passed) for item in choice_of(each).items()]
        effects = self._history.consent.effects(config)

        def suspicion(name: str) -> tuple[bool, int]:
            return f"`{name}`" in verdict, get_args(Effect).index(effects.get(name, "lossy"))

        choice = choice_of(config)
        for name in sorted(choice, key=suspicion, reverse=True):
            alone = self._space.config({**choice_of(self._anchor), name: choice[name]})
            if (name, choice[name]) in innocent or not alone or alone == self._anchor:
                continue
            declined = self.check(config).outcome == "declined" and f"`{name}`" in verdict
            result = self.check(config if declined else alone)
            if not result.passed:
                # Other micro-batches change the loss. A split inside `forward` may not.
                flags = alone.get("accumulation_args")
                key, value = ("accumulation_args", flags) if flags else (name, choice[name])
                return [DeclinedValue(key=key, value=value, reason=result.verdict)]
        return []

    def _launch(self, title: str, config: AnyConfig, request: Request) -> Run:
        window = None
        altered = request.epoch_seconds or request.straggler or request.float32 or request.smooth
        altered = altered or request.stream_workers is not None
        # The reference's other runs are the first launch's, or may have lost their autocast.
        usable = config != self._anchor or request.draws == "natural"
        if config in self._to_time and usable and not altered:
            window = block_window(self._options, self._baseline, config)
            self._to_time = [each for each in self._to_time if each != config]
        run, measured = self._runner.fingerprint(title, config, request, window)
        if measured:
            self._blocks.add(dict(config), measured)
        return run

    def _verifier_for(self, config: Config) -> SearchVerifier:
        reference = self._anchor
        if config == reference:
            # The baseline did not fit, and a config proves nothing about itself.
            others = [e.trial.config for e in self._history.ranked() if e.trial.config != config]
            reference = min(others, key=len, default={})
        if identity(reference) not in self._verifiers:
            self._verifiers[identity(reference)] = SearchVerifier(self._launch, reference)
        return self._verifiers[identity(reference)]
