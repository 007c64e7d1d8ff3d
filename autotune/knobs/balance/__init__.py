"""Splits each global batch so that no rank waits for another."""
