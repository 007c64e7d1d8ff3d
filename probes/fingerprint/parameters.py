"""Names the script's tensors in a way that no wrapper or sharding changes."""

from collections.abc import Iterable, Iterator

import torch
from torch.nn.parameter import is_lazy

from . import private

Named = dict[str, torch.Tensor]


class Parameters:
    def __init__(self) -> None:
        # The outermost modules with weights of their own, in the order of their first call.
        self._roots: list[torch.nn.Module] = []
        self._inner: set[int] = set()
        # What an optimizer trains that belongs to none of them.
        self._loose: Named = {}

    def meet(self, module: torch.nn.Module) -> list[torch.Tensor]:
        """Take note of a module that the script calls, and return the weights that are new."""
        if id(module) in self._inner or next(module.parameters(), None) is None:
            return []
        known = set(map(id, self.weights().values()))
        new: list[torch.Tensor] = [p for p in module.parameters() if id(p) not in known]
        if new:
            self._roots.append(module)
            self._inner.update(map(id, module.modules()))
        return new

    def is_first(self, module: torch.nn.Module) -> bool:
        """Whether this is the model that samples enter, or a wrapper of it."""
        if not self._roots:
            return False
        return next(module.parameters(), None) is next(self._roots[0].parameters())

    def weights(self) -> Named:
        # Read afresh each time: FSDP swaps a module's parameters as it gathers and frees them.
        named = self._named(root.named_parameters() for root in self._roots)
        inside = set(map(id, named.values()))
        return named | {name: p for name, p in self._loose.items() if id(p) not in inside}

    def buffers(self) -> Named:
        named = self._named(root.named_buffers() for root in self._roots)
        return {name: each for name, each in named.items() if each.is_floating_point()}

    def among(self, tensors: Iterable[torch.Tensor], adopt: bool = False) -> Named:
        """Name these. With `adopt`, one that no module holds is known from now on."""
        names = {id(tensor): name for name, tensor in self.weights().items()}
        named = {}
        for tensor in tensors:
            if adopt and id(tensor) not in names:
                names[id(tensor)] = f"<tensor {len(self._loose)}>"
                self._loose[names[id(tensor)]] = tensor
            if id(tensor) in names:
                named[names[id(tensor)]] = tensor
        return named

    @staticmethod
    def _named(per_root: Iterable[Iterator[tuple[str, torch.Tensor]]]) -> Named:
        named: Named = {}
        seen = set()
        for number, tensors in enumerate(per_root):
            for path, tensor in tensors:
                if id(tensor) in seen or is_lazy(tensor):
                    continue
                seen.add(id(tensor))
                name = ".".join(w for w in path.split(".") if w not in private.WRAPPER_NAMES)
                name = f"{name} (model {number + 1})" if number else name
                while name in named:
                    name += "'"
                named[name] = tensor
        return named
