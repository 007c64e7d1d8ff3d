"""What one rank measured: the only thing that leaves the training process.

Plain dataclasses stored as JSON, importable without torch. `None` means "not observed".
"""

import dataclasses
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

SCHEMA = 1

# `inference` is a forward pass without gradients: evaluation, or a frozen part of every step.
Phase = Literal[
    "data", "forward", "inference", "backward", "optimizer", "comm", "checkpoint", "gc", "other"
]

# The loss counts as forward: it is what follows a forward pass, until another phase has run.
# These may come in its midst, and so may `zero_grad`.
AMID_LOSS: tuple[Phase, ...] = ("gc", "comm", "inference")

# What happens in more of the steps than this is part of a step: a teacher model, a tiny epoch.
MOST_STEPS = 0.6

# The label of the span from DDP's last gradient to the end of `backward`.
GRADIENT_SYNC = "ddp_gradients"
# The label of a garbage collection that went through all objects.
FULL_COLLECTION = "full"
# The label of a `torch.save` that is given a path, and not a buffer or an open file.
SAVE_TO_PATH = "torch.save to a path"
# Traced steps are annotated with this prefix and the phase, as in `autotune::forward`.
ANNOTATION = "autotune::"
# Marks the moment in the trace at which `MemoryRecord.census_bytes` was taken.
CENSUS_ANNOTATION = ANNOTATION + "census"
# Followed by an index into `RankRecord.marks`. The operators after it were called from there.
PLACE_ANNOTATION = ANNOTATION + "at::"
ANOMALY_DETECTION = "Anomaly detection"
NO_MEMORY_POOL = "PYTORCH_NO_CUDA_MEMORY_CACHING=1"


@dataclass(slots=True)
class Span:
    """A stretch of one phase. A step's spans follow each other without gap or overlap."""

    phase: Phase
    host_ms: float
    # The gap between two events on the compute stream. Where present, this is the true cost.
    device_ms: float | None = None
    # For `comm` the operation, and for `data` the loader's index in `RankRecord.loaders`.
    label: str = ""
    # For `comm`, its process group. Spans pair up across ranks by group, label and order.
    group: str = ""

    @property
    def ms(self) -> float:
        return self.host_ms if self.device_ms is None else self.device_ms


@dataclass(slots=True)
class Step:
    """From the end of one optimizer update to the end of the next."""

    spans: list[Span]
    samples: int | None = None
    # The most backward passes whose gradients added up for one optimizer.
    micro_batches: int = 1
    # The indexes of the loaders that started a new pass during this step.
    restarts: list[int] = field(default_factory=list)
    # At its end: the memory that only this process holds, and what the CUDA allocator handed out.
    host_bytes: int | None = None
    device_bytes: int | None = None

    @property
    def ms(self) -> float:
        return sum(span.ms for span in self.spans)


@dataclass
class LoaderRecord:
    dataset: str
    iterable: bool = False
    batch_size: int | None = None
    batches_per_epoch: int | None = None
    num_workers: int = 0
    prefetch_factor: int | None = None
    persistent_workers: bool = False
    pin_memory: bool = False
    # Whether the dataset or the collate function puts its batches on an accelerator.
    on_device: bool = False
    # A subclass of DataLoader may load with an iterator of its own, and may have a `state_dict`.
    own_iterator: bool = False
    stateful: bool = False
    # Whether its batches went into a forward pass with gradients.
    trains: bool = False
    # Over the timed steps: batches, the time spent fetching them, and the CPU time of loading
    # (in the training thread without workers, else in the workers).
    batches: int = 0
    fetch_ms: float = 0.0
    cpu_ms: float | None = None
    # Of those batches, the last of an epoch, in whose place the workers got nothing to load.
    drained_batches: int = 0
    # The time for which the workers were ready to run, and had no core.
    core_wait_ms: float | None = None
    # For the first batches: a digest of the indices, and one of each tensor.
    index_digests: list[int] = field(default_factory=list)
    content_digests: list[list[int]] = field(default_factory=list)
    # For each of those tensors: how unlikely its values' order is, as a number of coin flips.
    content_bits: list[list[float]] = field(default_factory=list)
    # What it handed out in the step of `RankRecord.layer_inputs`, by each batch's largest tensor.
    second_step_rows: int = 0
    second_step_elements: int = 0
    # A shuffling DistributedSampler's epoch in each pass that fed more than one batch.
    sampler_epochs: list[int] = field(default_factory=list)


@dataclass
class LayerInput:
    """The first tensor that a module got in the second step, or the model's output, or the loss."""

    kind: str
    # From its first call: a few values, and a digest of each global random generator's state, or 0
    # for one from which the step had not drawn.
    values: list[float]
    draws: list[int]
    # Whether no module with parameters had run yet, so that its size compares with the batch's.
    raw: bool
    # Over all its calls.
    rows: int = 0
    elements: int = 0


