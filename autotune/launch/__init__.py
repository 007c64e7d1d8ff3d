"""Starts, watches and ends a job's process tree."""
