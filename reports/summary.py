"""`summary.json`: the result of `profile` and `analyze`.

A step is one optimizer update, and times are means per step unless named otherwise. What was not
observed is `None`, never 0.
"""

from typing import Any, Literal, get_args

from msgspec import Struct

SCHEMA = 1

Part = Literal[
    "data",
    "forward",
    "backward",
    "optimizer",
    "comm_transfer",
    "comm_wait",
    "checkpoint",
    "gc",
    "other",
]
PARTS: tuple[Part, ...] = get_args(Part)
# Those in which a rank works by itself. It is late by what they take longer than on other ranks.
OWN_PARTS = tuple(part for part in PARTS if part not in ("comm_transfer", "comm_wait"))

Kind = Literal[
    "dataloader_stall",
    "communication_bound",
    "redundant_gradient_sync",
    "straggler",
    "memory_pressure",
    "memory_growth",
    "checkpoint_stall",
    "gc_pause",
    "duplicate_data",
    "missing_set_epoch",
    "host_sync",
    "launch_bound",
    "slow_host_to_device",
    "recompilation",
    "slow_backend",
    "blocking_collective",
    "needless_find_unused",
    "hot_spot",
    "small_collectives",
    "slowdown",
    "padding_waste",
    "wasted_backward",
    "dense_gradient",
    "tensor_cores_unused",
    "debug_mode",
    "oversubscribed",
    "unsynced_ranks",
    "hang",
]


class Environment(Struct, kw_only=True):
    command: list[str] = []
    torch: str | None = None
    backend: str | None = None
    device_name: str | None = None
    # Cores per node and torch threads per rank.
    cpus: float | None = None
    threads: int | None = None
    # Those that drive the loop, the outermost first: transformers, lightning, accelerate.
    frameworks: list[str] = []
    # Whether Transformers' Trainer leaves the loss to a subclass, or to `compute_loss_func`.
    custom_trainer_loss: bool | None = None
    # The config that was applied while measuring.
    config: dict[str, Any] = {}


class Setup(Struct, kw_only=True):
    """The script's own choices."""

    parallelism: Literal["none", "ddp", "fsdp", "tensor"] = "none"
    parameters: int = 0
    gradient_sizes_bytes: list[int] = []
    parameter_dtype: str | None = None
    autocast_dtype: str | None = None
    optimizers: list[str] = []
    micro_batches: int = 1
    gradient_syncs: int = 0
    bucket_cap_mb: float | None = None
    bucket_sizes_bytes: list[int] = []
    gradient_as_bucket_view: bool = False
    static_graph: bool = False
    find_unused_parameters: bool = False
    comm_hook: bool = False
    batch_norm: bool = False
    convolutions: bool = False
    compiled: bool = False
    cudnn_benchmark: bool = False
    # Whether the script itself calls `fully_shard`.
    fsdp2: bool = False
    # The script's whole-number flags, and what precedes a batch flag's value on a command line.
    flags: dict[str, int] = {}
    flag_prefixes: dict[str, str] = {}


class Memory(Struct, kw_only=True):
    """Tensor memory on the training device. The five parts add up to `peak_bytes`."""

    peak_bytes: int | None = None
    parameter_bytes: int | None = None
    gradient_bytes: int | None = None
    optimizer_bytes: int | None = None
    activation_bytes: int | None = None
    other_bytes: int | None = None
    peak_phase: str | None = None
    reserved_bytes: int | None = None
    # On CUDA, all that the process holds on the device.
    process_bytes: int | None = None
    capacity_bytes: int | None = None
    # The rank's process with its loader workers.
    host_peak_bytes: int | None = None
    growth_bytes_per_step: float | None = None


class Loader(Struct, kw_only=True):
    dataset: str
    trains: bool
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
    stall_ms: float = 0.0
    # The time one process takes to load one batch, and the share of it that is spent on the CPU.
    batch_ms: float | None = None
    cpu_share: float | None = None
    workers_needed: int | None = None


class SizeClass(Struct, kw_only=True):
    """A collective's calls of about one size. `bytes` and `ms` are those of one call."""

    bytes: float
    count: float
    ms: float
    bus_gb_per_s: float | None = None


