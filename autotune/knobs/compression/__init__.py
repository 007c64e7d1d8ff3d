"""Send gradients between ranks in fewer bytes."""
