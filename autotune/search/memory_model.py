"""The memory limit, and the least that a config can need."""

from collections import Counter

from .. import knobs
from ..knobs.base import Footprint
from ..reports.summary import Memory, Summary
from .objective import peak_bytes
from .trial_runner import Config

# Other batches, evaluation and fragmentation all need some room that a trial does not see.
_MARGIN = 0.95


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
    if setup is None or "script_args" in config or baseline.environment.config:
        return 0.0
    least = Footprint(
        parameters=memory.parameter_bytes or 0,
        gradients=memory.gradient_bytes or 0,
        optimizer=memory.optimizer_bytes or 0,
        buckets=0 if setup.gradient_as_bucket_view else sum(setup.bucket_sizes_bytes),
        activations=memory.activation_bytes or 0,
    )
    for knob in knobs.used_by(config):
        knob.shrink(config[knob.key], least, baseline)
    context = max((memory.process_bytes or 0) - (memory.reserved_bytes or 0), 0)
    lasting = context + least.parameters + least.optimizer + least.buckets
    return lasting + max(least.gradients, least.activations)
