"""What a page calls each kind of finding."""

from .summary import Kind

TITLES: dict[Kind, str] = {
    "dataloader_stall": "Waiting for data",
    "communication_bound": "Exposed communication",
    "redundant_gradient_sync": "Redundant gradient sync",
    "straggler": "Straggler",
    "memory_pressure": "Memory nearly full",
    "memory_growth": "Memory growth",
    "checkpoint_stall": "Waiting for checkpoints",
    "gc_pause": "Garbage collection pauses",
    "duplicate_data": "Duplicate data",
    "missing_set_epoch": "Same sample order in every epoch",
    "host_sync": "Host waits for the GPU",
    "launch_bound": "GPU waits for kernel launches",
    "slow_host_to_device": "Slow copies to the GPU",
    "recompilation": "Recompilation",
    "slow_backend": "Slow communication backend",
    "blocking_collective": "Blocking collective",
    "needless_find_unused": "Needless search for unused parameters",
    "hot_spot": "Avoidable work in one line",
    "small_collectives": "Many small collectives",
    "slowdown": "Steps get slower",
    "padding_waste": "Compute spent on padding",
    "wasted_backward": "Unused gradients",
    "dense_gradient": "Dense gradient for a large table",
    "tensor_cores_unused": "Matrix products in float32",
    "debug_mode": "Debug mode left on",
    "oversubscribed": "Too few cores",
    "unsynced_ranks": "No gradient sync",
    "hang": "Hang",
}
