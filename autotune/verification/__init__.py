"""Runs a script with and without a config, and says whether both train the same model."""

from .search_verifier import SearchVerifier
from .verifier import Verifier, verify

__all__ = ["SearchVerifier", "Verifier", "verify"]
