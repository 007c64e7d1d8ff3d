"""One node's process tree: how it starts, how it ends, and what it leaves."""
