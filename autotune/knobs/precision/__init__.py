"""The number format of the forward and backward passes."""
