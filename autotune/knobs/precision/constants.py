"""What the declaration and the patch both need."""

KEY = "precision"
