"""Gives a sharded model whole parameters while the script evaluates, saves, loads or copies it."""

import contextlib
from collections.abc import Iterator
from typing import Any
from weakref import ref

import torch
from torch import nn

from ....probes.runtime.events import Call
from ....probes.runtime.patching import Function
from .. import private
from ..kept import forward_to
from .shard_owner import ShardOwner


class ModuleGuard:
    def __init__(self, sharder: ShardOwner[Any]) -> None:
        self._sharder, self._full_tensors = sharder, sharder.full_tensors
        self._nested = False
        self._calls: list[contextlib.ExitStack] = []
        # The tensors of state dicts, which under DDP go on following the weights.
        self._handed_out: list[tuple[ref[torch.Tensor], torch.Tensor]] = []
        sharder.runtime.subscribe(["forward", "inference"], self._called, self._call_ended)
        sharder.wrap(nn.Module, "state_dict", self._saving)
        sharder.wrap(nn.Module, "load_state_dict", self._loading)
        sharder.wrap(nn.Module, "__getstate__", self._pickling)
        sharder.wrap(nn.Module, private.CONVERT, self._converting)

    def take_back(self) -> None:
        """From now on, what has been handed out stands for the shards."""
        while self._handed_out:
            reference, parameter = self._handed_out.pop()
            if (kept := reference()) is not None:
                # A forgotten checkpoint must neither fill the device nor count as a view.
                kept.data = kept.to("cpu", copy=True)
                forward_to(kept, parameter.detach())

    @contextlib.contextmanager
    def _whole(self, root: nn.Module) -> Iterator[dict[int, torch.Tensor]]:
        """Yield the sharded parameter that each whole one stands for, by its storage."""
        slots = self._sharded_slots(root)
        lent = {}
        with private.unguarded():
            for _, _, sharded in slots:
                self._full_tensors.hold(whole := self._full_tensors.get(sharded))
                with torch.inference_mode(False):
                    lent[id(sharded)] = whole.tensor.requires_grad_(sharded.requires_grad)
        for module, name, sharded in slots:
            _put(module, name, lent[id(sharded)])
        try:
            yield {private.storage_id(lent[id(sharded)]): sharded for _, _, sharded in slots}
        finally:
            for module, name, sharded in slots:
                # As with `load_state_dict(assign=True)`.
                found = private.slots(module)[name]
                if found is not lent[id(sharded)] and found is not sharded:
                    lent[id(sharded)].detach().copy_(found.detach())
                _put(module, name, sharded)

    def _sharded_slots(self, root: nn.Module) -> list[tuple[nn.Module, str, torch.Tensor]]:
        slots = ((m, *slot) for m in root.modules() for slot in private.slots(m).items())
        return [slot for slot in slots if slot[-1] in self._full_tensors]

    def _called(self, call: Call) -> None:
        self._calls.append(stack := contextlib.ExitStack())
        if self._sharder.passing:
            return
        if call.phase == "inference" or not any(
            m in self._sharder.models for m in call.subject.modules()
        ):
            stack.enter_context(self._whole(call.subject))

    def _call_ended(self, call: Call) -> None:
        if self._calls:
            self._calls.pop().close()

    @contextlib.contextmanager
    def _outermost(self) -> Iterator[bool]:
        nested, self._nested = self._nested, True
        try:
            yield not nested
        finally:
            self._nested = nested

    def _saving(self, original: Function, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        with self._outermost() as outermost:
            if not outermost:
                return original(module, *args, **kwargs)
            with self._whole(module) as stands_for:
                state = original(module, *args, **kwargs)
        for key, value in state.items() if stands_for else ():
            if type(value) in (torch.Tensor, nn.Parameter) and value.layout == torch.strided:
                sharded = stands_for.get(private.storage_id(value))
                if sharded is not None and isinstance(value, nn.Parameter):
                    state[key] = sharded  # `keep_vars`
                elif sharded is not None and value.shape == sharded.shape:
                    self._handed_out.append((ref(value), sharded))
        return state

    def _loading(self, original: Function, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        with self._whole(module):
            return original(module, *args, **kwargs)

    def _pickling(self, original: Function, module: nn.Module) -> Any:
        """A copy is an ordinary module, which a process without autotune can load."""
        state = original(module)
        for model in self._sharder.sharded:
            if model.added & state.keys():
                state = {name: value for name, value in state.items() if name not in model.added}
                for name in (*private.FORWARD_HOOKS, *private.HOOK_FLAGS):
                    hooks = state[name].items()
                    own = (hook for hook in hooks if hook[0] not in self._sharder.hook_keys)
                    state[name] = type(state[name])(own)
        return state

    def _converting(
        self, original: Function, module: nn.Module, convert: Function, *args: Any, **kwargs: Any
    ) -> Any:
        """`to`, `cpu`, `half` and the like."""
        if not (slots := self._sharded_slots(module)):
            return original(module, convert, *args, **kwargs)
        kinds = {(sharded.dtype, sharded.device) for _, _, sharded in slots}
        samples = [torch.empty(0, dtype=dtype, device=device) for dtype, device in kinds]
        if all(convert(sample) is sample for sample in samples):
            # Torch would replace a DTensor even so.
            for owner, name, _ in slots:
                _put(owner, name, None)
            try:
                return original(module, convert, *args, **kwargs)
            finally:
                for owner, name, sharded in slots:
                    _put(owner, name, sharded)
        # Usually for the last save, which must not be lost. Training cannot go on after it.
        with self._whole(module):
            full_tensors = {id(old): private.slots(owner)[name] for owner, name, old in slots}
        copies = {key: nn.Parameter(p.detach(), p.requires_grad) for key, p in full_tensors.items()}
        for owner, name, sharded in slots:
            _put(owner, name, copies[id(sharded)])
        for model in self._sharder.sharded:
            model.dissolved |= any(inner is slots[0][0] for inner in model.module.modules())
        return original(module, convert, *args, **kwargs)


def _put(module: nn.Module, name: str, parameter: torch.Tensor | None) -> None:
    if type(module).__setattr__ is nn.Module.__setattr__:
        private.slots(module)[name] = parameter
    else:
        setattr(module, name, parameter)  # An RNN keeps a list of its weights.
