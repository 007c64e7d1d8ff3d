"""The library that moves tensors between ranks."""
