"""An optimizer's state goes into a checkpoint whole, and comes out of one in parts."""

import contextlib
import io
import pickle
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from ...probes.runtime import seams
from ...probes.runtime.patching import Function
from ...probes.runtime.tensors import parameters_of
from . import private
from .sharder import Sharder
from .wire import Answer


class Checkpoints:
    def __init__(self, sharder: Sharder) -> None:
        self._sharder = sharder
        # Inside `torch.save`, which then gathers nothing twice.
        self.writing = False
        self._gathered: dict[Optimizer, dict[torch.Tensor, Answer]] = {}
        seams.OPTIMIZER_STATE_DICT.wrap(sharder.runtime.patcher, self._saving)
        seams.OPTIMIZER_GETSTATE.wrap(sharder.runtime.patcher, self._pickling)
        seams.OPTIMIZER_LOAD_STATE_DICT.wrap(sharder.runtime.patcher, self._loading)
        sharder.wrap(torch.serialization, "save", self._writing, torch)

    def _saving(self, original: Function, optimizer: Optimizer) -> Any:
        saved = original(optimizer)
        if optimizer in self._sharder.numbers:
            indexes = _indexes(saved)
            saved["state"] = {indexes[at]: state for at, _, state in self._states(optimizer)}
        return saved

    def _pickling(self, original: Function, optimizer: Optimizer) -> Any:
        pickled = original(optimizer)
        if optimizer in self._sharder.numbers:
            states = self._gathered.get(optimizer) or {p: s for _, p, s in self._states(optimizer)}
            if self.writing:
                self._gathered[optimizer] = states
            pickled["state"] = defaultdict(dict, states)
        return pickled

    def _states(self, optimizer: Optimizer) -> Iterator[tuple[int, torch.Tensor, Answer]]:
        for position, parameter in enumerate(parameters_of(optimizer)):
            if self._sharder.is_split(parameter):
                state = self._sharder.whole_state(optimizer, position, parameter)
            else:
                state = optimizer.state.get(parameter, {})
            if state:
                yield position, parameter, state

    def _loading(self, original: Function, optimizer: Optimizer, state_dict: Any) -> None:
        sharder, parameters = self._sharder, parameters_of(optimizer)
        if not sharder.trains_split(optimizer) or len(_indexes(state_dict)) != len(parameters):
            original(optimizer, state_dict)
            return
        # Split before torch moves it to the device, where all of it may not fit.
        states = dict(state_dict["state"])
        for index, parameter in zip(_indexes(state_dict), parameters, strict=True):
            if sharder.is_split(parameter):
                part = sharder.own_part(parameter, states.pop(index, {}))
                states.update({index: part} if part else {})
        with sharder.together("loads its optimizer's state"), private.unguarded():
            original(optimizer, {**state_dict, "state": states})
            sharder.adopt(optimizer)

    def _writing(self, original: Function, /, obj: object, *args: Any, **kwargs: Any) -> Any:
        """Gather first: `torch.save` empties its file before it looks at what it is to write."""
        if not self._sharder.ranks or not self._sharder.on_training_thread():
            return original(obj, *args, **kwargs)
        self.writing = True
        try:
            # What only the script's own pickler can write is left to that.
            with contextlib.suppress(pickle.PicklingError, AttributeError, TypeError):
                _Rehearsal(io.BytesIO()).dump(obj)
            return original(obj, *args, **kwargs)
        finally:
            self.writing = False
            self._gathered.clear()


class _Rehearsal(pickle.Pickler):
    def persistent_id(self, obj: Any) -> int | None:
        data = isinstance(obj, torch.storage.TypedStorage | torch.UntypedStorage)
        return 0 if data or type(obj).__name__ == "ndarray" else None


def _indexes(state_dict: Any) -> list[Any]:
    return [index for group in state_dict["param_groups"] for index in group["params"]]
