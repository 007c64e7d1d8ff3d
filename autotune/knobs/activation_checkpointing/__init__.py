"""Keeps only each block's input, and recomputes the rest in the backward pass."""
