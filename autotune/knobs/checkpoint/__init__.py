"""`torch.save` in the background, and into smaller files."""