class Collective(Struct, kw_only=True):
    """One operation on one process group, per traced step."""

    name: str
    group: str
    group_size: int | None = None
    count: float
    bytes: float | None = None
    bus_gb_per_s: float | None = None
    total_ms: float
    hidden_ms: float | None = None
    # The exposed rest. The split needs every rank of the group.
    exposed_ms: float | None = None
    transfer_ms: float | None = None
    wait_ms: float | None = None
    # The transfer, hidden or not, and in how many of `count` this rank was the last to arrive.
    total_transfer_ms: float | None = None
    arrived_last: float | None = None
    sizes: list[SizeClass] = []


class Network(Struct, kw_only=True):
    """What the gradients travel over."""

    backend: str | None = None
    hosts: int = 1
    # Whether every host has InfiniBand or RoCE, and the interfaces that all have, fastest first.
    infiniband: bool = False
    interfaces: list[str] = []
    # The NCCL and gloo variables that were set, of those that `search` may try.
    variables: dict[str, str] = {}


class LinkPoint(Struct, kw_only=True):
    bytes: int
    ms: float
    bus_gb_per_s: float


class Link(Struct, kw_only=True):
    """All-reduce between the ranks that exchange gradients, timed with nothing else running."""

    group_size: int
    points: list[LinkPoint]
    # At the best of those sizes.
    peak_bus_gb_per_s: float
    # The job's own all-reduces in the traced steps, and the idle link at the same sizes.
    achieved_bus_gb_per_s: float | None = None
    possible_bus_gb_per_s: float | None = None
    # The bucket size that is predicted to be best, unless that is the script's, and what it saves.
    bucket_cap_mb: float | None = None
    bucket_gain_ms: float | None = None


class TraceTotals(Struct, kw_only=True):
    """Totals over the whole trace, not per step."""

    compute_ms: float | None = None
    comm_ms: float | None = None
    comm_exposed_ms: float | None = None
    steps: int | None = None
    file: str | None = None
    # The share of the traced steps in which the GPU ran nothing.
    device_idle_share: float | None = None


class Spread(Struct, kw_only=True):
    median: float
    p95: float


class RankSummary(Struct, kw_only=True):
    rank: int
    host: str | None
    device: str
    # Tells GPUs apart where each rank sees its own as `cuda:0`.
    device_uuid: str | None = None
    step_ms: float
    # Disjoint parts that add up to `step_ms`. The two `comm_` parts are the exposed time.
    budget_ms: dict[Part, float | None]
    # These two are keyed by "step" and by each observed part.
    spread_ms: dict[str, Spread] = {}
    series_ms: dict[str, list[float]] = {}
    # On CUDA `budget_ms` follows the device. This is where the host spent the same steps.
    host_ms: dict[str, float] | None = None
    # Hidden behind compute or not.
    comm_total_ms: float | None = None
    collectives: list[Collective] = []
    loaders: list[Loader] = []
    memory: Memory | None = None
    trace: TraceTotals | None = None
    # The script's lines that make up `other`, with their time.
    other_ms: dict[str, float] = {}


class Interruption(Struct, kw_only=True):
    """Steps that are kept out of the budget, because they hold more than a step."""

    kind: Literal["evaluation", "epoch_restart"]
    count: int
    # What each one adds to an ordinary step.
    mean_ms: float
    ranks: list[int]
    # The part of `mean_ms` that saves a checkpoint, as scripts do right after an evaluation.
    checkpoint_ms: float | None = None


class Imbalance(Struct, kw_only=True):
    # What a step loses because the ranks do not arrive together.
    cost_ms: float
    # For each rank in `Summary.ranks`, the share of the steps in which the others waited for it.
    late_share: list[float]
    pattern: Literal["none", "persistent", "rotating"]
    cause: Part | None = None


class Refusal(Struct, kw_only=True):
    """A config value that its knob declines for this script."""

    key: str
    value: Any
    reason: str


class Finding(Struct, kw_only=True):
    kind: Kind
    severity: Literal["error", "warning"]
    ranks: list[int]
    cause: Part | None = None
    cost_ms: float | None = None
    # Of applying `config` or, where that is empty, of removing the cause.
    predicted_speedup: float | None = None
    message: str
    # The lines to change, each as in `HotSpot.where`.
    where: list[str] = []
    # In a watched run: the update at which it was first seen.
    step: int | None = None
    # What to do about it, in a sentence.
    advice: str = ""
    # Lines for the script, in its framework's words if it has one.
    edit: str | None = None
    # The same for the command line of a script that takes Hugging Face Trainer's flags.
    flags: str | None = None
    config: dict[str, Any] = {}
    # What would have been in `config`.
    declined: list[Refusal] = []
    evidence: dict[str, float | str | None] = {}


