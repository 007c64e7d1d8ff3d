"""Checks that configs train the same model, and finds the value to blame when one does not."""

from collections.abc import Callable
from pathlib import Path

from ..probes.status import Progress
from ..reports.search import DeclinedValue
from ..reports.verification import Verification
from ..verification import Verifier
from .history import History
from .space import Space, choice_of, identity
from .trial_runner import Config, TrialRunner


class Prover:
    def __init__(
        self,
        runner: TrialRunner,
        space: Space,
        history: History,
        folder: Path,
        on_progress: Callable[[str, Progress], object],
    ) -> None:
        assert history.anchor is not None
        self._runner, self._space, self._history = runner, space, history
        self._folder, self._on_progress = folder, on_progress
        self._anchor = history.anchor.trial.config
        self._verifiers: dict[str, Verifier] = {}
        self._results = {
            identity(entry.trial.config): entry.verification
            for entry in history.entries
            if entry.verification
        }

    @property
    def launches(self) -> int:
        return sum(verifier.launches for verifier in self._verifiers.values())

    def check(self, config: Config) -> Verification:
        if identity(config) not in self._results:
            result = self._results[identity(config)] = self._verifier_for(config).check(config)
            self._history.consent.learn(result)
        return self._results[identity(config)]

    def blame(self, config: Config) -> list[DeclinedValue]:
        """The values of a config that failed which fail by themselves, too."""
        passed = [result.config for result in self._results.values() if result.passed]
        innocent = [item for each in (self._anchor, *passed) for item in choice_of(each).items()]
        blamed = []
        for name, value in choice_of(config).items():
            alone = self._space.config({**choice_of(self._anchor), name: value})
            if (name, value) in innocent or not alone or alone == self._anchor:
                continue
            if not (result := self.check(alone)).passed:
                blamed.append(DeclinedValue(key=name, value=value, reason=result.verdict))
                if flags := alone.get("accumulation_args"):
                    # Other micro-batches change the loss. A split inside `forward` may not.
                    blamed[-1] = DeclinedValue(
                        key="accumulation_args", value=flags, reason=result.verdict
                    )
        return blamed

    def _verifier_for(self, config: Config) -> Verifier:
        reference = self._anchor
        if config == reference:
            # The baseline did not fit, and a config proves nothing about itself.
            others = [e.trial.config for e in self._history.ranked() if e.trial.config != config]
            reference = min(others, key=len, default={})
        if identity(reference) not in self._verifiers:
            self._verifiers[identity(reference)] = Verifier(
                self._runner.target,
                self._folder,
                allow_write=self._runner.allow_write,
                warm=self._runner.warm,
                timeout_s=self._runner.timeout_s,
                reference=reference,
                on_progress=lambda title, progress: self._on_progress("Verifying", progress),
            )
        return self._verifiers[identity(reference)]
