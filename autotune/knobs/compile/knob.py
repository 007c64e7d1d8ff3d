"""Declares `compile`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ..base import COMPUTE, Config, Effect, Knob
from ..common.values import compiles, on_cuda, setup_of
from .constants import GRAPH_MODES, KEY, MODES

if TYPE_CHECKING:
    from ...probes.runtime.events import Runtime
    from ...reports.summary import Summary

# No framework's own option to compile is printed, since none keeps collectives out of the graph.
_CODE = '''
from torch.distributed._functional_collectives import traceable_collective_remaps


def compiled(model):
    """Call it before the DDP wrap. Unlike torch.compile, it keeps a checkpoint's keys.{more}"""
    # In a graph, a collective that the model calls would pass gradients on, and so change them.
    traceable_collective_remaps.clear()
    {call}
    return model
'''
_WITH_GRAPHS = """

    Begin each update with torch.compiler.cudagraph_mark_step_begin(). That update overwrites the
    last one's outputs and gradients: clone those that you keep, and let zero_grad set them to None.
    """


class Compile(Knob[bool | str]):
    key = KEY
    rounds_forward = True
    switches = "step"
    examples = (True, "reduce-overhead")
    relieves = COMPUTE

    def check(self, value: object) -> None:
        if not isinstance(value, bool) and value not in MODES:
            raise ValueError(f"must be true, false or one of {', '.join(MODES)}")

    def conflict(self, value: bool | str, config: Config) -> str | None:
        if value not in GRAPH_MODES:
            return None
        if config.get("sharding", "none") not in ("none", "zero1"):
            return "a CUDA graph needs parameters that stay in place, and `sharding` moves them"
        splits = "accumulation_steps" in config and not config.get("accumulation_args")
        if splits or config.get("activation_checkpointing"):
            return "CUDA graphs do not go with a key that recomputes the forward pass"
        return None

    def effect(self, value: bool | str, config: Config) -> Effect:
        # Compiled code has a generator of its own.
        return "resampled"

    def hand_edit(self, value: bool | str, config: Config) -> str:
        edit = f"{_call(value)}  # before the DDP wrap; torch.compiler.disable its collectives"
        if value in GRAPH_MODES:
            edit += "; begin each update with torch.compiler.cudagraph_mark_step_begin()"
        return edit if value else f"# without: {edit}"

    def hand_code(self, value: bool | str, config: Config) -> str | None:
        more = _WITH_GRAPHS if value in GRAPH_MODES else ""
        return _CODE.format(call=_call(value), more=more) if value else None

    def warning(self, value: bool | str, config: Config) -> str | None:
        again = "Each start compiles again, and so may a new input shape."
        if value in GRAPH_MODES:
            return f"{again} Each shape also records a CUDA graph, which takes memory."
        return again if value else None

    def candidates(self, baseline: "Summary") -> Sequence[bool | str]:
        setup = setup_of(baseline, self.key)
        if setup.compiled:
            self.decline("the script compiles its model itself")
        launch_bound = any(finding.kind == "launch_bound" for finding in baseline.findings)
        if launch_bound and on_cuda(baseline) and setup.parallelism in ("none", "ddp"):
            return [True, "reduce-overhead"]
        return [True]

    def held_back(self, value: bool | str, baseline: "Summary") -> str | None:
        return None if on_cuda(baseline) else "on a CPU, compiling takes long"

    def can_switch(self, value: bool | str, config: Config, baseline: "Summary") -> bool:
        # A CUDA graph's memory would outlive its trial.
        return bool(value) and value not in GRAPH_MODES

    def least_warmup(self, value: bool | str, baseline: "Summary") -> int:
        # DDP's new buckets, and a second shape, each compile again. A graph is then recorded.
        return 6 if value in GRAPH_MODES else 4 if value else 0

    def normalise(self, config: dict[str, Any], baseline: "Summary") -> None:
        if config.get(self.key) == compiles(baseline):
            del config[self.key]

    def install(self, value: bool | str, config: Config, runtime: "Runtime") -> None:
        from .patch import compile_models, stay_eager

        if value:
            compile_models(runtime, value if isinstance(value, str) else None)
        else:
            stay_eager(runtime)


def _call(value: bool | str) -> str:
    return f'model.compile(mode="{value}")' if isinstance(value, str) else "model.compile()"
