"""Profiling and configs from Python, for a notebook or a loop that we cannot recognise."""

import contextlib
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

from . import knobs, provenance
from .config import check_config, load_config
from .errors import UsageError
from .launch.in_rank.children import is_left_out
from .launch.plan import VARIABLE, Plan
from .probes.runtime.patching import Patcher, when_imported
from .probes.schedule import Window

if TYPE_CHECKING:
    from .in_process import InProcess
    from .reports.summary import Summary

_applied: dict[str, Any] = {}


def apply(config: str | os.PathLike[str] | Mapping[str, Any]) -> None:
    """Do what `autotune run` does. Call it before the script parses flags or builds anything.

    `config` is a file, such as recommended.yaml, or a mapping with the same keys. A key that cannot
    be honoured raises `autotune.errors.Declined`, here or by the first update.
    """
    from_file = not isinstance(config, Mapping)
    settings = check_config(config) if isinstance(config, Mapping) else load_config(config)
    if settings in (_config_in_force(), {}):
        return
    if _config_in_force():
        raise UsageError(
            "autotune.apply: another config is applied already, by an earlier call or by the "
            "autotune command. Put all the keys into one config."
        )
    tuned = provenance.tuned_on(str(config)) if from_file else None
    patcher = Patcher()

    def install(torch: object) -> None:
        from .probes.runtime.sources import new_runtime

        runtime = new_runtime()
        patcher.on_undo(runtime.close)
        knobs.install(settings, runtime)
        if tuned:
            provenance.warn_if_elsewhere(tuned, runtime)

    try:
        knobs.prepare(settings, patcher)
        when_imported("torch", install)
    except UsageError:
        # A notebook goes on after the error, and must not be left with half of a config.
        patcher.undo()
        raise
    _applied.update(settings)


class Probe:
    """Profiles the steps inside it, while the training goes on as it would without it.

        with autotune.Probe() as probe:
            for batch in loader:
                with probe.step():
                    ...

    A step lasts from the end of one `step` block to the end of the next, so that it holds the wait
    for its batch. Every rank must enter and leave the probe. Afterwards rank 0 has `summary` and
    `folder`, and has printed the diagnosis, unless `quiet`.
    """

    def __init__(
        self,
        output: str | os.PathLike[str] | None = None,
        *,
        steps: int | None = None,
        warmup: int | None = None,
        quiet: bool = False,
    ) -> None:
        """`output`, `steps` and `warmup` are as in `autotune profile`."""
        if (steps is not None and steps < 1) or (warmup is not None and warmup < 0):
            raise UsageError("autotune.Probe: `steps` must be 1 or more, and `warmup` 0 or more")
        self.summary: Summary | None = None
        self.folder: Path | None = None
        self._output = None if output is None else Path(output)
        self._window, self._quiet = Window(warmup=warmup, steps=steps), quiet
        self._entered = False
        self._profile: InProcess | None = None

    def __enter__(self) -> Self:
        if self._entered:
            raise UsageError("autotune.Probe: a probe can be entered only once")
        self._entered = True
        plan = _plan()
        # If the autotune command is measuring this process, that is the profile.
        if not (plan.window or plan.fingerprint):
            from .in_process import InProcess

            self._profile = InProcess(self._window, self._output)
        return self

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """Put one optimizer update inside it, with all its micro-batches."""
        if not self._entered:
            raise UsageError("autotune.Probe: `probe.step()` belongs inside `with probe:`")
        yield
        if self._profile:
            self._profile.session.update()

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        frames: TracebackType | None,
    ) -> None:
        profile, self._profile = self._profile, None
        try:
            result = profile and profile.conclude(_config_in_force(), together=error is None)
        except Exception as problem:
            # Whatever follows the loop, such as saving the model, must still run.
            print(f"autotune: warning: no profile was made: {problem}", file=sys.stderr)
            return
        if result:
            self.folder, self.summary = result
        if result and not self._quiet:
            from rich.console import Console

            from .reports.terminal import show_summary

            show_summary(Console(highlight=False), result[1], result[0], None)


def _config_in_force() -> dict[str, Any]:
    return _plan().config or _applied


def _plan() -> Plan:
    return Plan.from_environment() if VARIABLE in os.environ and not is_left_out() else Plan()
