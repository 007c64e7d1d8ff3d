"""The number of micro-batches in an update, at the same global batch."""
