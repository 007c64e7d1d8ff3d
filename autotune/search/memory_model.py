"""The memory limit, and the least that a config can need."""

from collections import Counter

from .. import knobs
from ..reports.summary import Memory, Summary
from .bench import Config
from .objective import peak_bytes

# Other batches, evaluation and fragmentation all need some room that a trial does not see.
_MARGIN = 0.95
# Which of the optimizer state, the gradients and the parameters each kind of sharding splits.
_STATES_SPLIT = {"none": 0, "zero1": 1, "zero2": 2}
_MODELLED = {"sharding", "accumulation_steps", "gradient_as_bucket_view", "precision"}


def default_limit(baseline: Summary) -> int | None:
    """The device's capacity less a margin, but never so little that the baseline is over it."""
    ranks_on = Counter((rank.host, rank.device) for rank in baseline.ranks)
    shares = [
        rank.memory.capacity_bytes / ranks_on[rank.host, rank.device]
        for rank in baseline.ranks
        if rank.memory and rank.memory.capacity_bytes
    ]
    return max(int(_MARGIN * min(shares)), peak_bytes(baseline) or 0) if shares else None


def least_bytes(baseline: Summary, config: Config) -> float:
    """A lower bound: every saving is taken at its best, and temporaries as nothing."""
    memories = (rank.memory for rank in baseline.ranks if rank.memory)
    memory = max(memories, key=lambda each: each.peak_bytes or 0, default=Memory())
    setup = baseline.setup
    saving = {knob.key for knob in knobs.used_by(config) if "memory" in knob.relieves}
    if setup is None or "script_args" in config or baseline.environment.config:
        return 0.0
    split = _STATES_SPLIT.get(config.get("sharding", "none"), 3)
    optimizer, gradients, parameters = (
        (size or 0) / (baseline.world_size if index < split else 1)
        for index, size in enumerate(
            (memory.optimizer_bytes, memory.gradient_bytes, memory.parameter_bytes)
        )
    )
    copied = split < 2 and not config.get("gradient_as_bucket_view", setup.gradient_as_bucket_view)
    buckets = sum(setup.bucket_sizes_bytes) if copied else 0
    activations = float(memory.activation_bytes or 0)
    activations *= setup.micro_batches / config.get("accumulation_steps", setup.micro_batches)
    if "precision" in config:
        activations /= 2
    if saving - _MODELLED:
        activations = 0.0
    context = max((memory.process_bytes or 0) - (memory.reserved_bytes or 0), 0)
    return context + parameters + optimizer + buckets + max(gradients, activations)
