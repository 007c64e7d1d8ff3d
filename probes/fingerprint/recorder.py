"""One rank's fingerprint, taken update by update."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any
from weakref import WeakSet

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .. import status
from ..records import write_json
from ..runtime import cuda, seams
from ..runtime.events import Call, Runtime, has_closure
from ..runtime.patching import Function, when_imported
from ..runtime.private import compilations, never_compiled
from ..runtime.ranks import Peers
from ..runtime.tensors import dtype_name, parameters_of, tensors_in
from ..state.watch import THOROUGH
from . import draws
from .compile_cache import isolate_compile_cache
from .dropout_sites import DropoutSites
from .format import Fingerprint, Request, Sketches, Update, fingerprint_path, keeps_sketches
from .graphs import GraphReplays
from .nudging import nudge_gradients, nudge_weight, shift_weight
from .parameters import Named, Parameters
from .samples import Samples
from .saves import describe_save
from .seeding import watch_seeds
from .sketch import sketch, sketch_state
from .smoothing import smooth
from .straggler import plant_straggler
from .streams import Streams
from .weight_copies import WeightCopies


class Recorder:
    """Built before the knobs are installed, and attached after them.

    Either way it runs last, so it sees a gradient once knobs have reduced and unscaled it.
    """

    def __init__(self, runtime: Runtime, request: Request, folder: Path) -> None:
        self._runtime, self._request, self._folder = runtime, request, folder
        THOROUGH.add(runtime)
        runtime.patcher.on_undo(lambda: THOROUGH.discard(runtime))
        self._streams = Streams(runtime, request)
        self._seeds = watch_seeds(runtime.patcher, request)
        self._parameters = Parameters()
        self._copies = WeightCopies()
        self._fingerprint = Fingerprint()
        self._update = Update()
        self._arithmetic: set[str] = set()
        # The gradients as the last backward pass left them, and those that have been used since.
        self._raw: Sketches = {}
        self._used: set[str] = set()
        self._peers: Peers | None = None
        self._graphs = GraphReplays(runtime, self._replayed)
        self._idle_optimizers: WeakSet[object] = WeakSet()
        seams.OPTIMIZER_INIT.wrap(runtime.patcher, self._building_optimizer)
        if request.eager:
            torch.compiler.set_stance("force_eager")
        utils = torch.nn.utils
        for name in ("clip_grad_norm_", "clip_grad_value_"):
            self._runtime.wrap(utils.clip_grad, name, self._clip, utils)
        self._runtime.wrap(torch.serialization, "save", self._save, torch)
        when_imported("safetensors.torch", self._watch_safetensors)
        self._runtime.wrap(torch.autocast, "__enter__", self._autocast)
        if request.draws == "unrounded" or request.float32:
            runtime.patcher.wrap(torch.autocast, "__init__", _without_autocast)
        if request.float32:
            isolate_compile_cache(runtime.patcher, "float32")
        if request.smooth:
            smooth(runtime)
        self._sites = DropoutSites() if request.dropout_sites else None
        self._fingerprint.dropout_sites = [] if request.dropout_sites else None
        pinned = request.draws != "natural"
        self._removed = draws.pin(runtime, request.draws, self._sites) if pinned else None

    def attach(
        self, on_first_update: Callable[[Peers], object], on_complete: Callable[[Peers], object]
    ) -> None:
        """`on_complete` must end the process, or close the runtime."""
        runtime = self._runtime
        self._on_first_update, self._on_complete = on_first_update, on_complete
        self._samples = Samples(runtime, self._streams.trained_on)
        if self._request.draws != "natural":
            draws.pin_loop(runtime, self._request.draws)
        if self._request.straggler:
            plant_straggler(runtime)
        runtime.subscribe(["forward"], self._forward)
        runtime.subscribe(["backward"], ended=self._backward)
        runtime.subscribe(["optimizer"], self._step_began, self._step_ended)
        # The runtime's event for a scaler's step comes before the scaler has unscaled.
        runtime.patcher.on_undo(register_optimizer_step_pre_hook(self._stepping).remove)
        runtime.on_update(self._updated)

    def finish(self, ended: bool = True) -> None:
        assert self._peers is not None
        fingerprint = self._fingerprint
        fingerprint.rank, fingerprint.world_size = self._peers.rank, self._peers.world_size
        fingerprint.ended, fingerprint.arithmetic = ended, sorted(self._arithmetic)
        fingerprint.streams = self._streams.describe()
        fingerprint.seeds = sorted(self._seeds) if fingerprint.streams else []
        fingerprint.idle_optimizers = len(self._idle_optimizers)
        fingerprint.copies_pace = self._copies.pace()
        fingerprint.near_copies_pace = self._copies.pace(near=True)
        if self._removed and not compilations()[0]:
            fingerprint.dropout = sorted(self._removed.dropout_rates)
            fingerprint.model_noise = self._removed.model_noise
        write_json(fingerprint_path(self._folder, fingerprint.rank), fingerprint)

    def _building_optimizer(
        self, original: Function, optimizer: object, /, *args: Any, **kw: Any
    ) -> None:
        original(optimizer, *args, **kw)
        self._idle_optimizers.add(optimizer)
        self._copies.optimizers.add(optimizer)

    def _forward(self, call: Call) -> None:
        new = self._parameters.meet(call.subject)
        if cuda.is_capturing():
            return
        if self._request.float32:
            _turn_tf32_off()  # This late, since the script may turn it on as it starts.
        # Only rank 0's copies are compared.
        if new and not self._fingerprint.first_weights and Peers("fingerprint").rank == 0:
            self._copies.find(new)
        for weight in () if self._fingerprint.first_weights else new:
            if self._request.start:
                shift_weight(weight, self._request.start)
            if self._request.nudge:
                nudge_weight(weight, self._request.nudge)
        enters = self._parameters.is_first(call.subject)
        self._samples.trained_on((call.args[1:], call.kwargs) if enters else None)

    def _autocast(self, original: Function, context: Any) -> Any:
        entered = original(context)
        if torch.is_grad_enabled() and torch.is_autocast_enabled(context.device):
            self._arithmetic.add(dtype_name(torch.get_autocast_dtype(context.device)))
        return entered

    def _backward(self, call: Call) -> None:
        if self._sites:
            self._sites.backward_ended()
        if cuda.is_capturing():
            self._raw = {}
        elif call.returned:
            self._update.backward_passes += 1
            losses = tensors_in(call.subject)
            self._update.finite_loss &= all(bool(loss.isfinite().all()) for loss in losses)
            self._raw = _gradients(self._parameters.weights())
            self._used.clear()
            if any(outer.label == "step" for outer in self._runtime.stack):
                self._nudge(self._parameters.weights().values())

    def _nudge(self, weights: Iterable[torch.Tensor]) -> None:
        if self._request.nudge:
            nudge_gradients(weights, self._arithmetic, self._request.nudge)

    def _clip(self, original: Function, /, parameters: Any, *args: Any, **kw: Any) -> Any:
        tensors = [parameters] if torch.is_tensor(parameters) else list(parameters)
        if not (torch.compiler.is_compiling() or cuda.is_capturing()):
            self._use(tensors)
        return original(tensors, *args, **kw)

    @never_compiled
    def _stepping(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        self._idle_optimizers.discard(optimizer)
        if cuda.is_capturing():
            return
        if has_closure(args, kwargs):
            return  # Any gradient that is there belongs to the update before.
        # A fused optimizer unscales for itself.
        scale = getattr(optimizer, "grad_scale", None)
        self._use(parameters_of(optimizer), 1.0 if scale is None else 1 / float(scale))
        self._nudge(parameters_of(optimizer))

    @never_compiled
    def _use(self, tensors: Iterable[torch.Tensor], scale: float = 1.0) -> None:
        named = self._parameters.among(tensors)
        fresh = _gradients({name: p for name, p in named.items() if name not in self._used}, scale)
        self._used.update(fresh)
        self._update.gradients.update(fresh)
        for name, used in fresh.items():
            if self._raw.get(name, used) != used:
                self._update.raw_gradients[name] = self._raw[name]

    def _step_began(self, call: Call) -> None:
        if call.label != "step":
            return
        if cuda.is_capturing():
            self._graphs.captured_step(call.subject)
            return
        self._note_settings(call.subject)
        # With a closure, the model has not been called yet.
        if not has_closure(call.args, call.kwargs):
            self._parameters.among(parameters_of(call.subject), adopt=True)
            self._note_first_weights()
        elif not self._fingerprint.first_weights:
            self._runtime.subscribe(["backward"], lambda call: self._note_first_weights())

    def _note_settings(self, optimizer: Any) -> None:
        for group in optimizer.param_groups:
            for key, value in _numbers(group):
                self._update.settings.setdefault(key, []).append(value)

    def _note_first_weights(self) -> None:
        if cuda.is_capturing():
            return
        # A second model may first be trained after the first has been stepped.
        known = self._fingerprint.first_weights
        new = {name: p for name, p in self._parameters.weights().items() if name not in known}
        known.update(_sketches(new))
        self._arithmetic.update(_formats(new.values()))

    def _step_ended(self, call: Call) -> None:
        if call.label == "step" and not cuda.is_capturing():
            if has_closure(call.args, call.kwargs):
                named = self._parameters.among(parameters_of(call.subject), adopt=True)
                unused = (named.keys() & self._raw.keys()) - self._used
                self._update.gradients.update({name: self._raw[name] for name in unused})
            self._used -= self._parameters.among(parameters_of(call.subject)).keys()

    def _replayed(self, optimizers: list[Any]) -> None:
        """The gradients are still in the graph's buffers, though after any clipping."""
        for optimizer in optimizers:
            self._note_settings(optimizer)
            self._use(parameters_of(optimizer))
        self._used.clear()
        self._updated(optimizers[0])

    def _updated(self, optimizer: object) -> None:
        if cuda.is_capturing():
            return
        updates = self._fingerprint.updates
        if self._peers is None:
            self._peers = Peers("fingerprint")
            self._on_first_update(self._peers)
        # One update late, so that what follows the last one, such as a save, is part of the run.
        if len(updates) == self._request.updates:
            self.finish(ended=False)
            self._on_complete(self._peers)
            return
        if updates and not keeps_sketches(len(updates)):
            last = updates[-1]
            last.gradients, last.raw_gradients, last.weights, last.buffers = {}, {}, {}, {}
            for save in self._fingerprint.saves:
                if save.update == len(updates):
                    save.values = {}
        update, self._update = self._update, Update()
        update.fetched, update.inputs = self._samples.take()
        update.weights = _sketches(self._parameters.weights())
        updates.append(update)
        self._copies.updated(len(updates), self._parameters.weights().values())
        if self._sites and self._fingerprint.dropout_sites is not None:
            sites = self._sites.take()
            self._fingerprint.dropout_sites.append(sites if keeps_sketches(len(updates)) else [])
        if self._peers.rank == 0:
            # Other ranks' buffers are their own until DDP next broadcasts these.
            buffers = self._parameters.buffers().items()
            update.buffers = {name: sketch_state(tensor) for name, tensor in buffers}
            progress = status.Progress("comparing", len(updates), self._request.updates)
            status.report_progress(self._folder, progress)

    def _save(self, original: Function, /, obj: object, *args: Any, **kw: Any) -> Any:
        self._note_save(obj)
        return original(obj, *args, **kw)

    def _watch_safetensors(self, module: ModuleType) -> None:
        def save(original: Function, /, tensors: object, *args: Any, **kw: Any) -> Any:
            self._note_save(tensors)
            return original(tensors, *args, **kw)

        for name in ("save", "save_file"):
            self._runtime.wrap(module, name, save)

    def _note_save(self, saved: object) -> None:
        if self._peers is not None:
            self._fingerprint.saves.append(describe_save(saved, len(self._fingerprint.updates)))


