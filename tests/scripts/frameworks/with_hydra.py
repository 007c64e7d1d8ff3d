"""A DDP loop configured by Hydra, which makes a run folder and changes into it."""

import time
from pathlib import Path

import hydra
import torch
import torch.distributed as dist
from hydra.core.config_store import ConfigStore
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

ConfigStore.instance().store("config", {"batch": 1, "accumulate": 1})


class Samples(torch.utils.data.Dataset):
    def __init__(self, length):
        self.inputs = torch.randn(length, 16)

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        time.sleep(0.005)
        return self.inputs[index], self.inputs[index].tanh()


@hydra.main(config_name="config", version_base="1.3")
def main(config):
    assert Path.cwd().parents[1].name == "outputs"
    assert Path(hydra.utils.to_absolute_path("notes.txt")).read_text()
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 16))
    model = nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.AdamW(model.parameters())
    samples = Samples(8192)
    loader = DataLoader(samples, config.batch, sampler=DistributedSampler(samples))
    for number, (inputs, targets) in enumerate(loader, 1):
        (nn.functional.mse_loss(model(inputs), targets) / config.accumulate).backward()
        if number % config.accumulate == 0:
            optimizer.step()
            optimizer.zero_grad()
        if number % 8 == 0 and dist.get_rank() == 0:
            torch.save(layers.state_dict(), "model.pt")


if __name__ == "__main__":
    main()
