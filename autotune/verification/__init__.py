"""Runs a script with and without a config, and says whether both train the same model."""

from .verifier import Verifier, verify

__all__ = ["Verifier", "verify"]
