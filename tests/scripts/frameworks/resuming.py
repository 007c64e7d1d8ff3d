"""Looks after its checkpoints as a long job does: resumes, saves atomically, copies and rotates."""

import os
import shutil
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

FOLDER = Path("checkpoints")


class Samples(torch.utils.data.Dataset):
    def __init__(self):
        self.inputs = torch.randn(8192, 16)

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        time.sleep(0.004)
        return self.inputs[index], self.inputs[index].tanh()


def save(state):
    path = FOLDER / f"step-{state['step']:06}.pt"
    torch.save(state, FOLDER / "partial.tmp")
    os.replace(FOLDER / "partial.tmp", path)
    shutil.copyfile(path, "best.pt")
    assert torch.load("best.pt")["step"] == state["step"]
    for old in sorted(FOLDER.glob("step-*.pt"))[:-2]:
        old.unlink()
        print(f"deleted {old.name}")


dist.init_process_group("gloo")
torch.manual_seed(0)
layers = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 16))
state = torch.load(max(FOLDER.glob("step-*.pt")))
layers.load_state_dict(state["model"])
print(f"resumed from step {state['step']}")
model = nn.parallel.DistributedDataParallel(layers)
optimizer = torch.optim.AdamW(model.parameters())
samples = Samples()
loader = DataLoader(samples, 8, sampler=DistributedSampler(samples))
try:
    for step, (inputs, targets) in enumerate(loader, state["step"] + 1):
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 2 == 0 and dist.get_rank() == 0:
            save({"step": step, "model": layers.state_dict()})
finally:
    Path("finished.txt").write_text("done")