class Lane(Struct, kw_only=True):
    rank: int
    start_ms: float
    # One after the other, with no gap.
    parts_ms: list[tuple[Part, float]]


class Timeline(Struct, kw_only=True):
    """One step on several ranks."""

    # An index into `RankSummary.series_ms`.
    step: int
    # True if the lanes are shifted so that the ranks leave one collective together.
    aligned: bool
    lanes: list[Lane]


class Operator(Struct, kw_only=True):
    """An operator or a kernel, per traced step. `calls` and `ms` are means over the ranks."""

    name: str
    calls: float
    ms: float
    most_ms: float
    most_on_rank: int


class MemoryCurve(Struct, kw_only=True):
    """Tensor memory through one traced step, on the host's clock."""

    rank: int
    times_ms: list[float]
    # "activations" is what the forward pass allocated, and "gradients" what the backward pass did.
    bytes: dict[str, list[int]]
    parts_ms: list[tuple[Part, float]]


class HotSpot(Struct, kw_only=True):
    """What one line costs in one part of the step. Backward is charged to the forward line."""

    # "path:line" in the user's own code or, where none is involved, in their framework's.
    where: str
    code: str
    # The innermost module, with `*` for the index of a repeated block. None outside any.
    module: str | None = None
    part: Part
    ms: float
    # In `data`: reading, decoding, collating, or the name of a transform.
    stage: str | None = None
    # The operators that it runs in a step, where they were traced.
    operators: float | None = None


class ModuleCost(Struct, kw_only=True):
    """A module's own cost, without the modules that it calls. Repeated blocks are summed."""

    # As in `HotSpot.module`. None for what lies outside any module, such as the loss.
    name: str | None
    # Its class, and how many modules the row stands for.
    kind: str | None = None
    count: int = 1
    forward_ms: float = 0.0
    backward_ms: float = 0.0
    # What its forward pass keeps for the backward pass.
    activation_bytes: int | None = None
    flops: float | None = None


class LoadingStage(Struct, kw_only=True):
    """A share of the work of loading a batch, in the workers or in the rank."""

    # As `HotSpot.stage`, or "other".
    name: str
    share: float
    # Its costliest line.
    where: str | None = None


class Summary(Struct, kw_only=True):
    schema: int = SCHEMA
    verdict: str
    world_size: int
    steps: int
    warmup_steps: int | None = None
    step_ms: float
    # With the interruptions spread over all steps.
    end_to_end_step_ms: float | None = None
    # What torch.compile took before the timed steps, in all and on the slowest rank.
    compile_ms: float | None = None
    global_batch: int | None = None
    samples_per_s: float | None = None
    # Of all ranks, without padding.
    tokens_per_s: float | None = None
    padding_share: float | None = None
    # Per rank, without recomputation. `mfu` is their share of the device's dense peak.
    flops_per_step: float | None = None
    mfu: float | None = None
    peak_tflops: float | None = None
    environment: Environment
    setup: Setup | None = None
    network: Network | None = None
    link: Link | None = None
    ranks: list[RankSummary]
    imbalance: Imbalance | None = None
    interruptions: list[Interruption] = []
    # Errors first, then the costliest. Empty for a healthy job.
    findings: list[Finding] = []
    # What could not be observed, and where a figure comes from if not from the timers.
    notes: list[str] = []
    # The median step and, if it stands out, the slowest.
    timelines: list[Timeline] = []
    # The costliest first. An operator's time is the host's, without the operators that it calls.
    operators: list[Operator] = []
    kernels: list[Operator] = []
    memory_curve: MemoryCurve | None = None
    # These three are the costliest first, and of one rank: the busiest.
    hot_spots: list[HotSpot] = []
    modules: list[ModuleCost] = []
    loading: list[LoadingStage] = []
    hot_spots_rank: int | None = None
    # With no finding: what was checked, where the compute goes, and what the steps did not hold.
    checked: list[str] = []
    # In a watched run, the wall time so far: start-up, training, evaluation, saving, restarts.
    wall_s: dict[str, float] = {}
