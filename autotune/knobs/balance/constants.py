"""What the declaration and the patch both need."""

KEY = "balance"

BATCH_NORM = "BatchNorm's statistics depend on which samples share a rank"
ITERABLE = "an IterableDataset decides for itself which samples each rank gets"
