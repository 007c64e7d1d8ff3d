"""A freshly initialised net with BatchNorm and ReLU, deep enough to amplify rounding."""

import argparse

import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--depth", type=int, default=24)
parser.add_argument("--lr", type=float, default=0.01)
parser.add_argument("--scale", type=float, default=1.0)
parser.add_argument("--activation", default="ReLU")
parser.add_argument("--autocast", action="store_true")
parser.add_argument("--needs-autocast", action="store_true")
parser.add_argument("--channels-last", action="store_true")
parser.add_argument("--torchscript", choices=["early", "late"])
parser.add_argument("--fault", default="none")
args = parser.parse_args()


class Net(nn.Sequential):
    def forward(self, images):
        assert args.fault != "needs-zeros" or torch.tensor(-1.0).relu() == 0
        if args.fault == "lost-gradient":
            self[-1].bias.requires_grad_(not torch.is_autocast_enabled("cpu"))
        if args.fault == "offset-input":
            images = torch.einsum("nchw,cd->ndhw", images + 100, torch.eye(16)).float() - 100
        return super().forward(images)


def block():
    return nn.Conv2d(16, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), activation(inplace=True)


torch.manual_seed(0)
activation = getattr(nn, args.activation)
layers = [layer for _ in range(args.depth) for layer in block()]
model = Net(*layers, nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16 * 16, 4))
if args.channels_last:
    model.to(memory_format=torch.channels_last)
if args.torchscript == "early":
    model = torch.jit.script(nn.Sequential(*model))
optimizer = torch.optim.SGD(model.parameters(), lr=args.lr)
if args.torchscript == "late":
    model = torch.jit.script(nn.Sequential(*model))
# Enough to be timed after the longest warm-up.
for _ in range(48):
    with torch.autocast("cpu", torch.bfloat16, enabled=args.autocast):
        assert torch.is_autocast_enabled("cpu") or not args.needs_autocast
        loss = nn.functional.cross_entropy(model(torch.randn(4, 16, 8, 8)), torch.arange(4))
    if args.fault == "stale-gradient":
        for parameter in model.parameters():
            if parameter.grad is not None:
                parameter.grad *= 0.1  # So little that the floor of an unsmoothed run hides it.
    else:
        optimizer.zero_grad()
    (args.scale * loss).backward()
    optimizer.step()
