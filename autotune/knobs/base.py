"""What a knob is. Its module is importable without torch: only `install` may need that."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, NoReturn, TypeVar

from ..errors import Declined

if TYPE_CHECKING:
    from ..probes.runtime.events import Runtime
    from ..probes.runtime.patching import Patcher
    from ..reports.summary import Summary

Config = Mapping[str, Any]
Value = TypeVar("Value")
Effect = Literal["exact", "resampled", "reordered", "recounted", "lossy"]
# Of a running job: its loaders, its DDP wrappers, and the rest of its step.
Part = Literal["loader", "reducer", "step"]

COMPUTE = ("forward", "backward")
UNSHOWN = "a short trial cannot show that it is safe, or what it is worth"


def share_of(summary: "Summary", *parts: str) -> float:
    """The share of the step that these parts take, on the rank where that is most."""
    budgets = (rank.budget_ms.items() for rank in summary.ranks)
    most_ms = max(sum(ms or 0 for part, ms in budget if part in parts) for budget in budgets)
    return most_ms / summary.step_ms


@dataclass
class Footprint:
    """The bytes that a rank holds at the least."""

    parameters: float
    gradients: float
    optimizer: float
    # DDP's copy of the gradients.
    buckets: float
    activations: float


class Knob(ABC, Generic[Value]):
    """All about one config key. A knob keeps no state of its own between calls."""

    key: ClassVar[str]
    # The values that the contract suite trains with.
    examples: ClassVar[tuple[object, ...]] = (True,)
    # The parts of the step budget that it can shrink, and "memory" if it can save some.
    relieves: ClassVar[tuple[str, ...]] = ()
    # False where a short trial cannot show its safety or its worth: `--knobs` must then name it.
    searched_by_default: ClassVar[bool] = True
    # The part of a running job in which a search can install it, and close its runtime again to
    # leave no trace. Loaders and DDP wrappers are then started anew. With None it costs a launch.
    switches: ClassVar[Part | None] = None
    # The parts in which no key can switch beside this one.
    holds: ClassVar[tuple[Part, ...]] = ()
    # True if it draws no random numbers, and never changes when or how often a sample is made or
    # a module is run. A search then verifies it with the draws fixed, which saves a launch.
    leaves_draws: ClassVar[bool] = False
    # True if the forward pass may round otherwise with it, which takes a deep net longer to verify.
    rounds_forward: ClassVar[bool] = False

    @abstractmethod
    def check(self, value: object) -> None:
        """Raise ValueError, with "must be ...", unless this is a value of the key."""

    def conflict(self, value: Value, config: Config) -> str | None:
        """Why this cannot go with the rest of the config, whatever the script."""
        return None

    def effect(self, value: Value, config: Config) -> Effect:
        """The most that this may do to the maths. `verify` holds it to that."""
        return "exact"

    def effect_on(self, value: Value, config: Config, baseline: "Summary") -> Effect:
        """The effect on this script, by which the search knows whether it needs consent."""
        return self.effect(value, config)

    @abstractmethod
    def hand_edit(self, value: Value, config: Config) -> str:
        """The change to the script that does the same, on one line."""

    def hand_edit_on(self, value: Value, config: Config, baseline: "Summary") -> str | None:
        """A comment that gives the whole edit in this script's own terms, where those are known."""
        return None

    def hand_code(self, value: Value, config: Config) -> str | None:
        """Plain PyTorch that does the same: imports, each on one line, and then definitions.

        It may be indented as a whole. With None, `by_hand` quotes `hand_edit` in a comment.
        """
        return None

    def in_framework(self, value: Value, config: Config, framework: str) -> str | None:
        """The setting in the words of `transformers`, `lightning` or `accelerate`, if it has it."""
        return None

    def warning(self, value: Value, config: Config) -> str | None:
        """What may stop a long run, that a short trial cannot see."""
        return None

    def candidates(self, baseline: "Summary") -> Sequence[Value]:
        """The values worth trying on this script, the likeliest first, without its own.

        Raise `Declined` where the baseline already shows that the key does not apply.
        """
        return ()

    def held_back(self, value: Value, baseline: "Summary") -> str | None:
        """Why the search tries this candidate only if `--knobs` names the key."""
        return None if self.searched_by_default else UNSHOWN

    def can_switch(self, value: Value, config: Config, baseline: "Summary") -> bool:
        # A new reducer would lose the state of the script's hook.
        own_hook = self.switches == "reducer" and baseline.setup and baseline.setup.comm_hook
        return self.switches is not None and not own_hook

    def gain(self, value: Value, summary: "Summary") -> float:
        """The share of a run's step that this value may save: the order of the search's trials."""
        # Compute shrinks by a little, where a stall or a transfer can vanish.
        return share_of(summary, *self.relieves) / (2 if {*COMPUTE} & {*self.relieves} else 1)

    def shrink(self, value: Value, footprint: Footprint, baseline: "Summary") -> None:
        """Take off all that this value could save. The search skips what still does not fit."""
        if "memory" in self.relieves:
            footprint.activations = 0.0

    def least_warmup(self, value: Value, baseline: "Summary") -> int:
        """The updates that must pass before this value shows its steady speed."""
        return 0

    def updates_to_react(self, value: Value) -> int:
        """For a value that acts only once a rank is slow: how soon it does.

        `verify` then slows a rank down, and compares that many more updates.
        """
        return 0

    def normalise(self, config: dict[str, Any], baseline: "Summary") -> None:
        """Rewrite a config that the search made up, so that two that come to the same are equal.

        Drop this key where the others leave it no meaning, and add any key that it needs.
        """
        return

    def prepare(self, value: Value, config: Config, patcher: "Patcher") -> None:
        """Runs in every Python process of the job as it starts, perhaps before torch is there."""
        return

    def release(self, value: Value) -> None:
        """In a child process that the config is not meant for, undo what it has inherited."""
        return

    def prepare_child(self, value: Value, patcher: "Patcher") -> None:
        """Runs in place of `prepare` in such a child, if the key would otherwise trip it up."""
        return

    @abstractmethod
    def install(self, value: Value, config: Config, runtime: "Runtime") -> None:
        """Patch torch, which has just been imported. Unless the key `switches`, the script has
        built nothing yet.

        Launchers and loader workers come through here too. A key that is never honoured must
        decline by the first update.
        """

    @classmethod
    def decline(cls, reason: str) -> NoReturn:
        raise Declined(cls.key, reason)


AnyKnob = Knob[Any]