@dataclass
class SamplingRecord:
    """How a loader picks its samples, and where the script says so."""

    # `sampler` and `batch_sampler` stand for any of the script's own.
    kind: Literal[
        "sequential", "shuffled", "distributed", "sampler", "batch_sampler", "iterable", "unknown"
    ] = "unknown"
    # Whether the sampler is reached through `batch_sampler`.
    nested: bool = False
    # Whether a sampler of the script's own asks for the rank, or has been told it.
    knows_rank: bool = False
    # A DistributedSampler's `rank` and `num_replicas`.
    share: list[int] = field(default_factory=list)
    # "file:line" of the call that builds the loader, its source, and the name that it is given.
    built_at: str | None = None
    source: str | None = None
    name: str | None = None
    # "file:line code" of the loop over it.
    loop: str | None = None


@dataclass
class NetworkRecord:
    """The process group over which this rank exchanges gradients, and this node's way to it."""

    # For tensors on the training device.
    backend: str | None = None
    ranks: list[int] = field(default_factory=list)
    # The same for two ranks that share a GPU.
    gpu: str | None = None
    has_nccl: bool = False
    infiniband: bool = False
    interfaces_mbit: dict[str, int] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)


@dataclass
class LinkTiming:
    """One all-reduce, with nothing else running."""

    bytes: int
    ms: float
    # The share of that time for which it kept a core busy.
    cpu_share: float = 0.0


@dataclass
class ModelRecord:
    """How the script trains: what decides which settings can matter."""

    parallelism: Literal["none", "ddp", "fsdp", "tensor"] = "none"
    # Whether ranks split single layers between them, also on top of FSDP.
    tensor_parallel: bool = False
    # The ranks that hold copies of the same parameters under DDP, this one included.
    replicas: list[int] = field(default_factory=list)
    # Those that an optimizer updates.
    parameters: int = 0
    # Of each of them or, under DDP, of each that it all-reduces, in the model's order.
    gradient_sizes_bytes: list[int] = field(default_factory=list)
    parameter_dtype: str | None = None
    autocast_dtype: str | None = None
    optimizers: list[str] = field(default_factory=list)
    bucket_cap_mb: float | None = None
    bucket_sizes_bytes: list[int] = field(default_factory=list)
    gradient_as_bucket_view: bool = False
    static_graph: bool = False
    find_unused_parameters: bool = False
    # Whether that search has found any. None where DDP does not search.
    found_unused: bool | None = None
    comm_hook: bool = False
    batch_norm: bool = False
    convolutions: bool = False
    compiled: bool = False
    cudnn_benchmark: bool = False
    # Whether the script itself calls `fully_shard`.
    fsdp2: bool = False
    # The script's whole-number flags, and what precedes a batch flag's value on a command line.
    flags: dict[str, int] = field(default_factory=dict)
    flag_prefixes: dict[str, str] = field(default_factory=dict)


@dataclass
class MemoryRecord:
    parameter_bytes: int | None = None
    gradient_bytes: int | None = None
    optimizer_bytes: int | None = None
    # On CPU: live tensor bytes at `CENSUS_ANNOTATION`, to which the trace's deltas are added.
    census_bytes: int | None = None
    # On CUDA: the allocator's peaks, and all that the process holds on the device.
    peak_bytes: int | None = None
    activation_bytes: int | None = None
    reserved_bytes: int | None = None
    process_bytes: int | None = None
    allocation_retries: int | None = None
    # Of the device; on CPU, of the machine or the container.
    capacity_bytes: int | None = None
    host_peak_bytes: int | None = None
    # Of the process's growth over the timed steps: the part that is free in malloc's heap.
    fragmented_share: float | None = None


@dataclass(frozen=True)
class Place:
    """A line of the script, as "path:line", and the module that ran it."""

    where: str
    code: str
    module: str | None = None


@dataclass
class LineRecord:
    """What a line took in one phase, per sampled step and on the host's clock."""

    place: Place
    phase: Phase
    ms: float
    # In `data`: a stage of loading, or `iter` or `next` outside the loading itself.
    stage: str | None = None
    # The part of `ms` that kept a core busy outside torch's Python code.
    python_ms: float = 0.0
    # For a collective or a garbage collection, which are timed call by call.
    label: str = ""
    calls: float = 0.0
    bytes: float = 0.0


@dataclass
class ModuleRecord:
    kind: str
    count: int = 0


@dataclass
class TokenRecord:
    """Per step: without padding, with it, and were each batch padded only to its longest row."""

    real: float
    padded: float
    to_longest: float
    # False if the model takes images too, or packs its sequences: their padding costs far less.
    costs_compute: bool = True
    # The collate function or, without one, the call of the model.
    place: Place | None = None


