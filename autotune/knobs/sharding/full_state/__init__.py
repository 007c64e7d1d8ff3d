"""Gives the script whole tensors wherever it reads, saves or loads sharded state."""
