"""Checkpoints that are written atomically, in the background, or compressed."""

from ..node import CheckpointFailed
from .savers import AsyncSaver, save_compressed

__all__ = ["AsyncSaver", "CheckpointFailed", "save_compressed"]
