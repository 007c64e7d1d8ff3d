"""What runs inside a job: `confine` in its leader, `enter` in each Python process."""

import os
import posix
import sys

from .layout import SYSTEM_FOLDERS, Layout, files_of, owner_of, staging_of

_entered = False


def confine() -> None:
    """Have the kernel, where it can, refuse this process tree any write that escapes the layer."""
    layout = Layout.from_environment()
    if layout is not None:
        _join(layout)
        _confine(layout)


def enter() -> None:
    """Send this process's file changes to the job's scratch layer, if it belongs to a job."""
    global _entered
    layout = Layout.from_environment()
    if layout is None or _entered:
        return
    from .install import install

    _join(layout)
    # A scheduler's daemon, not the leader, may have started this process.
    _confine(layout)
    # A forked process read the environment before it was this job's.
    sys.dont_write_bytecode = True
    if "tempfile" in sys.modules:
        vars(sys.modules["tempfile"])["tempdir"] = None
    install(layout)
    _entered = True


def nearest_existing(path: str) -> str:
    while not posix.access(path, os.F_OK):
        path = os.path.dirname(path)
    return path


def _join(layout: Layout) -> None:
    """Hold the job's roots, and make those that this machine lacks."""
    from . import roots

    for root in layout.roots:
        if posix.access(owner_of(root), os.F_OK):
            roots.hold(root)
        else:
            os.makedirs(os.path.dirname(root), exist_ok=True)
            roots.create(root)
            roots.sweep(root)
    if not posix.access(layout.state, os.F_OK):
        roots.furnish(layout)


def _confine(layout: Layout) -> None:
    if not layout.use_kernel or _is_confined(layout):
        return
    from . import journal, landlock

    # The kernel attaches rules to files, so a path yet to be made opens the folder above it.
    writable = [nearest_existing(path) for path in layout.allowed]
    writable += [*SYSTEM_FOLDERS, layout.temp, layout.state]
    writable += [part(root) for root in layout.roots for part in (files_of, staging_of)]
    try:
        landlock.restrict(writable)
    except OSError as error:
        journal.record(layout, journal.UNCONFINED, error.strerror or str(error))
    else:
        journal.record(layout, journal.CONFINED)


def _is_confined(layout: Layout) -> bool:
    """Try it: the owner file is ours, but no rule makes it writable."""
    try:
        posix.close(posix.open(owner_of(layout.home), os.O_WRONLY))
    except PermissionError:
        return True
    return False
