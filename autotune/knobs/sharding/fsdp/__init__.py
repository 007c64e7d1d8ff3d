"""zero2, zero3 and hybrid: FSDP inside the script's own DDP wrapper."""
