"""Which training frameworks drive the loop: they own settings that a plain script would."""

import sys
import traceback
from types import FrameType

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


def _has_custom_loss(trainer: object) -> bool:
    methods = (getattr(trainer, name, None) for name in ("compute_loss", "training_step"))
    stock = all(framework_of(getattr(each, "__module__", "")) == "transformers" for each in methods)
    return not stock or getattr(trainer, "compute_loss_func", None) is not None


class Frameworks(Observer):
    def attach(self) -> None:
        self._found: list[str] | None = None
        self._custom_loss: bool | None = None

    def warm_up(self) -> None:
        if self._found is None:
            frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
            outermost: dict[str, FrameType] = {}
            for frame in reversed(frames):
                if name := framework_of(str(frame.f_globals.get("__name__"))):
                    outermost.setdefault(name, frame)
            self._found = list(outermost)
            # Reading the locals of a frame further in would keep this step's batch alive.
            if train := outermost.get("transformers"):
                self._custom_loss = _has_custom_loss(train.f_locals.get("self"))

    def report(self, record: RankRecord) -> None:
        record.frameworks, record.custom_trainer_loss = self._found or [], self._custom_loss
