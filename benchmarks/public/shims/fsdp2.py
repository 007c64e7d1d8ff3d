"""Runs the FSDP2 example on the CPU: it counts GPUs, and binds its process group to one."""

import argparse

import example
import torch.distributed as dist

init_process_group = dist.init_process_group
dist.init_process_group = lambda backend, device_id: init_process_group(backend)
example.verify_min_gpu_count = lambda min_gpus: True
example.main(argparse.Namespace(explicit_prefetching=False, mixed_precision=False, dcp_api=False))
