"""A feed-forward pair under torch's tensor parallelism, for ranks that have their own data.

A widening layer gathers all ranks' rows and computes its own slice of the hidden features. A
narrowing layer sums the slices' products and hands each rank its rows back.
"""

import dataclasses
import math
import zlib
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional as F

from ...probes.feed_forward import widens
from ...probes.runtime.patching import Function
from ...probes.runtime.tensors import tensors_in
from .data_flow import ASKS_KIND, ASKS_SHAPE, is_elementwise, name_of


class TensorGroup:
    """The ranks that split layers between them. A stage completes the sentence "This rank ..."."""

    def __init__(self, group: Any, device: torch.device) -> None:
        if device.type == "cuda" and dist.get_backend(group) == "gloo":
            self.refuse("split layers crash on CUDA tensors over gloo. Use NCCL")
        # DDP's buckets leave as they fill, in no fixed order with the layers' collectives.
        self.group: Any = dist.new_group(
            dist.get_process_group_ranks(group),
            backend=None if group is dist.group.WORLD else dist.get_backend(group),
            use_local_synchronization=group.size() < dist.get_world_size(),
        )
        self.device, self.size = device, group.size()
        self.mesh = DeviceMesh.from_group(self.group, device.type)

    def largest(self, stage: str, number: int) -> int:
        """The largest of the ranks' numbers, once all have come to this stage."""
        mark = zlib.crc32(stage.encode())
        numbers = torch.tensor([mark, -mark, number], device=self.device)
        dist.all_reduce(numbers, dist.ReduceOp.MAX, self.group)
        most, negated_least, largest = numbers.tolist()
        if most != -negated_least:
            self.refuse(f"this rank {stage}, but another does something else")
        return int(largest)

    def reach(self, stage: str) -> None:
        """Before a collective of the forward pass."""
        self.largest(stage, 0)

    def reach_backward(self, stage: str) -> None:
        self.reach(stage)

    def refuse(self, reason: str) -> NoReturn:
        raise RuntimeError(reason)


class _Twin(nn.Linear):
    """Takes torch's hooks in the place of the model's own layer, whose copies stay ordinary."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        # From our own module, which the guard on sharded tensors trusts.
        return F.linear(input, self.weight, self.bias)


class SplitLinear:
    """Replaces the layer's parameters with shards of the first rank's. Call it instead of it.

    A narrowing layer's bias stays whole, for DDP to average.
    """

    def __init__(self, name: str, layer: nn.Linear, tensor_group: TensorGroup) -> None:
        self.name, self.layer, self._tensor_group = name, layer, tensor_group
        self._twin: Any = _Twin(1, 1, bias=False, device="meta")
        for key, parameter in self.splits(layer).items():
            setattr(self._twin, key, parameter)
        if widens(layer):
            parallelize_module(
                self._twin, tensor_group.mesh, ColwiseParallel(input_layouts=Shard(0))
            )
        else:
            parallelize_module(
                self._twin, tensor_group.mesh, RowwiseParallel(output_layouts=Shard(0))
            )
        self.parameters: dict[str, nn.Parameter] = dict(self._twin.named_parameters())
        for key, parameter in self.parameters.items():
            _average_gradients(parameter)
            # Torch 2.9 makes every shard trainable.
            parameter.requires_grad_(getattr(layer, key).requires_grad)
            setattr(layer, key, parameter)

    @staticmethod
    def splits(layer: nn.Linear) -> dict[str, nn.Parameter]:
        return {key: p for key, p in layer.named_parameters() if key == "weight" or widens(layer)}

    def __call__(self, input: torch.Tensor) -> torch.Tensor:
        if isinstance(input, Hidden) == widens(self.layer):
            self._tensor_group.refuse(
                f"`{self.name}` gets another kind of input than when it was watched"
            )
        return self._narrow(input.part) if isinstance(input, Hidden) else self._widen(input)

    def gathered(self) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The whole weight and bias, to compute this rank's rows as the plain layer does."""
        self._tensor_group.reach(f"gathers `{self.name}`")
        whole = {"bias": self.layer.bias}
        parameter: Any
        for key, parameter in self.parameters.items():
            whole[key] = self._watched(parameter.full_tensor(grad_placements=[Partial()]))
        return whole["weight"], whole["bias"]

    def _widen(self, input: torch.Tensor) -> torch.Tensor:
        rows = input.reshape(-1, self.layer.in_features)
        stage = f"runs `{self.name}` on {rows.dtype}{' with gradients' * rows.requires_grad}"
        height = self._tensor_group.largest(stage, max(len(rows), 1))
        values = self._watched(self._twin(_padded(rows, height)))
        shape = (*input.shape[:-1], self.layer.out_features)
        return _Part(values, shape, self.name, self._tensor_group).as_tensor()

    def _narrow(self, part: "_Part") -> torch.Tensor:
        self._tensor_group.reach(f"runs `{self.name}` after the functions {part.history:08x}")
        shape = torch.Size([len(part.values), part.shape[-1]])
        hidden = DTensor.from_local(
            part.values, self._tensor_group.mesh, [Shard(1)], shape=shape, stride=(shape[1], 1)
        )
        rows: torch.Tensor = self._watched(self._twin(hidden))[: part.rows]
        # A tensor of its own either way, which the model may change in place.
        rows = rows.clone() if self.layer.bias is None else rows + self.layer.bias.to(rows.dtype)
        return rows.view(*part.shape[:-1], self.layer.out_features)

    def _watched(self, tensor: Any) -> Any:
        if tensor.requires_grad:
            tensor_group, stage = self._tensor_group, f"has a gradient for `{self.name}`"
            tensor.register_hook(lambda gradient: tensor_group.reach_backward(stage))
        return tensor


