"""Patching, and the step and phase events that probes and knobs build on."""
