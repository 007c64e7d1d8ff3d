"""Splits the optimizer's state, the gradients and the parameters of a DDP script between ranks."""
