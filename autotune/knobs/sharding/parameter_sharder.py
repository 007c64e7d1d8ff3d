"""What FSDP and tensor parallelism share: parameters that are DTensors, behind the script's DDP.

They act as such only in a training pass through that wrapper, which all ranks take together.
Anything else that the script does with the model is the business of the rank that does it.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ...probes.runtime import seams
from ...probes.runtime.events import Call, Runtime
from ...probes.runtime.patching import Function
from ...probes.runtime.private import never_compiled, skip_frames
from . import private
from .constants import ELEMENTWISE, OWN_HOOK
from .errors import decline
from .full_state.module_guard import ModuleGuard
from .full_state.shard_owner import Model, ShardOwner
from .full_state.tensor_guard import TensorGuard
from .gradients import Gradients, on_shards
from .kept import successor_of
from .route import Route
from .wire import Answer


class ParameterSharder(ShardOwner[Model]):
    optimizer_names = ELEMENTWISE

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self.route: Route | None = None
        self._of: WeakKeyDictionary[DistributedDataParallel, Model] = WeakKeyDictionary()
        self._pass_failed = self._stepped = False
        self._last_backward: list[str] = []
        # Whether a forward pass awaits its backward pass.
        self._pending = False
        self._backward: contextlib.ExitStack | None = None
        for seam in seams.DDP_REGISTER_HOOKS:
            seam.wrap(runtime.patcher, self._hooking_up)
        runtime.subscribe(["backward"])
        self.wrap(torch.autograd, "backward", self._differentiating)
        self._modules = ModuleGuard(self)
        TensorGuard(self)
        Gradients(self)
        seams.OPTIMIZER_ADD_PARAM_GROUP.wrap(self.runtime.patcher, self._following)

    @property
    def passing(self) -> bool:
        return self.route is not None

    def take_over(
        self, model: DistributedDataParallel, mesh: DeviceMesh, shard: Callable[[], Model]
    ) -> None:
        """`shard` splits the model's parameters over the last dimension of the mesh."""
        self.shard_group = mesh.get_group(mesh.ndim - 1)
        self.connect(dist.get_process_group_ranks(model.process_group), model.device)
        self.full_tensors.holders = list(
            map(self.ranks.index, dist.get_process_group_ranks(self.shard_group))
        )
        with self.update("wraps a model"):
            sharded = shard()
            for parameter in sharded.parameters:
                self.full_tensors.add(parameter)
            while sharded.viewed:
                self.full_tensors.hold_viewed(*sharded.viewed.pop())
        self._of[model] = sharded
        self.sharded.add(sharded)
        self.hook_keys |= sharded.hook_keys
        self.keep(sharded)
        for optimizer in self.optimizers:
            _follow(optimizer)

    def enter_backward(self) -> None:
        """A gradient has come to a sharded part of a model."""
        if self._backward is None or torch.is_grad_enabled():
            decline("shards allow neither `autograd.grad` nor `create_graph`. zero1 does")
        if not self.passing:
            self._begin_backward()

    def forward(self, model: DistributedDataParallel, run: Callable[[], Any]) -> Any:
        if self.passing:
            return run()
        self._begin_forward(model)
        returned = False
        try:
            output = run()
            returned = True
            return output
        finally:
            self._end_forward(model, returned)

    def is_split(self, parameter: torch.Tensor) -> bool:
        return parameter in self.full_tensors

    def own_part(self, parameter: torch.Tensor, state: Answer) -> Answer | None:
        for key, value in state.items():
            if torch.is_tensor(value) and value.dim() and not private.is_sharded(value):
                if value.shape != parameter.shape:
                    decline(f"the optimizer's `{key}` has another shape than its parameter")
                own = self.full_tensors.own_slice(value, parameter).to(parameter.device, copy=True)
                state = {**state, key: private.sharded_like(own.contiguous(), parameter)}
        return state or None

    def whole_state(self, optimizer: Optimizer, position: int, parameter: torch.Tensor) -> Answer:
        state = dict(optimizer.state.get(parameter, {}))
        with private.unguarded():
            for key, value in state.items():
                if private.is_sharded(value):
                    state[key] = self.full_tensors.on_cpu(value)
                elif torch.is_tensor(value):
                    state[key] = value.to("cpu", copy=True)
        return state

    @contextlib.contextmanager
    def stepping(self, optimizer: Optimizer) -> Iterator[None]:
        self._weights_will_change()
        self._stepped = True
        with on_shards(optimizer):
            yield

    def lookup(self, kind: str, number: int, position: int, key: str = "") -> Answer:
        if kind == "state":
            return {key: super().lookup(kind, number, position)[key]}
        return self.full_tensors.lookup(kind, number)

    @contextlib.contextmanager
    def together(self, doing: str, writes: bool = True) -> Iterator[None]:
        if self.lockstep.inside:
            yield
            return
        changed, checksum = self.full_tensors.changes()
        if changed:
            doing = (
                f"has changed {len(changed)} sharded tensors itself (to {checksum:08x}) and {doing}"
            )
        self._stepped = False
        with self.lockstep.together(doing, writes):
            self._modules.take_back()
            with self.full_tensors.changing(changed):
                if any(whole.name[0] == "parameter" for whole in changed):
                    self._weights_will_change()
                yield
        self.full_tensors.refresh(self._stepped)

    @contextlib.contextmanager
    def update(self, doing: str) -> Iterator[None]:
        updating = self.updating
        with self.together(doing):
            self.updating = True
            try:
                yield
            finally:
                self.updating = updating

    def _weights_will_change(self) -> None:
        # What a forward pass has gathered, and no backward pass has freed, is about to be stale.
        for model in self.sharded:
            model.reshard()

    def _hooking_up(self, original: Function, model: Any, /, *args: Any, **kwargs: Any) -> None:
        if model in self._of:
            decline(OWN_HOOK)
        original(model, *args, **kwargs)

    def _following(self, original: Function, optimizer: Optimizer, param_group: Any) -> None:
        original(optimizer, param_group)
        _follow(optimizer)

    @never_compiled
    def _begin_forward(self, model: DistributedDataParallel) -> None:
        sharded = self._of[model]
        if self._pass_failed:
            decline("the script goes on after an error in a pass, which leaves the ranks apart")
        if sharded.dissolved:
            decline("the script moves or casts its model, and then goes on training it")
        # A rank that has evaluated alone meets the others' broadcast from that pass, not from this.
        private.sync_buffers(model)
        doing = f"calls its model with gradients, in {'train' if model.training else 'eval'} mode"
        self.runtime.run(Call("comm", "barrier", model.process_group, (doing,)), self._meet)
        self.lockstep.entered_collective()
        self.route, self._pending = Route(self.lockstep, sharded.last_forward), True
        sharded.show(gathered=True)

    def _meet(self, doing: str) -> None:
        with self.together(doing):
            pass

    @never_compiled
    def _end_forward(self, model: DistributedDataParallel, returned: bool) -> None:
        self._of[model].show(gathered=False)
        self.lockstep.left_collective(returned)
        self._end_pass(returned)

    def _differentiating(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        if self._backward is not None or not self.sharded:
            return original(*args, **kwargs)
        return self._run_backward(functools.partial(original, *args, **kwargs))

    @never_compiled
    def _run_backward(self, run: Callable[[], Any]) -> Any:
        try:
            with contextlib.ExitStack() as self._backward:
                # Otherwise only once it turns out that this pass is one through a sharded model.
                if self._pending:
                    self._begin_backward()
                return run()
        finally:
            self._backward = None

    def _begin_backward(self) -> None:
        assert self._backward is not None
        self._backward.enter_context(self.together("takes a backward pass", writes=False))
        self._backward.push(self._end_backward)
        self.route, self._pending = Route(self.lockstep, self._last_backward), False

    def _end_backward(self, error: type[BaseException] | None, *details: object) -> None:
        self._end_pass(returned=error is None)

    def _end_pass(self, returned: bool) -> None:
        route, self.route = self.route, None
        self._pass_failed |= not returned
        if route and returned:
            route.end()


def _follow(optimizer: Optimizer) -> None:
    """Give an optimizer the sharded parameters that have replaced its own."""
    for group in optimizer.param_groups:
        group["params"][:] = map(successor_of, group["params"])
    for parameter in list(optimizer.state):
        optimizer.state[successor_of(parameter)] = optimizer.state.pop(parameter)


skip_frames(ParameterSharder.forward.__code__)
