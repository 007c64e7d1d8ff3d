"""`async_checkpoint` on slow storage and under kills, and what `compress_checkpoint` saves.

The storage is slowed inside the C library (slow_storage.c), alike for every run. It needs `cc`.
"""

import argparse
import multiprocessing
import os
import random
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch
from workloads import Workload, in_turn, own_clock_ms, print_header, print_row

import autotune
from autotune.remedies.checkpoints import save_compressed

HERE = Path(__file__).parent
SCRIPT = Workload("benchmarks/saving_script.py")
ASYNC = {"async_checkpoint": True}
MB_PER_S = 25


def same(first, second):
    one, other = torch.load(first), torch.load(second)
    try:
        for state in (one, other):
            state["optimizer"] = state["optimizer"]["state"]
        torch.testing.assert_close(one, other, rtol=0, atol=0)
    except AssertionError:
        return False
    return True


def stall(root, repeats, steps):
    library, slow = root / "slow_storage.so", root / "slow"
    subprocess.check_call(
        ["cc", "-shared", "-fPIC", "-o", library, HERE / "slow_storage.c", "-ldl"]
    )
    for name in ("plain", "async"):
        (slow / name).mkdir(parents=True)

    def run(config, name):
        flags = ["--save", slow / name / "{step}.pt"] if name else []
        return lambda: own_clock_ms(SCRIPT, config, flags, steps)

    variables = {"LD_PRELOAD": library, "SLOW_FOLDER": slow, "SLOW_MB_PER_S": MB_PER_S}
    with mock.patch.dict(os.environ, {name: str(value) for name, value in variables.items()}):
        runs = [run(None, None), run(None, "plain"), run(ASYNC, "async")]
        never, plain, background = in_turn(runs, repeats)
    files = list((slow / "plain").iterdir())
    equal = sum(same(file, slow / "async" / file.name) for file in files)
    print_header("Workload", "No saves", "torch.save", "Background", "Stall removed", "Equal files")
    print_row(
        f"{files[0].stat().st_size / 1e6:.0f} MB every 10 steps, at {MB_PER_S} MB/s",
        *(f"{ms:.1f} ms" for ms in (never, plain, background)),
        f"{(plain - background) / (plain - never):.0%}",
        f"{equal} of {len(files)}",
    )


def save_for_ever(config, path):
    torch.set_num_threads(1)
    autotune.apply(config)
    script = SCRIPT.script()[0]
    sys.argv = [script, "--alone", "--device-ms=0", "--save-every=1", f"--steps={10**9}"]
    sys.argv += ["--save", str(path)]
    runpy.run_path(script, run_name="__main__")


def is_whole(path):
    try:
        state = torch.load(path)
    except Exception:
        return False
    return all(each["step"] == state["step"] + 1 for each in state["optimizer"]["state"].values())


def kills(root, count):
    context, draw = multiprocessing.get_context("forkserver"), random.Random(0)
    context.set_forkserver_preload(["torch", "torch._dynamo", "autotune"])
    print_header("Saving in every step", "Kills", "During a write", "Broken checkpoints")
    for name, config in (("torch.save", {}), ("`async_checkpoint`", ASYNC)):
        broken = during = 0
        for _ in range(count):
            path = Path(tempfile.mkdtemp(dir=root)) / "last.pt"
            child = context.Process(target=save_for_ever, args=(config, path))
            child.start()
            while child.is_alive() and not path.exists():
                time.sleep(0.005)
            time.sleep(draw.uniform(0.03, 0.2))
            child.kill()
            child.join()
            whole = is_whole(path)
            broken += not whole
            during += not whole or any(path.parent.glob(".*.partial"))
            path.unlink()
        print_row(name, count, during, broken)
    child = context.Process(target=autotune.apply, args=(ASYNC,))  # It tidies up after the last.
    child.start()
    child.join()


def compression(root, repeats):
    def seconds(function, *args):
        def timed():
            began = time.perf_counter()
            function(*args)
            return time.perf_counter() - began

        return statistics.median(timed() for _ in range(repeats))

    def save_and_sync(state, path):
        with path.open("wb") as file:
            torch.save(state, file)
            os.fsync(file.fileno())

    print_header("Weights", "Size", "Smaller by", "Save", "Compressed", "Load", "Compressed")
    plain, small = root / "plain.pt", root / "small.pt"
    for dtype in (torch.float32, torch.bfloat16):
        state = [(0.02 * torch.randn(1024, 1024)).to(dtype) for _ in range(16)]
        times = [seconds(save_and_sync, state, plain), seconds(save_compressed, state, small)]
        times += [seconds(torch.load, plain), seconds(torch.load, small)]
        torch.testing.assert_close(torch.load(small), state, rtol=0, atol=0)
        size = plain.stat().st_size
        saving = f"{1 - small.stat().st_size / size:.1%}"
        print_row(dtype, f"{size / 1e6:.0f} MB", saving, *(f"{1e3 * s:.0f} ms" for s in times))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--kills", type=int, default=50)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder).resolve()
        stall(root, args.repeats, args.steps)
        kills(root, args.kills)
        compression(root, args.repeats)


if __name__ == "__main__":
    main()
