"""What a measured rank goes through: its fingerprint, its timed block and, if live, more."""

import dataclasses
import gc
import itertools
import os
from collections.abc import Callable
from pathlib import Path

import torch

from ... import knobs
from ...probes import status
from ...probes.fingerprint.recorder import Recorder
from ...probes.flags import ScriptFlags
from ...probes.link import add_link_timings
from ...probes.runtime.events import Runtime
from ...probes.runtime.private import compilations
from ...probes.runtime.ranks import Peers, flush_output
from ...probes.schedule import Window
from ...probes.session import Session
from ...switching.handover import Handover
from ...switching.switcher import Switcher, forget_memory_peak, may_restart_loaders
from ..plan import REACHED, VARIABLE, Plan, dry_run_folder
from .heartbeat import Heartbeat
from .order_relay import OrderRelay

# More than nearly any script accumulates.
_PASSES_WITHOUT_UPDATE = 200


class Measuring:
    def __init__(
        self,
        plan: Plan,
        folder: Path,
        runtime: Runtime,
        flags: ScriptFlags | None,
        on_training: Callable[[Peers], object],
    ) -> None:
        """Installs the plan's config too, since the probes come before and after the knobs."""
        self._plan, self._folder, self._runtime = plan, folder, runtime
        self._flags, self._on_training = flags, on_training
        status.mark(folder, REACHED)
        self._heartbeat = Heartbeat(folder, runtime)
        self._recording, self._timing = runtime.scope(), runtime.scope()
        self._recorder = plan.fingerprint and Recorder(self._recording, plan.fingerprint, folder)
        self._session: Session | None = None
        self._relay: OrderRelay | None = None
        self._declined: dict[str, str] = {}
        if plan.live is not None or (plan.fingerprint and plan.window):
            self._handover = Handover(runtime)
        if plan.live is not None:
            self._switcher = Switcher(runtime, plan.config, plan.live, self._handover)
        elif plan.config:
            knobs.install(plan.config, runtime, measured=True)
        if self._recorder:
            self._recorder.attach(self._began, self._recorded)
        if plan.window:
            self._time(plan.window, folder)
        _report_missing_updates(runtime.scope(), folder)

    def _time(self, window: Window, folder: Path) -> None:
        self._timing = self._runtime.scope()
        self._session = Session(self._timing, window, folder, self._flags, self._began, self._timed)
        self._timing.on_update(self._session.update)

    def _began(self, peers: Peers) -> None:
        self._on_training(peers)
        self._heartbeat.training_began(peers, self._finish, self._salvage)

    def _finish(self) -> None:
        if self._recorder:
            self._recorder.finish()
        if self._session:
            self._session.finish()

    def _salvage(self) -> None:
        if self._session:
            self._session.salvage()

    def _recorded(self, peers: Peers) -> None:
        """Leave nothing of the fingerprint that could slow the steps to come."""
        if not self._plan.window:
            peers.stop_together(self._folder)
        self._recorder = None
        self._recording.close()
        # Workers have its patches too: by a fork, or from this variable.
        os.environ[VARIABLE] = dataclasses.replace(self._plan, fingerprint=None).encode()
        if may_restart_loaders(self._plan.config):
            self._handover.restart(only_workers=True)
        if compilations()[0]:
            torch.compiler.reset()  # Its graphs have no dropout.
        forget_memory_peak()

    def _timed(self, peers: Peers) -> None:
        assert self._session is not None
        assert self._session.record is not None
        plan, record = self._plan, self._session.record
        is_profile = plan.live is None or (plan.dry_runs and self._relay is None)
        if is_profile and plan.window and plan.window.traced_steps:
            add_link_timings(record, self._folder)
        if plan.live is None:
            peers.stop_together(self._folder)
        self._timing.close()
        record.declined = self._declined
        folder = dry_run_folder(self._folder) if plan.dry_runs else self._folder
        if self._relay is None:
            self._relay = OrderRelay(folder)
            # Start-up leaves one full collection due, which would fall into some config's block.
            gc.collect()
        order = self._relay.exchange(record)
        if order.window is None:
            peers.stop_together(self._folder)
        if plan.dry_runs:
            _end_the_log()
        order.window.keeps_workers &= self._switcher.has_loader_of(order.config)
        self._declined = self._switcher.switch(order.config, order.window.keeps_workers)
        self._time(order.window, folder)


def _report_missing_updates(scope: Runtime, folder: Path) -> None:
    """A loop that moves its weights by hand would train to its end, with nothing measured."""
    passes = itertools.count(1)

    def backward(call: object) -> None:
        if next(passes) == _PASSES_WITHOUT_UPDATE:
            status.report_progress(folder, status.Progress(lacks_optimizer=True))

    scope.subscribe(["backward"], backward)
    scope.on_update(lambda optimizer: scope.close())


def _end_the_log() -> None:
    """A dry run's output, such as a traceback, would pass for the profile's."""
    flush_output()
    with open(os.devnull, "wb") as nothing:
        for number in (1, 2):
            os.dup2(nothing.fileno(), number)
