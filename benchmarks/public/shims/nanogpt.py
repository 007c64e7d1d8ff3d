"""Keeps nanoGPT's ranks on the CPU: with several ranks it always picks `cuda:N`.

It is given as a config file, which `train.py` executes in its own globals.
"""

import torch

torch.cuda.set_device = lambda _: globals().update(device="cpu")


def DDP(model, device_ids):
    return torch.nn.parallel.DistributedDataParallel(model)
