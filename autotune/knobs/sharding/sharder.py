"""What all kinds of sharding do: take over DDP's models, and the optimizers that train them."""

import contextlib
import functools
import gc
import itertools
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ...probes.runtime import seams
from ...probes.runtime.events import Call, Runtime
from ...probes.runtime.patching import Function
from ...probes.runtime.private import never_compiled, skip_frames
from ...probes.runtime.tensors import parameters_of
from ..common.models import require_by_first_update
from ..common.private import in_backward, is_joining
from ..common.values import NO_DDP
from . import private
from .constants import KEY, ONE_RANK, OWN_SHARDING
from .errors import decline
from .lockstep import Lockstep
from .wire import Answer, Refused

_BETWEEN_TWO_RANKS = ("send", "recv", "wait")


class Sharder(ABC):
    # The names of the optimizers in torch.optim that this kind of sharding leaves exact.
    optimizer_names: tuple[str, ...]
    lockstep: Lockstep

    def __init__(self, runtime: Runtime, syncs_late: bool = False) -> None:
        self.runtime, self._syncs_late = runtime, syncs_late
        self.models: WeakSet[DistributedDataParallel] = WeakSet()
        self.optimizers: WeakSet[Optimizer] = WeakSet()
        # Those whose state is split, by a number that is the same on all ranks.
        self.adopted: WeakValueDictionary[int, Optimizer] = WeakValueDictionary()
        self.numbers: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()
        self._counter = itertools.count()
        # The script may drop its model on this rank while another rank is still saving it.
        self._kept: list[object] = []
        self.ranks: list[int] = []
        self._unsynced: WeakSet[DistributedDataParallel] = WeakSet()
        runtime.subscribe(["comm"], self._collective, self._collective_ended)
        seams.DDP_INIT.wrap(self.runtime.patcher, self._building)
        seams.DDP_FORWARD.wrap(self.runtime.patcher, self._forwarding)
        seams.OPTIMIZER_PROFILE_HOOK_STEP.wrap(self.runtime.patcher, self._hooking)
        seams.OPTIMIZER_ADD_PARAM_GROUP.wrap(self.runtime.patcher, self._adding_group)
        forbid_own_sharding(runtime, lambda: bool(self.ranks))
        require_by_first_update(runtime, KEY, lambda: self.ranks, NO_DDP)

    @abstractmethod
    def build(self, construct: Callable[[], None], model: DistributedDataParallel) -> None:
        """`construct` runs DDP's constructor. Call `connect` after it."""

    @abstractmethod
    def forward(self, model: DistributedDataParallel, run: Callable[[], Any]) -> Any:
        """Each call of a DDP wrapper with gradients."""

    @abstractmethod
    def is_split(self, parameter: torch.Tensor) -> bool:
        """Whether the optimizer's state for this parameter is to be split between ranks."""

    @abstractmethod
    def own_part(self, parameter: torch.Tensor, state: Answer) -> Answer | None:
        """What this rank keeps of a parameter's state."""

    @abstractmethod
    def whole_state(self, optimizer: Optimizer, position: int, parameter: torch.Tensor) -> Answer:
        """All of the state of the optimizer's parameter at this position."""

    @abstractmethod
    def stepping(self, optimizer: Optimizer) -> contextlib.AbstractContextManager[None]:
        """Inside this, the optimizer sees only what this rank is to update."""

    def together(self, doing: str) -> contextlib.AbstractContextManager[None]:
        return self.lockstep.together(doing)

    def lookup(self, kind: str, number: int, position: int) -> Answer:
        """Runs on the thread that answers other ranks."""
        if (optimizer := self.adopted.get(number)) is None:
            raise Refused("has already dropped this optimizer")
        state = optimizer.state.get(parameters_of(optimizer)[position], {})
        return {key: private.shard_of(value) for key, value in state.items()}

    def wrap(self, owner: object, name: str, around: Function, *also: object) -> None:
        self.runtime.wrap(owner, name, around, *also)

    def connect(self, ranks: list[int], device: torch.device) -> None:
        """These are the ranks over which DDP would replicate the model."""
        if len(ranks) == 1:
            decline(ONE_RANK)
        if not self.ranks:
            self.ranks, self.lockstep = ranks, Lockstep(ranks, device, self.lookup)
        elif ranks != self.ranks:
            decline("the script's models are replicated over different groups of ranks")

    def on_training_thread(self) -> bool:
        return threading.get_ident() == self.runtime.thread or in_backward()

    def read(self, index: int, *name: object) -> Answer:
        """What `lookup` gives on the rank at this index."""
        if not self.on_training_thread():
            decline("another thread uses the sharded state while it trains. Give that a copy")
        return self.lockstep.read(index, *name)

    def keep(self, value: object) -> None:
        self._kept.append(value)

    def adopt(self, optimizer: Optimizer) -> None:
        """Split whatever of its state is whole. All ranks are inside `together`."""
        if optimizer not in self.numbers:
            self.numbers[optimizer] = number = next(self._counter)
            self.adopted[number] = optimizer
            self.keep(optimizer)
        for parameter in filter(self.is_split, parameters_of(optimizer)):
            state = optimizer.state.pop(parameter, {})
            if (part := self.own_part(parameter, state)) is not None:
                optimizer.state[parameter] = part

    @never_compiled
    def trains_split(self, optimizer: Optimizer) -> bool:
        return any(map(self.is_split, parameters_of(optimizer)))

    def _building(self, original: Function, model: Any, /, *args: Any, **kwargs: Any) -> None:
        module = args[0] if args else kwargs.get("module")
        if isinstance(module, torch.nn.Module) and any(
            map(private.is_any_shard, module.parameters())
        ):
            decline("the script wraps a model in DDP that is sharded already")
        if self.ranks:
            with self.together("wraps another model"):
                self._let_go()
        self.build(lambda: original(model, *args, **kwargs), model)
        self.models.add(model)
        if built := [each for each in self.optimizers if each.state and self.trains_split(each)]:
            # State that was loaded before the wrap would otherwise stay whole for the first pass.
            with self.together("wraps a model"):
                for optimizer in sorted(built, key=self._order):
                    self.adopt(optimizer)

    def _order(self, optimizer: Optimizer) -> int:
        trained = set(map(id, parameters_of(optimizer)))
        everything = (p for model in self.models for p in model.parameters())
        return next(position for position, p in enumerate(everything) if id(p) in trained)

    def _let_go(self) -> None:
        """A script that trains one model after another must not pile them up."""
        references = WeakValueDictionary(enumerate(self._kept))
        self._kept.clear()
        gc.collect()
        self._kept += references.values()

    def _forwarding(self, original: Function, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not self._trains(model):
            return original(model, *args, **kwargs)
        return self.forward(model, functools.partial(original, model, *args, **kwargs))

    @never_compiled
    def _trains(self, model: DistributedDataParallel) -> bool:
        if model not in self.models or not torch.is_grad_enabled():
            return False
        if is_joining(model):
            decline("with `join`, a rank that runs out of data stops updating its shard")
        if model.require_backward_grad_sync or self._syncs_late:
            self._unsynced.discard(model)
        elif model.training:
            self._unsynced.add(model)
        return True

    def _hooking(self, original: Function, step: Function) -> Any:
        """Step hooks, the script's and the probes', run outside of ours and see nothing of it."""

        def sharded_step(optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
            if not self.ranks or not self.trains_split(optimizer):
                return step(optimizer, *args, **kwargs)
            self._check(optimizer)
            loss = None
            if closure := args[0] if args else kwargs.get("closure"):
                with torch.enable_grad():
                    loss = closure()
            self._step(optimizer, step)
            return loss

        skip_frames(sharded_step.__code__)
        return original(functools.wraps(step)(sharded_step))

    @never_compiled
    def _check(self, optimizer: Optimizer) -> None:
        kind = next(base for base in type(optimizer).__mro__ if not _inherits_step(base))
        if kind.__name__ not in self.optimizer_names or kind.__module__.split(".")[1:2] != [
            "optim"
        ]:
            decline(
                f"{type(optimizer).__name__} may need more than a rank's own shard for an update. "
                f"These of torch.optim do not: {', '.join(self.optimizer_names)}"
            )

    @never_compiled
    def _step(self, optimizer: Optimizer, step: Function) -> None:
        for model in self._unsynced:
            trained = set(map(id, parameters_of(optimizer)))
            if any(id(p) in trained and p.grad is not None for p in model.parameters()):
                decline("the script steps after `no_sync`, so each rank has weights of its own")
        with self.together("steps its optimizer"), private.unguarded():
            self.adopt(optimizer)
            with self.stepping(optimizer):
                step(optimizer)

    def _adding_group(self, original: Function, optimizer: Optimizer, param_group: Any) -> None:
        self.optimizers.add(optimizer)
        original(optimizer, param_group)

    def _collective(self, call: Call) -> None:
        if self._joins_all(call):
            self.lockstep.entered_collective()

    def _collective_ended(self, call: Call) -> None:
        if self._joins_all(call):
            self.lockstep.left_collective(call.returned)

    def _joins_all(self, call: Call) -> bool:
        if not self.ranks or call.label in _BETWEEN_TWO_RANKS:
            return False
        group = call.subject
        return group is None or (
            isinstance(group, dist.ProcessGroup) and group.size() == dist.get_world_size()
        )


def _inherits_step(kind: type) -> bool:
    """Torch gives each optimizer class that it meets a wrapper of the step that it inherits."""
    step = vars(kind).get("step")
    return step is None or not step.__qualname__.startswith(f"{kind.__qualname__}.")


def forbid_own_sharding(runtime: Runtime, ours: Callable[[], bool] = lambda: False) -> None:
    checked = False

    def check(call: Call) -> None:
        nonlocal checked
        if call.label == "step" and not checked:
            checked = True
            if not ours() and _is_sharded(call.subject):
                decline(OWN_SHARDING)

    runtime.subscribe(["optimizer"], check)


def _is_sharded(optimizer: Optimizer) -> bool:
    if type(optimizer).__name__ == "ZeroRedundancyOptimizer":
        return True
    return any(map(private.is_any_shard, parameters_of(optimizer)))
