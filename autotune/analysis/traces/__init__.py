"""Reads torch.profiler traces."""
