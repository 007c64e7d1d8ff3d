"""Trains three epochs on each of the kinds of read-only dataset that people use most."""

import json
import os
import random
from pathlib import Path

import datasets
import h5py
import lightning
import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset

ROWS = np.arange(12 * 3, dtype=np.float32).reshape(12, 3)


class Twelve(Dataset):
    def __len__(self):
        return len(ROWS)


class Folder(Twelve):
    def __init__(self):
        self.paths = [Path(f"{index}.png") for index in range(len(ROWS))]
        for path in self.paths:
            Image.new("RGB", (1, 1)).save(path)
        self.transforms = [np.array, torch.from_numpy, torch.nn.Flatten(0), self.jitter]

    def jitter(self, image):
        return image + random.random()

    def __getitem__(self, index):
        image = Image.open(self.paths[index])
        for transform in self.transforms:
            image = transform(image)
        return image


class Table(Twelve):
    def __init__(self):
        self.table = pd.DataFrame(ROWS, columns=list("abc")).assign(name="row", kind=1)

    def __getitem__(self, index):
        row = self.table.iloc[index]
        return torch.tensor([row["a"], self.table.loc[index, "b"], self.table["c"][index]])


class LazyHdf5(Twelve):
    file = None

    def __init__(self):
        with h5py.File("rows.h5", "w") as file:
            file["rows"] = ROWS

    def __getitem__(self, index):
        if self.file is None:
            self.file = h5py.File("rows.h5")
        return self.file["rows"][index]


class Mapped(Twelve):
    def __init__(self):
        np.save("rows.npy", ROWS)
        self.rows = np.load("rows.npy", mmap_mode="r")

    def __getitem__(self, index):
        return np.array(self.rows[index])


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.scale = torch.nn.Linear(3, 1), 2

    def collate(self, samples):
        return collate([self.scale * sample for (sample,) in samples])


def arrow():
    datasets.Dataset.from_dict({"x": ROWS.tolist()}).save_to_disk("arrow")
    return datasets.load_from_disk("arrow").shuffle(seed=0).with_format("numpy")


def collate(samples):
    rows = [each["x"] if isinstance(each, dict) else each for each in samples]
    return torch.stack([torch.tensor(np.array(row)).float() for row in rows]), os.getpid()


module = Module()
optimizer = torch.optim.SGD(module.parameters(), 1e-3)
tensors = TensorDataset(torch.from_numpy(ROWS))
found = {}
for name, dataset, collate_fn in [
    ("image folder", Folder(), collate),
    ("pandas", Table(), collate),
    ("hdf5", LazyHdf5(), collate),
    ("arrow", arrow(), collate),
    ("memmap", Mapped(), collate),
    ("subset", Subset(torch.from_numpy(ROWS), range(len(ROWS))), collate),
    ("a module's collate", tensors, module.collate),
]:
    loader, pids, samples = DataLoader(dataset, 2, shuffle=True, collate_fn=collate_fn), set(), 0
    for _ in range(3):
        for batch, pid in loader:
            module.layer(batch).sum().backward()
            optimizer.step()
            pids.add(pid)
            samples += len(batch)
    found[name] = {"workers": len(pids), "in_rank": os.getpid() in pids, "samples": samples}
print("REPORT", json.dumps(found))
