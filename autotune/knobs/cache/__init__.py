"""Keeps the result of a slow, deterministic `__getitem__` across epochs."""
