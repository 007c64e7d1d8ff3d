"""The methods of DataLoader, DDP and the optimizer that probes and knobs plug into.

Each is patched here, once, and only while something is plugged in. A wrapper can be taken out at
any time, whatever came after it.
"""

import inspect
from collections.abc import Callable
from functools import partial, wraps
from types import FunctionType
from typing import Any

from torch.nn.parallel import DistributedDataParallel
from torch.optim import Adam, Optimizer
from torch.utils.data import DataLoader

from . import private
from .patching import Function, Patcher

# From what is to be wrapped, the wrapper.
Build = Callable[[Function], Function]


class _Chain:
    """One patch, and the wrappers behind it."""

    def __init__(self, owner: type, name: str) -> None:
        self.builds: list[Build] = []
        self.patcher = Patcher()
        self._original = self._call = getattr(owner, name)

        def seam(*args: Any, **kwargs: Any) -> Any:
            return self._call(*args, **kwargs)

        private.skip_frames(seam.__code__)
        self.patcher.wrap_directly(owner, name, lambda original: seam)

    def link(self) -> None:
        call = self._original
        for build in self.builds:
            call = build(call)
            if isinstance(call, FunctionType):
                private.skip_frames(call.__code__)
        self._call = call


class Seam:
    """One method of a class. A later wrapper runs around an earlier one."""

    def __init__(self, owner: type, name: str) -> None:
        self.owner, self.name = owner, name
        self._chain: _Chain | None = None

    def wrap(self, patcher: Patcher, around: Function) -> None:
        """Make the method call `around(inner, ...)`, until `patcher` is undone."""
        private.skip_frames(around.__code__)
        self.wrap_directly(patcher, lambda inner: partial(around, inner))

    def wrap_directly(self, patcher: Patcher, build: Build) -> None:
        """`build(inner)` is the wrapper itself. It is called again as other wrappers come or go."""
        chain = self._chain = self._chain or _Chain(self.owner, self.name)

        def remove() -> None:
            chain.builds.remove(build)
            chain.link()
            if not chain.builds:
                chain.patcher.undo()
                self._chain = None

        chain.builds.append(build)
        chain.link()
        patcher.on_undo(remove)


def wrap_iterator_starts(patcher: Patcher, around: Function) -> None:
    """Wrap `__init__` and `_reset` in each kind of loader iterator, also one that is defined later.

    A subclass of DataLoader may start a pass with those, and never call `DataLoader.__iter__`.
    """
    base: Any = private.LoaderIterator

    def wrap(kind: type) -> None:
        for name in vars(kind).keys() & {"__init__", "_reset"}:
            private.skip_frames(patcher.wrap(kind, name, around).__code__)

    @wraps(base.__init_subclass__)
    def defined(kind: type, /, **options: object) -> None:
        super(base, kind).__init_subclass__(**options)
        wrap(kind)

    private.skip_frames(around.__code__)
    for kind in _subclasses(base):
        wrap(kind)
    patcher.set(base, "__init_subclass__", classmethod(defined))


def _subclasses(kind: type) -> set[type]:
    children: list[type] = kind.__subclasses__()
    return set(children).union(*map(_subclasses, children))


LOADER_INIT = Seam(DataLoader, "__init__")
LOADER_ITER = Seam(DataLoader, "__iter__")
ITERATOR_INIT = Seam(private.LoaderIterator, "__init__")
ITERATOR_RESET = Seam(private.LoaderIterator, "_reset")
ITERATOR_NEXT = Seam(private.LoaderIterator, "__next__")
ITERATOR_NEXT_INDEX = Seam(private.LoaderIterator, private.NEXT_INDEX)
# Inside `__next__`: with workers, and without.
WORKERS_NEXT_DATA = Seam(private.WorkerIterator, "_next_data")
RANK_NEXT_DATA = Seam(private.RankIterator, "_next_data")
# Gets each of the workers' batches as it is handed out.
WORKERS_PROCESS_DATA = Seam(private.WorkerIterator, "_process_data")
MAP_FETCH = Seam(private.MapFetcher, "fetch")
STREAM_FETCHER_INIT = Seam(private.StreamFetcher, "__init__")
STREAM_FETCH = Seam(private.StreamFetcher, "fetch")

DDP_INIT = Seam(DistributedDataParallel, "__init__")
# Read now, since the script may put a wrapper of its own around that method.
DDP_SIGNATURE = inspect.signature(DistributedDataParallel.__init__)
DDP_BUILD_REDUCER = Seam(DistributedDataParallel, "_ddp_init_helper")
DDP_FORWARD = Seam(DistributedDataParallel, "forward")
DDP_POST_FORWARD = Seam(DistributedDataParallel, "_post_forward")
DDP_SYNC_BUFFERS = Seam(DistributedDataParallel, "_sync_module_buffers")
DDP_JOIN_HOOK = Seam(DistributedDataParallel, "join_hook")
DDP_REGISTER_HOOKS = (
    Seam(DistributedDataParallel, "register_comm_hook"),
    Seam(DistributedDataParallel, "_register_builtin_comm_hook"),
)

OPTIMIZER_INIT = Seam(Optimizer, "__init__")
ADAM_INIT = Seam(Adam, "__init__")
OPTIMIZER_ADD_PARAM_GROUP = Seam(Optimizer, "add_param_group")
# Gets each optimizer class's `step`, and returns it with the step hooks around it.
OPTIMIZER_PROFILE_HOOK_STEP = Seam(Optimizer, "profile_hook_step")
OPTIMIZER_ZERO_GRAD = Seam(Optimizer, "zero_grad")
OPTIMIZER_STATE_DICT = Seam(Optimizer, "state_dict")
OPTIMIZER_LOAD_STATE_DICT = Seam(Optimizer, "load_state_dict")
OPTIMIZER_GETSTATE = Seam(Optimizer, "__getstate__")
