"""What the declaration and the patch both need."""

KEY = "gradient_compression"

OWN_HOOK = "the script has its own communication hook, and DDP takes only one"
POWER_SGD_RANK = 4
# PowerSGD keeps state for each bucket, so it starts after DDP has rebuilt them.
POWER_SGD_START = 3
