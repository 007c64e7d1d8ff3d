"""Runs a script in a forked process as `python` would run it in a new one."""

import atexit
import builtins
import contextlib
import os
import runpy
import sys
import threading
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from autotune.knobs.env.knob import read_on_import
from autotune.launch.in_rank import startup, teardown
from autotune.launch.local.leader import execute
from autotune.launch.plan import Plan
from autotune.probes.runtime import seams
from autotune.probes.runtime.patching import Function, Patcher
from autotune.probes.runtime.ranks import flush_output


def run_as_main(argv: list[str]) -> None:
    """Only for the interpreter, its `-u`, and then `script ARGS...` or `-m module ARGS...`."""
    if argv[:2] != [sys.executable, "-u"] or read_on_import(Plan.from_environment().config):
        execute(argv)
    # Forked ranks would otherwise all draw the same random numbers.
    torch.default_generator.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if threads := os.environ.get("OMP_NUM_THREADS"):
        torch.set_num_threads(int(threads))
    sys.orig_argv = argv
    # Ranks hang at teardown unless the script's globals live until `os._exit`.
    main = sys.modules["__main__"] = ModuleType("__main__")
    _keep_the_last_ddp_model()
    teardown.PAUSE_S = 0  # With that, and without a shutdown, gloo's threads can do no harm.
    if sys.platform == "linux":
        _keep_gloo_from_spinning()
    code = 0
    try:
        _execute(argv[2:], main)
    except SystemExit as stop:
        if isinstance(stop.code, int | None):
            code = stop.code or 0
        else:
            print(stop.code, file=sys.stderr)
            code = 1
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__)
        code = 1
    threading._shutdown()
    atexit._run_exitfuncs()
    flush_output()
    os._exit(code)


def _keep_the_last_ddp_model() -> None:
    """One that a `main()` frees as it returns can deadlock with gloo's threads over the GIL."""
    kept: list[object] = []

    def building(original: Callable[..., None], model: object, *args: Any, **kwargs: Any) -> None:
        kept[:] = [model]
        original(model, *args, **kwargs)

    seams.DDP_INIT.wrap(Patcher(), building)


def _keep_gloo_from_spinning() -> None:
    """Its I/O thread preempts the holder of a lock, and then polls that for a whole time slice.

    On busy cores that can take half of a rank's CPU time. A batch thread preempts nobody.
    """

    def creating(original: Function, /, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        for thread in Path("/proc/self/task").iterdir():
            with contextlib.suppress(OSError):
                if (thread / "comm").read_text() == "gloo_tcp_loop\n":
                    os.sched_setscheduler(int(thread.name), os.SCHED_BATCH, os.sched_param(0))

    Patcher().wrap(torch.distributed.ProcessGroupGloo, "__init__", creating)


def _execute(words: list[str], main: ModuleType) -> None:
    if words[0] == "-m":
        sys.argv = ["-m", *words[2:]]
        sys.path.insert(0, os.getcwd())
        _start()
        runpy._run_module_as_main(words[1])
        return
    path = os.path.join(os.getcwd(), words[0])
    sys.argv = list(words)
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    _start()
    loader = SourceFileLoader("__main__", path)
    vars(main).update(__file__=path, __loader__=loader, __cached__=None)
    exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main))


def _start() -> None:
    """The rank has torch before its script asks for it, and `lineage` must know when that does."""
    lineage, patcher = startup.start(), Patcher()

    def importing(original: Function, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if name.partition(".")[0] == "torch":
            patcher.undo()
            lineage.imported_torch()
        return original(name, *args, **kwargs)

    patcher.wrap(builtins, "__import__", importing)
