"""What the declaration and the patch both need."""

KEYS = ("num_workers", "prefetch_factor", "persistent_workers", "pin_memory")
ITERABLE = "it trains on an IterableDataset, whose samples may depend on how long its workers live"