def _without_autocast(
    original: Callable[..., None],
    context: object,
    /,
    device_type: str,
    dtype: torch.dtype | None = None,
    enabled: bool = True,
    cache_enabled: bool | None = None,
) -> None:
    original(context, device_type, dtype, False, cache_enabled)


def _turn_tf32_off() -> None:
    """Through torch's old settings and its new ones, since it raises where the two disagree."""
    cudnn: Any = torch.backends.cudnn
    torch.set_float32_matmul_precision("highest")
    cudnn.allow_tf32 = False
    cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = "ieee"


def _sketches(tensors: Named) -> Sketches:
    return {name: sketch(tensor) for name, tensor in tensors.items()}


def _gradients(weights: Named, scale: float = 1.0) -> Sketches:
    return {name: sketch(p.grad, scale) for name, p in weights.items() if p.grad is not None}


def _numbers(group: Mapping[str, Any]) -> Iterator[tuple[str, float]]:
    for key, value in group.items():
        several = isinstance(value, tuple)
        for position, each in enumerate(value if several else [value]):
            scalar = torch.is_tensor(each) and each.numel() == 1
            if scalar or (isinstance(each, int | float) and not isinstance(each, bool)):
                yield f"{key}[{position}]" if several else key, float(each)


def _formats(weights: Iterable[torch.Tensor]) -> Iterator[str]:
    backends: Any = torch.backends
    for weight in weights:
        yield dtype_name(weight.dtype)
        if weight.is_cuda and weight.dtype == torch.float32:
            library = backends.cudnn.conv if weight.dim() > 2 else backends.cuda.matmul
            if library.fp32_precision == "tf32":
                yield "tf32"