def _average_gradients(parameter: Any) -> None:
    """A shard's gradient is the sum over all ranks' rows, and DDP's is the mean over ranks."""
    mesh, placements = parameter.device_mesh, parameter.placements
    shape, stride = parameter.shape, parameter.stride()

    def average(gradient: Any) -> torch.Tensor:
        mean = gradient.redistribute(mesh, placements).to_local() / mesh.size()
        # Fused optimizers read raw memory.
        return DTensor.from_local(mean.contiguous(), mesh, placements, shape=shape, stride=stride)

    # A frozen parameter takes no hook, but keeps one for the day when it is trained.
    parameter.requires_grad_().register_hook(average)


def _padded(rows: torch.Tensor, height: int) -> torch.Tensor:
    """Their outputs are cut off again, so the added rows have no part in any gradient."""
    return F.pad(rows, (0, 0, 0, height - len(rows))) if len(rows) < height else rows.contiguous()


@dataclasses.dataclass
class _Part:
    """This rank's slice of the hidden features, for the padded rows of all ranks."""

    values: torch.Tensor
    # Of the tensor that the plain model has here.
    shape: tuple[int, ...]
    source: str
    tensor_group: TensorGroup
    # A checksum of the functions so far. Each rank applies its own to the others' rows.
    history: int = 0

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    def as_tensor(self) -> "Hidden":
        # Without data, so that code which bypasses `__torch_function__` fails and cannot misread.
        hidden = torch.empty(self.shape, dtype=self.values.dtype, device="meta").as_subclass(Hidden)
        hidden.part = self
        return hidden

    def dropped(self, p: float = 0.5, training: bool = True, inplace: bool = False) -> torch.Tensor:
        """Each rank draws the mask that it draws in the plain run, and deals out its slices."""
        if not (training and p):
            return self.values
        tensor_group, width = self.tensor_group, self.shape[-1]
        tensor_group.reach(f"drops {p} of the features of `{self.source}`")
        drawn = F.dropout(self.values.new_ones(self.shape), p, training, inplace)
        mask = _padded(drawn.view(-1, width).bool(), len(self.values) // tensor_group.size)
        slices = [each.flatten() for each in mask.view(torch.uint8).chunk(tensor_group.size, dim=1)]
        kept = self.values.new_empty(self.values.numel(), dtype=torch.uint8)
        received, sent = (
            [len(kept) // tensor_group.size] * tensor_group.size,
            list(map(len, slices)),
        )
        dist.all_to_all_single(kept, torch.cat(slices), received, sent, tensor_group.group)
        dropped = self.values * kept.view(torch.bool).view(self.values.shape)
        return dropped * (1 / (1 - p)) if p < 1 else dropped


class Hidden(torch.Tensor):
    """What the model's code holds between the layers of a pair. It takes elementwise functions."""

    part: _Part

    @classmethod
    def __torch_function__(
        cls, function: Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, name_of(function)
        hidden = [each for each in tensors_in((args, kwargs)) if isinstance(each, Hidden)]
        first = hidden[0].part
        if name in ASKS_SHAPE:
            return function(torch.empty(first.shape, device="meta"), *args[1:], **kwargs)
        if name in ASKS_KIND:
            return function(first.values)
        if not is_elementwise(name, args, kwargs, list(hidden)):
            first.tensor_group.refuse(
                f"the hidden tensor of `{first.source}` now goes through `{name}`, which needs "
                "more than a rank's slice of it"
            )
        described = [name, *(x.part.history if isinstance(x, Hidden) else x for x in args)]
        described += [x.part.history if isinstance(x, Hidden) else x for x in kwargs.values()]
        # Each rank names a device of its own.
        history = repr([each for each in described if not isinstance(each, torch.device)])
        in_place = kwargs.get("inplace") or _works_in_place(function.__name__)
        if name == "dropout":
            kwargs = {"training" if key == "train" else key: x for key, x in kwargs.items()}
            values = first.dropped(*args[1:], **kwargs)
        else:
            if in_place:
                first.values = first.values.clone()  # What DTensor hands out must not be changed.
            options = {key: _values_of(value) for key, value in kwargs.items()}
            values = function(*map(_values_of, args), **options)
        part = dataclasses.replace(first, values=values, history=zlib.crc32(history.encode()))
        if in_place or values is first.values:
            hidden[0].part = part
            return hidden[0]
        return part.as_tensor()


def _works_in_place(name: str) -> bool:
    return name.startswith("__i") if name.startswith("__") else name.endswith("_")


def _values_of(value: Any) -> Any:
    return value.part.values if isinstance(value, Hidden) else value
