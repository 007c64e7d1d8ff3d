"""Runs a job from the `autotune` process, on one node or several."""
