"""Runs inside the training process and only observes it."""
