"""One job's scratch layer, from the command line's side."""

import os
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

from ...errors import AutotuneError, UsageError
from . import caches, placement, roots, trackers
from .layout import VARIABLE, Layout
from .report import ScratchReport, build_report
from .startup import nearest_existing

__all__ = ["Scratch", "ScratchReport"]

MODE_VARIABLE = "AUTOTUNE_SCRATCH"
MODES = ("auto", "landlock", "python")


class Scratch:
    """Creates the layer on entry and removes all of it on exit."""

    def __init__(self, allow_write: Sequence[Path] = ()) -> None:
        self._allow_write = [os.path.realpath(os.path.expanduser(path)) for path in allow_write]
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        use_kernel = _use_kernel()
        with ExitStack() as self._cleanup:
            try:
                self._layout = self._lay_out(use_kernel)
            except OSError as error:
                raise AutotuneError(
                    f"cannot make the scratch layer that keeps your files safe: {error}. "
                    "Set TMPDIR to a writable folder with free space."
                ) from error
            self._unborn = {
                path: nearest_existing(path)
                for path in self._allow_write
                if not os.path.exists(path)
            }
            self._cleanup = self._cleanup.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._cleanup.close()

    def environment(self) -> dict[str, str]:
        """The variables to add to the job's environment."""
        layout = self._layout
        return {
            VARIABLE: layout.encode(),
            "TMPDIR": layout.temp,
            "TORCHINDUCTOR_CACHE_DIR": caches.inductor_cache(layout.user_temp),
            "MLFLOW_TRACKING_URI": trackers.mlflow_store(layout),
            "PYTHONDONTWRITEBYTECODE": "1",
            **trackers.SWITCHES,
        }

    def report(self) -> ScratchReport:
        """What the job did to the layer. Call it after the job has ended, and before exit."""
        return build_report(self._layout, self._unborn)

    def _lay_out(self, use_kernel: bool) -> Layout:
        user_temp = os.path.realpath(tempfile.gettempdir())
        home = self._make_root(placement.home_parent(user_temp))
        mounts = {placement.mount_of(home): home}
        for folder in placement.likely_destinations(user_temp, self._allow_write):
            mount = placement.mount_of(folder)
            for parent in [] if mount in mounts else placement.root_parents(folder):
                with suppress(OSError):
                    mounts[mount] = self._make_root(parent)
                    break
        mounts.setdefault("/", home)
        allowed = [*self._allow_write, *caches.cache_folders(user_temp)]
        layout = Layout(home, mounts, allowed, user_temp, use_kernel)
        roots.furnish(layout)
        return layout

    def _make_root(self, parent: str) -> str:
        root = os.path.join(parent, roots.new_name())
        roots.sweep(root)
        self._cleanup.callback(roots.remove, root)
        self._cleanup.callback(os.close, roots.create(root))
        return root


def _use_kernel() -> bool:
    mode = os.environ.get(MODE_VARIABLE) or "auto"
    if mode not in MODES:
        raise UsageError(f"{MODE_VARIABLE} is `{mode}`, but must be one of: {', '.join(MODES)}")
    if mode == "landlock":
        from . import landlock

        try:
            landlock.version()
        except OSError as error:
            raise UsageError(f"{MODE_VARIABLE} is `landlock`, but {error.strerror}") from error
    return mode != "python"
