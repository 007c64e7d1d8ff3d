"""A training script that starts children in every way. Each process says what it was given."""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys

import torch
from torch.utils.data import DataLoader

parser = argparse.ArgumentParser()
parser.add_argument("--tile", default="own")
parser.add_argument("--name", default="trainer")
parser.add_argument("--steps", type=int, default=2)
parser.add_argument("--children", nargs="*", default=[])
args = parser.parse_args()


class Model(torch.nn.Linear):
    def forward(self, rows):
        output = super().forward(rows)
        self.computed_in = str(output.dtype)
        return output


def train(name, steps=2):
    model = Model(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        model(torch.ones(1, 2)).sum().backward()
        optimizer.step()
    say(name, dtype=model.computed_in)


def say(name, **more):
    seen = {"tile": args.tile, "threads": os.environ.get("OPENBLAS_NUM_THREADS"), **more}
    os.write(1, f"SEEN {json.dumps({name: seen})}\n".encode())


class Samples:
    def __len__(self):
        return 1

    def __getitem__(self, index):
        say("worker")
        return index


def start(moment):
    for name in args.children:
        when, _, how = name.partition("-")
        words = [sys.executable, __file__, "--name", name]
        if when != moment:
            continue
        if how == "subprocess":
            subprocess.run(words, check=True)
        elif how == "system":
            assert os.system(" ".join(words)) == 0
        elif how == "peer":
            subprocess.run(words, check=True, env={**os.environ, "LOCAL_RANK": "1"})
        elif how == "worker":
            list(DataLoader(Samples(), num_workers=1, multiprocessing_context="spawn"))
        else:
            child = multiprocessing.get_context(how).Process(target=train, args=(name, 12))
            child.start()
            child.join()
            assert child.exitcode == 0


if __name__ == "__main__":
    if args.name != "trainer":
        with open("evaluated", "w"):
            train(args.name, steps=12)
    else:
        start("before")
        train("trainer", steps=1)
        start("after")
        train("trainer", args.steps)
