"""What the keys that only change how a rank computes have in common."""

from typing import TYPE_CHECKING, Any, ClassVar

from ..base import Config, Knob
from .values import check_switch

if TYPE_CHECKING:
    from ...reports.summary import Summary


class ComputeSwitch(Knob[bool]):
    # What `true` comes to: on one line, as code, and in each framework that has the setting.
    edit: ClassVar[str]
    code: ClassVar[str]
    settings: ClassVar[dict[str, str]] = {}
    may_stop: ClassVar[str | None] = None

    def check(self, value: object) -> None:
        check_switch(value)

    def hand_edit(self, value: bool, config: Config) -> str:
        return self.edit if value else f"# without: {self.edit}"

    def hand_code(self, value: bool, config: Config) -> str | None:
        return self.code if value else None

    def in_framework(self, value: bool, config: Config, framework: str) -> str | None:
        return self.settings.get(framework) if value else None

    def warning(self, value: bool, config: Config) -> str | None:
        return self.may_stop if value else None

    def normalise(self, config: dict[str, Any], baseline: "Summary") -> None:
        if not config.get(self.key):
            config.pop(self.key, None)
