"""What the declaration and the patch both need."""

KEY = "channels_last"

NO_CONVOLUTION = "the model has no 2-D convolution"
SHARDED = "FSDP keeps every weight in the default layout"
