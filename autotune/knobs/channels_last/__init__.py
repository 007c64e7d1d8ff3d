"""Convolutions with the channel as the innermost dimension, which tensor cores prefer."""
