"""What the declaration and the patch both need."""

KEY = "cache_dataset"

ITERABLE = "it trains on an IterableDataset, which has no indices to keep its samples by"
