"""What the declaration and the patch both need."""

KEY = "fused_optimizer"

NO_ADAM = "the script trains with neither torch's Adam nor its AdamW"
