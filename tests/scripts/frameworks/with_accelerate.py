"""A loop under Accelerate: 4 samples a pass and 2 passes an update per rank, in short epochs."""

import time

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn


class Samples(torch.utils.data.Dataset):
    def __init__(self, length):
        self.inputs = torch.randn(length, 16)

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        time.sleep(0.005)
        return self.inputs[index], self.inputs[index].tanh()


if __name__ == "__main__":
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    set_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 16))
    optimizer = torch.optim.AdamW(model.parameters())
    loader = torch.utils.data.DataLoader(Samples(128), batch_size=4, shuffle=True)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for _ in range(100):
        for number, (inputs, targets) in enumerate(loader):
            with accelerator.accumulate(model):
                accelerator.backward(nn.functional.mse_loss(model(inputs), targets))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
            if number == 7:
                accelerator.save_state("out")
