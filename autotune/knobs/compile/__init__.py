"""torch.compile for the model's training passes."""
