"""Splits a model's feed-forward pairs between data-parallel ranks."""

from .model import TensorParallel, find_pairs

__all__ = ["TensorParallel", "find_pairs"]
