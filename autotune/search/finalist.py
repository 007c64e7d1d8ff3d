"""A config on its way from the best trial to the recommendation."""

from dataclasses import dataclass, field

from .intervals import Ratio
from .journal import Entry
from .space import MIN_GAIN
from .trial_runner import Config


@dataclass(eq=False)
class Finalist:
    # The trial that it was trimmed from.
    source: Entry
    config: Config
    peak_bytes: int | None
    # By dimension: the configs without it and with it that trimming has compared.
    weighed: dict[str, tuple[Config, Config]] = field(default_factory=dict)
    step_ms: float | None = None
    baseline_ms: float | None = None
    ratio: Ratio | None = None
    # For one that needs a launch: the best speed-up that is to be had without any.
    to_beat: float = 1.0
    # Whether its trial did not lead, and was only too noisy to rule a gain out.
    runner_up: bool = False

    @property
    def wins(self) -> bool:
        """Its gain must be proven. Its lead over another proven gain need only be likely."""
        if not (self.may_win and self.ratio):
            return False
        return self.ratio.low > 1 and self.ratio.low * self.ratio.estimate > self.to_beat**2

    @property
    def may_win(self) -> bool:
        return self.ratio is not None and self.ratio.estimate >= MIN_GAIN * self.to_beat
