"""What `compile` adds to a trial and to a verification: often more than all their steps."""

from ..knobs import KNOBS
from ..verification import parts
from .blocks import Blocks
from .history import History
from .trial_runner import Config

# Until a trial has compiled. On a GPU, models with 8 to 101 parameter tensors took 11 to 28 s.
_LEAST_S, _PER_TENSOR_S = 10.0, 0.2


def compiles(config: Config) -> bool:
    return bool(config.get("compile"))


class CompileTime:
    def __init__(self, history: History, blocks: Blocks) -> None:
        assert history.anchor is not None
        self._history, self._blocks = history, blocks
        setup = history.summary(history.anchor).setup
        self._guess_s = _LEAST_S + _PER_TENSOR_S * len(setup.gradient_sizes_bytes if setup else ())

    def to_run(self, config: Config) -> float:
        """Nothing where an earlier block has compiled the same graph."""
        if not compiles(config):
            return 0
        known = (_graph_of(block.config) for block in self._blocks.timed)
        return 0 if _graph_of(config) in known else self._once_s()

    def to_verify(self, config: Config) -> float:
        """Its fingerprint and its timed block have a graph each, and so has its lossless part."""
        return self._once_s() * (2 + bool(parts.lossy_part(config))) if compiles(config) else 0

    def _once_s(self) -> float:
        times_ms = (trial.compile_ms or 0 for trial in self._history if compiles(trial.config))
        return max(times_ms, default=0) / 1e3 or self._guess_s


def _graph_of(config: Config) -> Config:
    return {key: value for key, value in config.items() if KNOBS[key].rounds_forward}