@dataclass
class WasteRecord:
    """The share of the backward passes that goes into gradients which no update uses."""

    share: float
    places: list[Place]
    # Whether no optimizer has those parameters.
    never_updated: bool = False


@dataclass
class TableRecord:
    """An embedding table with a dense gradient."""

    module: str
    rows: int
    rows_used: int
    parameters: int


@dataclass
class GrowthRecord:
    """A variable of the script that grew, and a line that adds to it."""

    name: str
    place: Place | None
    keeps_graph: bool
    # Without the graph.
    bytes_per_step: float
    # For a deque with a `maxlen`.
    steps_to_fill: float | None = None
    keeps_tensors: bool = False


@dataclass
class SampledRecord:
    """The steps between the timed and the traced ones, in which stacks are sampled."""

    steps: int = 0
    step_ms: float | None = None
    lines: list[LineRecord] = field(default_factory=list)
    # Their times are totals, over all workers.
    worker_lines: list[LineRecord] = field(default_factory=list)
    modules: dict[str, ModuleRecord] = field(default_factory=dict)
    tokens: TokenRecord | None = None
    waste: WasteRecord | None = None
    tables: list[TableRecord] = field(default_factory=list)
    growing: list[GrowthRecord] = field(default_factory=list)


@dataclass
class CoreRecord:
    """Over the timed steps: the training thread's time on a core, and its wait for one."""

    running_ms: float
    waiting_ms: float
    # Of all the rank's threads.
    all_waiting_ms: float
    # Where the script sets torch's number of threads.
    place: Place | None = None


@dataclass
class RankRecord:
    rank: int
    world_size: int
    host: str
    device: str
    schema: int = SCHEMA
    device_name: str | None = None
    device_uuid: str | None = None
    torch: str | None = None
    backend: str | None = None
    threads: int | None = None
    # Those that call the optimizer, the outermost first: transformers, lightning, accelerate.
    frameworks: list[str] = field(default_factory=list)
    custom_trainer_loss: bool | None = None
    # The cores that this rank's node gives to the job.
    cpus: float | None = None
    # The CPU time of this process over the timed steps.
    cpu_ms: float | None = None
    updates: int = 0
    warmup_steps: int = 0
    # The timed steps. Neither warm-up nor traced steps are among them.
    steps: list[Step] = field(default_factory=list)
    # True if the script ended before the measurement did.
    cut_short: bool = False
    # See `Schedule.gives_up`.
    gave_up: bool = False
    # See `Window.thorough`.
    thorough: bool = True
    # The members of each process group that `Span.group` names.
    groups: dict[str, list[int]] = field(default_factory=dict)
    loaders: list[LoaderRecord] = field(default_factory=list)
    # For the first of `loaders`, in their order.
    sampling: list[SamplingRecord] = field(default_factory=list)
    # In the order of their first calls.
    layer_inputs: list[LayerInput] = field(default_factory=list)
    network: NetworkRecord | None = None
    # Over `network.ranks`, from the smallest message up.
    link: list[LinkTiming] = field(default_factory=list)
    # By `Span.label`: "file:line code" of the script's own collectives that hold up its thread.
    blocking_calls: dict[str, str] = field(default_factory=dict)
    # By `Span.label`: the mean size of the collectives in the warm-up, after its first step.
    collective_bytes: dict[str, float] = field(default_factory=dict)
    model: ModelRecord | None = None
    memory: MemoryRecord | None = None
    # The memory that this rank's node gives to the job.
    host_capacity_bytes: int | None = None
    cores: CoreRecord | None = None
    # Of a few trained parameters, as the timed steps ended.
    weights_digest: int | None = None
    # The debugging aids that are on, each with the line that turns it on.
    debug_modes: dict[str, Place | None] = field(default_factory=dict)
    # Whether float32 matrix products, and convolutions, may run in TF32.
    tf32: tuple[bool, bool] = (False, False)
    sampled: SampledRecord = field(default_factory=SampledRecord)
    marks: list[Place] = field(default_factory=list)
    # Whether a traced matrix product had a sparse factor, whose FLOPs its shape does not give.
    sparse_products: bool = False
    # Graphs that torch.compile built during the timed steps, and the time that took.
    compilations: int | None = None
    compile_ms: float | None = None
    # The time that torch.compile took before them.
    startup_compile_ms: float | None = None
    # Relative to the job's folder.
    trace: str | None = None
    notes: list[str] = field(default_factory=list)
    # The keys that were switched on in mid-run and could not be honoured, each with its reason.
    declined: dict[str, str] = field(default_factory=dict)


def record_path(folder: Path, rank: int) -> Path:
    return folder / "records" / f"rank-{rank}.json"


def write_json(path: Path, document: Any) -> None:
    """Write a dataclass or plain data so that another process never reads half of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    partial.write_text(json.dumps(document, default=dataclasses.asdict))
    partial.replace(path)
