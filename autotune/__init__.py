"""Find out why distributed PyTorch training is slow, and make it faster."""
