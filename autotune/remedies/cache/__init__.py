"""Keeps the samples of a slow, deterministic dataset across epochs."""

from .dataset import CachedDataset
from .samples import Uncacheable

__all__ = ["CachedDataset", "Uncacheable"]
