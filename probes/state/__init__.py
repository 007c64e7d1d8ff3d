"""Tells whether a dataset has changed, by comparing what it holds and what its code reads."""
