"""The jobs of `public_scripts.py`, with their data and their clocks."""
