"""Train a small convolutional network to tell shapes apart, from JPEGs.

python examples/image_classifier.py
torchrun --nproc-per-node 2 examples/image_classifier.py
"""

import argparse
import io
import itertools
import json
import os
import random
import statistics
import time

import numpy as np
import torch
import torch.distributed as dist
from PIL import Image, ImageDraw, ImageEnhance, ImageOps
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler

CLASSES = ["disc", "triangle", "ring", "cross"]
PHOTO_SIZE = 256
INPUT_SIZE = 32


def draw_photo(label, rng):
    """A bright shape on a dark, blotchy background, as the bytes of a JPEG."""
    blotches = Image.frombytes("RGB", (8, 8), bytes(rng.randrange(110) for _ in range(192)))
    image = blotches.resize((PHOTO_SIZE, PHOTO_SIZE), Image.Resampling.NEAREST)
    draw = ImageDraw.Draw(image)
    x, y, radius = rng.randint(104, 152), rng.randint(104, 152), rng.randint(50, 80)
    box = (x - radius, y - radius, x + radius, y + radius)
    color = tuple(rng.randint(150, 255) for _ in range(3))
    match CLASSES[label]:
        case "disc":
            draw.ellipse(box, fill=color)
        case "triangle":
            draw.regular_polygon((x, y, radius), 3, rotation=rng.randrange(120), fill=color)
        case "ring":
            draw.ellipse(box, outline=color, width=radius // 3)
        case "cross":
            draw.line((x - radius, y, x + radius, y), fill=color, width=radius // 3)
            draw.line((x, y - radius, x, y + radius), fill=color, width=radius // 3)
    file = io.BytesIO()
    image.save(file, "JPEG", quality=90)
    return file.getvalue()


def uniform(low, high):
    return torch.empty(()).uniform_(low, high).item()


class Photos(Dataset):
    def __init__(self, count, seed, augment):
        rng = random.Random(seed)
        self.labels = [rng.randrange(len(CLASSES)) for _ in range(count)]
        self.jpegs = [draw_photo(label, rng) for label in self.labels]
        self.augment = augment

    def __len__(self):
        return len(self.jpegs)

    def __getitem__(self, index):
        image = Image.open(io.BytesIO(self.jpegs[index])).convert("RGB")
        if self.augment:
            side = uniform(0.75, 1) * PHOTO_SIZE
            left, top = uniform(0, PHOTO_SIZE - side), uniform(0, PHOTO_SIZE - side)
            image = image.crop((left, top, left + side, top + side))
            image = image.resize((2 * INPUT_SIZE, 2 * INPUT_SIZE), Image.Resampling.BILINEAR)
            image = image.rotate(uniform(-15, 15), Image.Resampling.BILINEAR)
            image = ImageEnhance.Brightness(image).enhance(uniform(0.7, 1.3))
            if uniform(0, 1) < 0.5:
                image = ImageOps.mirror(image)
        image = image.resize((INPUT_SIZE, INPUT_SIZE), Image.Resampling.BILINEAR)
        pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1)
        return pixels / 127.5 - 1, self.labels[index]


def make_model():
    layers = []
    for inputs, outputs in itertools.pairwise([3, 16, 32, 64]):
        layers += [
            nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
            nn.BatchNorm2d(outputs),
            nn.ReLU(),
            nn.MaxPool2d(2),
        ]
    return nn.Sequential(
        *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, len(CLASSES))
    )


@torch.no_grad()
def accuracy(model, loader, device):
    model.eval()
    correct = sum((model(x.to(device)).argmax(1).cpu() == y).sum().item() for x, y in loader)
    return correct / len(loader.dataset)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=300, help="optimizer updates")
    parser.add_argument("--batch-size", type=int, default=16, help="images per rank")
    parser.add_argument("--images", type=int, default=1024, help="size of the training set")
    parser.add_argument("--lr", type=float, default=3e-3)
    parser.add_argument("--save", metavar="FILE", help="write the final weights there")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")

    rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if args.images < args.batch_size * world_size:
        parser.error("--images must fill at least one batch on every rank")
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if world_size > 1:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    torch.manual_seed(rank)

    photos = Photos(args.images, seed=0, augment=True)
    sampler = DistributedSampler(photos, world_size, rank)
    loader = DataLoader(photos, args.batch_size, sampler=sampler, drop_last=True, num_workers=0)
    network = make_model().to(device)
    model = DistributedDataParallel(network) if world_size > 1 else network
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)

    step, epoch = 0, 0
    ticks = [time.perf_counter()]
    while step < args.steps:
        sampler.set_epoch(epoch)
        for images, labels in loader:
            logits = model(images.to(device, non_blocking=True))
            loss = nn.functional.cross_entropy(logits, labels.to(device, non_blocking=True))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            if rank == 0 and step % 50 == 0:
                print(f"step {step}: loss {loss.item():.3f}", flush=True)
            ticks.append(time.perf_counter())
            if step == args.steps:
                break
        epoch += 1

    if rank == 0:
        if args.save:
            torch.save(network.state_dict(), args.save)
        held_out = DataLoader(Photos(128, seed=1, augment=False), args.batch_size)
        # The first steps warm up. A mean, since loader workers deliver their batches in bursts.
        times = [end - start for start, end in itertools.pairwise(ticks)][args.steps // 10 :]
        result = {
            "steps": step,
            "accuracy": accuracy(network, held_out, device),
            "step_ms": round(1000 * statistics.mean(times), 2),
        }
        print(json.dumps(result), flush=True)
    if world_size > 1:
        # A rank that exits right after a backward pass can abort in gloo's threads.
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
