"""A batch sampler that splits each global batch so that no rank waits for another."""

from .sampler import BalancedBatchSampler

__all__ = ["BalancedBatchSampler"]
