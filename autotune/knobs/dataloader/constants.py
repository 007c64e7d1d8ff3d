"""What the declaration and the patch both need."""

KEYS = ("num_workers", "prefetch_factor", "persistent_workers", "pin_memory")
ITERABLE = "it trains on an IterableDataset, whose samples may depend on how long its workers live"
STATEFUL = (
    "the loader has a `state_dict`, which may hold its workers' states: a checkpoint may not "
    "resume with other settings"
)
OWN_ITERATOR = "the loader has an iterator of its own, in which its workers cannot be checked"
