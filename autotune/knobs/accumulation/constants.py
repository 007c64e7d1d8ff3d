"""What the declaration and the patch both need."""

STEPS_KEY = "accumulation_steps"
ARGS_KEY = "accumulation_args"

BATCH_NORM = "BatchNorm takes its statistics over a micro-batch, so their size changes the model"
