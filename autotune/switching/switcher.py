"""Takes one config's knobs out between two updates, and puts another's in."""

from typing import Any

from .. import knobs
from ..knobs.base import Config, Part
from ..knobs.common import fallback, heap
from ..probes.runtime import cuda
from ..probes.runtime.events import Runtime
from ..probes.runtime.sources import beneath_forward_events
from .handover import Handover
from .reducers import Reducers

# The knobs of each are taken out together, since their patches may wrap one another.
_LOADER: tuple[Part, ...] = ("loader",)
_MODEL: tuple[Part, ...] = ("step", "reducer")


class Switcher:
    def __init__(self, runtime: Runtime, fixed: Config, live: Config, handover: Handover) -> None:
        """Installs both configs. Only the keys of `live` can change later."""
        self._runtime, self._fixed, self._live, self._handover = runtime, fixed, live, handover
        self._scopes: dict[tuple[Part, ...], Runtime] = {}
        if live:
            heap.raise_trim_threshold()
        with beneath_forward_events(runtime):
            knobs.install(fixed, runtime, measured=True)
            for parts in (_LOADER, _MODEL):
                self._install(parts)
        self._reducers = Reducers(runtime)

    def has_loader_of(self, live: Config) -> bool:
        return _keys_of(self._live, _LOADER) == _keys_of(live, _LOADER)

    def switch(self, live: Config, keeps_workers: bool = False) -> dict[str, str]:
        """All ranks do the same. The result fills with the keys that decline, and their reasons."""
        before, self._live = self._live, live
        declined = fallback.collect(live.keys())
        # For the script's own settings too, so that no key is credited with it.
        heap.raise_trim_threshold()
        for device in cuda.devices_in_use():
            cuda.synchronize(device)
        # Also with the same keys: workers have loaded ahead while the ranks waited, and a full
        # queue would hide for many steps that they cannot keep up.
        if may_restart_loaders(self._fixed) and not keeps_workers:
            self._install(_LOADER)
            self._handover.restart(only_workers=not _keys_of({**before, **live}, _LOADER))
        if _keys_of(before, _MODEL) != _keys_of(live, _MODEL):
            with beneath_forward_events(self._runtime):
                self._install(_MODEL)
            if _keys_of({**before, **live}, ("reducer",)):
                self._reducers.rebuild()
        forget_memory_peak()
        return declined

    def _install(self, parts: tuple[Part, ...]) -> None:
        if parts in self._scopes:
            self._scopes[parts].close()
        scope = self._scopes[parts] = self._runtime.scope()
        for knob in knobs.used_by(_keys_of(self._live, parts)):
            knob.install(self._live[knob.key], {**self._fixed, **self._live}, scope)


def may_restart_loaders(fixed: Config) -> bool:
    return not any("loader" in knob.holds for knob in knobs.used_by(fixed))


def forget_memory_peak() -> None:
    """And the allocator's cached blocks, which would count against the next config."""
    for device in cuda.devices_in_use():
        cuda.empty_cache()
        cuda.reset_peaks(device)


def _keys_of(config: Config, parts: tuple[Part, ...]) -> dict[str, Any]:
    return {knob.key: config[knob.key] for knob in knobs.used_by(config) if knob.switches in parts}
