"""How the script trains: its parallelism, precision and DDP settings."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from .call_sites import Samplings
from .observer import Observer, Training
from .parameters import trained_parameters
from .records import ModelRecord, RankRecord
from .runtime import private, seams
from .runtime.events import Call
from .runtime.tensors import dtype_name, parameters_of


def outermost(call: Call) -> nn.Module:
    """The model of a forward pass. `ddp.forward(...)` shows only as a call of what it wraps."""
    ddp = private.running_ddp()
    module: nn.Module = call.subject if ddp is None else ddp
    return module


def all_modules(training: Training) -> list[nn.Module]:
    modules = {id(m): m for root in training.modules.values() for m in root.modules()}
    return list(modules.values())


class Model(Observer):
    def attach(self) -> None:
        self._record = ModelRecord()
        self._bucket_caps: dict[int, float | None] = {}
        self._compiled_before = self._compiled_during = (0, 0.0)
        self._timing = False
        self._startup_s = 0.0
        self._steps = 0
        self._met_at: Any = WeakIdKeyDictionary()
        self._samplings = Samplings()
        self.subscribe(["data"], self._samplings.fetching)
        self.after(seams.LOADER_INIT, self._samplings.built)
        self.subscribe(["forward"], self._forward)
        self.subscribe(["optimizer"], self._optimizer, self._optimizer)
        self.after(seams.DDP_INIT, self._wrapped)
        self.after(seams.Seam(torch.autocast, "__enter__"), self._autocasting)

    def start(self) -> None:
        self._timing = True
        self._compiled_before = private.compilations()
        self._startup_s = private.compile_seconds()
        self.runtime.unsubscribe(self._samplings.fetching)

    def warm_up(self) -> None:
        # The process group may be gone by the time a short script ends.
        if not self._record.replicas:
            for model in self._ddp(all_modules(self.training))[:1]:
                self._record.replicas = dist.get_process_group_ranks(model.process_group)

    def stop(self) -> None:
        graphs, seconds = private.compilations()
        if self._timing:
            before = self._compiled_before
            self._compiled_during = graphs - before[0], seconds - before[1]
        record, modules = self._record, all_modules(self.training)
        parameters = trained_parameters(self.training)
        record.parameters = sum(p.numel() for p in parameters)
        record.gradient_sizes_bytes = [p.numel() * p.element_size() for p in parameters]
        if parameters:
            record.parameter_dtype = dtype_name(max(parameters, key=torch.Tensor.numel).dtype)
        record.optimizers = [type(each).__name__ for each in self.training.optimizers.values()]
        record.batch_norm = any(isinstance(m, private.BatchNorm) and m.training for m in modules)
        record.convolutions = any(isinstance(m, nn.Conv2d | nn.ConvTranspose2d) for m in modules)
        record.compiled = graphs > 0 or any(map(private.is_compiled, modules))
        record.cudnn_benchmark = torch.backends.cudnn.benchmark
        bases = {base.__name__ for module in modules for base in type(module).__mro__}
        record.fsdp2 = "FSDPModule" in bases
        placements = [p.placements for p in parameters if hasattr(p, "placements")]
        if placements and any(map(private.replaces_reducer, self._ddp(modules))):
            bases.add("FSDPModule")  # The `sharding` key leaves the script its own classes.
        if bases & {"FSDPModule", "FullyShardedDataParallel"}:
            record.parallelism = "fsdp"
            # FSDP2 replicates, and then shards, along the first dimensions of a parameter's mesh.
            record.tensor_parallel = "FSDPModule" not in bases and bool(placements)
            record.tensor_parallel |= any(
                not p.is_replicate() for ps in placements for p in ps[:-1]
            )
        elif placements:
            record.tensor_parallel = True
            record.parallelism = "tensor"
        elif models := self._ddp(modules):
            record.parallelism = "ddp"
            # DDP sends these, whether or not an optimizer wants them.
            sent = (p for model in models for p in model.parameters() if p.requires_grad)
            record.gradient_sizes_bytes = [p.numel() * p.element_size() for p in sent]
            record.bucket_cap_mb = self._bucket_caps.get(id(models[0]))
            record.bucket_sizes_bytes = [size for m in models for size in private.bucket_sizes(m)]
            record.gradient_as_bucket_view = models[0].gradient_as_bucket_view
            record.static_graph = models[0].static_graph
            record.find_unused_parameters = models[0].find_unused_parameters
            searching = [m for m in models if m.find_unused_parameters and not m.static_graph]
            record.found_unused = any(map(private.found_unused, searching)) if searching else None
            record.comm_hook = any(map(private.has_comm_hook, models))

    def report(self, record: RankRecord) -> None:
        record.model, record.sampling = self._record, self._samplings.records()
        if self._timing:
            record.startup_compile_ms = self._startup_s * 1e3
            record.compilations = self._compiled_during[0]
            record.compile_ms = self._compiled_during[1] * 1e3

    @staticmethod
    def _ddp(modules: Iterable[nn.Module]) -> list[DistributedDataParallel]:
        return [module for module in modules if isinstance(module, DistributedDataParallel)]

    def _forward(self, call: Call) -> None:
        known, module = self.training.modules, outermost(call)
        if id(module) in known or next(module.parameters(), None) is None:
            return
        # A module that is built anew at every step must not pile up here.
        if not self._steps or self._met_at.setdefault(module, self._steps) != self._steps:
            known[id(module)] = module

    def _optimizer(self, call: Call) -> None:
        """At both ends of a step: a closure makes the gradients in it, and some steps drop them."""
        if call.label != "step":
            return
        self._steps += call.returned
        training, key = self.training, id(call.subject)
        if key not in training.optimizers:
            training.optimizers[key] = call.subject
            held = parameters_of(call.subject)
            training.without_gradient[key] = [p for p in held if p.requires_grad]
        if idle := training.without_gradient[key]:
            training.without_gradient[key] = [p for p in idle if p.grad is None]

    def _wrapped(self, result: None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if kwargs.get("bucket_cap_mb") is not None:
            self._bucket_caps[id(args[0])] = kwargs["bucket_cap_mb"]

    def _autocasting(self, result: object, args: tuple[Any, ...], kwargs: object) -> None:
        if torch.is_autocast_enabled(args[0].device):
            self._record.autocast_dtype = dtype_name(torch.get_autocast_dtype(args[0].device))
