"""A small DDP script in which one rank can be told to go wrong at some step."""

import argparse
import ctypes
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--fault", default="none")
parser.add_argument("--rank", type=int, default=1, help="the rank that goes wrong")
parser.add_argument("--at", type=int, default=6, help="after this many updates")
parser.add_argument("--seconds", type=float, default=600)
parser.add_argument("--steps", type=int, default=100_000)
parser.add_argument("--workers", type=int, default=0)
parser.add_argument("--width", type=int, default=8)
parser.add_argument("--backend", default="gloo")
parser.add_argument("--no-barrier", action="store_true")
parser.add_argument("--hub-token")
parser.add_argument("--hold", choices=["segments", "tensors"], help="what to keep in /dev/shm")
args = parser.parse_args()


def compute():
    end = time.monotonic() + args.seconds
    while time.monotonic() < end:
        pass


def go_wrong():
    if args.fault == "raise":
        raise ValueError(f"bad batch {os.environ.get('HUB_TOKEN', '')}")
    if args.fault == "exit":
        sys.exit(3)
    if args.fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if args.fault == "freeze":
        os.kill(os.getpid(), signal.SIGSTOP)
    if args.fault == "segfault":
        ctypes.string_at(0)
    if args.fault == "mismatch":
        dist.barrier()
    if args.fault == "sleep":
        time.sleep(args.seconds)
    if args.fault == "compute":
        compute()
    if args.fault == "compiler":
        busy = f"import time\nend = time.time() + {args.seconds}\nwhile time.time() < end: pass"
        subprocess.run([sys.executable, "-I", "-c", busy], check=True)
    if args.fault == "save":
        torch.save(torch.ones(1 << 22), "checkpoint.pt")
    if args.fault == "share":
        torch.ones(1 << 22).share_memory_()


dist.init_process_group(args.backend)
rank = dist.get_rank()
device = torch.device("cuda", 0) if args.backend == "nccl" else torch.device("cpu")
Path(f"started-{rank}").touch()
print(f"rank {rank} of {dist.get_world_size()}, on port {os.environ['MASTER_PORT']}", flush=True)
if args.hold == "segments":
    segment = SharedMemory(create=True, size=4096)
    lock = multiprocessing.get_context("spawn").Lock()
    print(f"holds {segment.name}\nholds sem.{lock._semlock.name[1:]}")
if args.hold == "tensors":
    torch.multiprocessing.set_sharing_strategy("file_system")
    held = torch.ones(1024).share_memory_()
    print(f"holds {held.untyped_storage()._share_filename_cpu_()[1].decode()[1:]}")
torch.manual_seed(0)
data = TensorDataset(torch.randn(4096, args.width))
loader = DataLoader(data, 4, sampler=DistributedSampler(data), num_workers=args.workers)
model = DistributedDataParallel(torch.nn.Linear(args.width, args.width).to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step, (inputs,) in zip(range(args.steps), loader, strict=False):
    if (rank, step) == (args.rank, args.at):
        print("going wrong", flush=True)
        if args.fault == "fewer-batches":
            break
        go_wrong()
    model(inputs.to(device)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
if not args.no_barrier:
    dist.barrier()
dist.destroy_process_group()
