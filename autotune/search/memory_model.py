"""The memory limit, and the least that a config can need."""

from .. import knobs
from ..analysis.memory import outside_bytes
from ..knobs.base import Footprint
from ..reports.summary import Summary
from .objective import memory_by_device, peak_bytes
from .trial_runner import Config

# Other batches, evaluation and fragmentation all need some room that a trial does not see.
_MARGIN = 0.95
# What lies outside the allocator differs between launches, and grows as kernels are loaded.
_DRIFT = 0.005


def default_limit(baseline: Summary) -> int | None:
    """The device's capacity less a margin, but never so little that the baseline is over it."""
    shares = [
        memory.capacity_bytes / len(device)
        for device in memory_by_device(baseline)
        for memory in device
        if memory.capacity_bytes
    ]
    if not shares:
        return None
    return int(max(_MARGIN * min(shares), (peak_bytes(baseline) or 0) + _DRIFT * min(shares)))


def least_bytes(baseline: Summary, config: Config) -> float:
    """A lower bound: every saving is taken at its best, and temporaries as nothing."""
    ranks = [(memory, device) for device in memory_by_device(baseline) for memory in device]
    setup = baseline.setup
    if not ranks or setup is None or "script_args" in config or baseline.environment.config:
        return 0.0
    memory, device = max(ranks, key=lambda each: each[0].peak_bytes or 0)
    least = Footprint(
        parameters=memory.parameter_bytes or 0,
        gradients=memory.gradient_bytes or 0,
        optimizer=memory.optimizer_bytes or 0,
        buckets=0 if setup.gradient_as_bucket_view else sum(setup.bucket_sizes_bytes),
        activations=memory.activation_bytes or 0,
    )
    for knob in knobs.used_by(config):
        knob.shrink(config[knob.key], least, baseline)
    lasting = outside_bytes(memory, device) + least.parameters + least.optimizer + least.buckets
    return lasting + max(least.gradients, least.activations)
