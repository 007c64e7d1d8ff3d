"""The real training run: the config is applied, and nothing is measured or redirected."""

import os
import signal
import subprocess
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from types import FrameType
from typing import Any

from ..probes import status
from .failures import wants_ranks
from .plan import Plan
from .target import Target

# Schedulers warn of pre-emption with these, and scripts save a checkpoint when they come.
_FORWARDED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


def train(
    target: Target, config: Mapping[str, Any], on_relaunch: Callable[[Target], object]
) -> int:
    """Return the exit status, as a shell would give it."""
    if not target.bare:
        return _wait_for(target, Plan(dict(config), logs=False))
    with tempfile.TemporaryDirectory(prefix="autotune-") as folder:
        code = _wait_for(target, Plan(dict(config), folder, logs=False))
        failures = status.read_failures(Path(folder))
    if code and any(wants_ranks(failure.error) for failure in failures):
        target = target.with_a_rank_per_device()
        on_relaunch(target)
        return train(target, config, on_relaunch)
    return code


def _wait_for(target: Target, plan: Plan) -> int:
    process = subprocess.Popen(target.command(), env={**os.environ, **plan.environment()})

    def forward(number: int, frame: FrameType | None) -> None:
        # A terminal sends Ctrl-C to the script too, and a second one would cut its clean-up short.
        if number != signal.SIGINT or not _in_foreground():
            process.send_signal(number)

    previous = {number: signal.signal(number, forward) for number in _FORWARDED}
    try:
        code = process.wait()
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    return code if code >= 0 else 128 - code


def _in_foreground() -> bool:
    try:
        with open("/dev/tty", "rb") as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
