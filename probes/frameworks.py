"""Which training frameworks drive the loop: they own settings that a plain script would."""

import sys
import traceback

from .observer import Observer
from .records import RankRecord

# A script may take only its model from `transformers`, so what counts is who calls the optimizer.
_CALLERS = {
    "transformers.trainer": "transformers",
    "lightning.pytorch.": "lightning",
    "pytorch_lightning.": "lightning",
    "accelerate.": "accelerate",
}


def framework_of(module: str) -> str | None:
    return next((name for prefix, name in _CALLERS.items() if module.startswith(prefix)), None)


class Frameworks(Observer):
    def attach(self) -> None:
        self._found: list[str] | None = None

    def warm_up(self) -> None:
        if self._found is None:
            frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
            modules = [str(frame.f_globals.get("__name__")) for frame in reversed(frames)]
            self._found = list(dict.fromkeys(filter(None, map(framework_of, modules))))

    def report(self, record: RankRecord) -> None:
        record.frameworks = self._found or []
