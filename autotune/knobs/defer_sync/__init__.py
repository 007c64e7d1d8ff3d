"""All-reduce only on the last micro-batch of an update."""
