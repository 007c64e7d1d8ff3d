"""Trains on datasets that change at random places and times, with and without a key.

    python random_datasets.py FIRST_SEED COUNT

Prints a line of JSON for each case. Its `fault` is null if the key kept its promise.
"""

import contextlib
import io
import json
import multiprocessing
import os
import random
import sys
import types
import warnings

import pandas  # noqa: F401  (imported once, before the forks)
import torch
from torch.utils.data import DataLoader

import autotune
from autotune.errors import Declined

SAMPLES, BATCH, EPOCHS = 12, 2, 3
# How each is made, read and changed. X is where it is held, N its size and K an item.
CONTAINERS = {
    "number": ("0", "X", "X = X + 1"),
    "text": ("'a' * N", "len(X)", "X = X + 'b'"),
    "list": ("[0] * N", "X[K]", "X[K] += 1"),
    "nested list": ("[[0] for _ in range(N)]", "len(X[K])", "X[K].append(0)"),
    "dict": ("dict.fromkeys(range(N), 0)", "X[K]", "X[K] = X[K] + 1"),
    "set": ("set(range(N))", "max(X)", "X.add(max(X) + 1); X.remove(min(X))"),
    "deque": ("collections.deque(range(N))", "X[0]", "X.rotate()"),
    "bytes": ("bytearray(N)", "X[K]", "X[K] += 1"),
    "array": ("numpy.zeros(N)", "X[K]", "X[K] += 1"),
    "tensor": ("torch.zeros(N)", "X[K].item()", "X.numpy()[K] += 1"),
    "table": ("pandas.DataFrame({'y': numpy.zeros(N)})", "X.y[K]", "X['y'] = X['y'] + 1"),
    "iterator": ("iter(range(N + 99))", "operator.length_hint(X)", "next(X)"),
    "generator": ("(i for i in itertools.count())", "X.gi_frame.f_locals.get('i', -1)", "next(X)"),
}
PLACES = {
    "attribute": "self.held",
    "deep attribute": "self.inner.parts['a'][0]",
    "slot": "self.slotted.held",
    "class attribute": "Data.shared",
    "global": "HELD",
    "closure": "held",
    "module": "settings.HELD",
}
TIMES = ("never", "between epochs", "within an epoch", "at each load", "at one load")
# The script's own settings, and the config.
KEYS = [
    ({}, {"num_workers": 1}),
    ({}, {"num_workers": 2, "prefetch_factor": 3}),
    ({}, {"num_workers": 2, "persistent_workers": True}),
    ({"num_workers": 2}, {"persistent_workers": True}),
    ({"num_workers": 1}, {"num_workers": 2}),
    ({"num_workers": 1}, {"num_workers": 0}),
    ({"num_workers": 1}, {"prefetch_factor": 4}),
    ({"num_workers": 1, "persistent_workers": True}, {"persistent_workers": False}),
    ({}, {"cache_dataset": "memory"}),
    ({"num_workers": 2}, {"cache_dataset": "memory"}),
    ({}, {"cache_dataset": "memory", "num_workers": 2, "persistent_workers": True}),
]
SOURCE = """
import collections, itertools, operator, types, numpy, pandas, torch, settings
HELD = None

class Slotted:
    __slots__ = ("held",)

def build():
    held = None

    class Data:
        def __init__(self):
            global HELD
            nonlocal held
            self.inner, self.slotted = types.SimpleNamespace(parts={{"a": [0]}}), Slotted()
            {place} = {make}

        def __len__(self):
            return {samples}

        def __getitem__(self, index):
            global HELD
            nonlocal held
            value = {read}
            if {changes_at_load}:
                {change}
            return index, float(value)

    def change(self):
        global HELD
        nonlocal held
        {change}

    return Data(), change
"""


def draw(seed):
    rng = random.Random(seed)
    own, config = KEYS[seed % len(KEYS)]
    size = rng.choice([4, 300, 30_000])
    return {
        "seed": seed,
        "own": own,
        "config": config,
        "container": rng.choice(list(CONTAINERS)),
        "place": rng.choice(list(PLACES)),
        "size": size,
        "item": rng.randrange(size),
        "time": rng.choice(TIMES),
        "epoch": rng.randrange(EPOCHS - 1),
        "position": rng.randrange(SAMPLES),
    }


def build(case):
    place = PLACES[case["place"]]
    make, read, change = (
        each.replace("N", str(case["size"])).replace("K", str(case["item"])).replace("X", place)
        for each in CONTAINERS[case["container"]]
    )
    at_load = {"at each load": True, "at one load": f"index == {case['position']}"}
    parts = {"place": place, "make": make, "read": read, "change": change, "samples": SAMPLES}
    sys.modules["settings"], module = types.ModuleType("settings"), types.ModuleType("data")
    exec(SOURCE.format(**parts, changes_at_load=at_load.get(case["time"], False)), vars(module))
    return module.build()


def train(case, config, batches):
    if config:
        autotune.apply(config)
    torch.manual_seed(case["seed"])
    dataset, change = build(case)
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    loader = DataLoader(dataset, BATCH, shuffle=True, **case["own"])
    for epoch in range(EPOCHS):
        for step, (indices, values) in enumerate(loader):
            model(values[:, None].float()).sum().backward()
            optimizer.step()
            batches.append([indices.tolist(), values.tolist()])
            now = (epoch, step) == (case["epoch"], case["position"] // BATCH)
            if now and case["time"] == "within an epoch":
                change(dataset)
        if epoch == case["epoch"] and case["time"] == "between epochs":
            change(dataset)


def report(case, config, pipe):
    os.environ.update(MASTER_ADDR=f"case-{os.getpid()}", MASTER_PORT="1")  # A cache of its own.
    batches, declined, said = [], None, io.StringIO()
    with contextlib.redirect_stderr(said):
        try:
            train(case, config, batches)
        except Declined as error:
            declined = error.key
    lines = [line for line in said.getvalue().splitlines() if "falls back" in line]
    pipe.send((batches, declined, " ".join(lines)))


def in_new_process(case, config):
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=report, args=(case, config, theirs))
    process.start()
    theirs.close()
    result = ours.recv()
    process.join()
    return result


def judge(case):
    """The outcome, and the fault in it if there is one."""
    expected, _, _ = in_new_process(case, {})
    batches, declined, said = in_new_process(case, case["config"])
    named = declined or next((key for key in case["config"] if f"`{key}`" in said), None)
    same = batches == (expected[: len(batches)] if declined else expected)
    shortens = case["config"] == {"persistent_workers": False}
    must_serve = case["time"] == "never" or (case["time"] == "between epochs" and not shortens)
    if named and must_serve:
        return "declined", f"it could have been served: {said or declined}"
    if same:
        return "declined" if declined else "fell back" if said else "equal", None
    if named and any(words in said for words in ("found late", "may differ")):
        return "fell back, and said what differed", None
    return "different", f"other batches, and it said {said!r}"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.optim.SGD([torch.ones(1, requires_grad=True)])  # Its first use imports much.
    first, count = map(int, sys.argv[1:])
    for seed in range(first, first + count):
        case = draw(seed)
        case["outcome"], case["fault"] = judge(case)
        print(json.dumps(case), flush=True)
