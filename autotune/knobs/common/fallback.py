"""Says that a key has gone back to the script's own behaviour, and why.

A knob whose guard fires calls `fall_back`, and undoes its change if that returns. Where ranks must
switch together, the knob has them agree first: see `agreement.py`.
"""

import contextlib
import os
import sys
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ...errors import Declined

if TYPE_CHECKING:
    from ...probes.runtime.events import Runtime


@dataclass
class _Run:
    measured: bool = False
    # The process that has made an update. Its forked loader workers inherit this.
    trainer: int | None = None
    declined: Declined | None = None
    announced: set[str] = field(default_factory=set)
    # The keys that a search has switched on, and the reasons of those that have declined.
    switched: Collection[str] = ()
    collected: dict[str, str] = field(default_factory=dict)


_run = _Run()


def install(runtime: "Runtime", measured: bool) -> None:
    """`measured` is true in a profile, a trial and a run of `verify`."""
    global _run
    run = _run = _Run(measured)

    def updated(optimizer: object) -> None:
        if run.declined:
            raise run.declined  # The script has caught it, as one does that skips bad batches.
        run.trainer = os.getpid()

    runtime.on_update(updated)


def collect(keys: Collection[str]) -> dict[str, str]:
    """From now on these keys decline into the result, so that the job lives to try others."""
    _run.switched, _run.collected = keys, {}
    return _run.collected


def decline(key: str, reason: str) -> None:
    """For a key that has done nothing, so that the script could go on."""
    if key not in _run.switched:
        raise Declined(key, reason)
    _run.collected.setdefault(key, reason)


def fall_back(key: str, reason: str, scope: str = "") -> None:
    """Say so once for the job, and return. `scope`, as "for this loader", names a part of the key.

    Raises `Declined` instead before the first update, when a stop costs nothing, and in a measured
    run, whose result would otherwise pass for the key's.
    """
    if key in _run.switched:
        decline(key, reason)
        return
    if _run.measured or _run.trainer is None:
        _run.declined = Declined(key, reason)
        raise _run.declined
    subject = f"`{key}` falls back to the script's own behaviour {scope}".rstrip()
    if subject not in _run.announced:
        _run.announced.add(subject)
        if _is_first_to_say(subject):
            print(f"autotune: {subject}: {reason}. Training goes on.", file=sys.stderr, flush=True)


def _is_first_to_say(subject: str) -> bool:
    from ...probes.runtime.private import default_store
    from ...probes.runtime.ranks import distributed, own_keys

    # A forked worker shares its rank's connection to the store, and must not use it.
    if distributed() and _run.trainer == os.getpid():
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        with contextlib.suppress(RuntimeError):
            return bool(own_keys(f"fallback/{attempt}", default_store()).add(subject, 1) == 1)
    return True
