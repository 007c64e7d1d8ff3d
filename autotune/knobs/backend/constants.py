"""What the declaration and the patch both need."""

KEY = "backend"

# A script that was written for gloo may pass CPU tensors to a collective, which NCCL refuses.
WITH_NCCL = "cpu:gloo,cuda:nccl"
NO_NCCL = "NCCL needs GPUs, and a build of torch for them"
NO_GROUP = "the script trains without a process group"
