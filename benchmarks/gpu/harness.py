"""Runs one part's commands within its time, and keeps its results file up to date."""

import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

import msgspec

ROOT = Path(__file__).resolve().parents[2]
# For a command to end its ranks, once the part's time is up.
GRACE_S = 10
# A rehearsal may share its cores.
CPU_SLOWER = 4


class Failed(Exception):
    pass


def describe_machine(cpu):
    import torch

    machine = {"autotune": version("torch-autotune"), "torch": torch.__version__}
    machine |= {"python": platform.python_version(), "cpus": os.cpu_count(), "gpu": None}
    if cpu:
        return machine
    if not torch.cuda.is_available():
        sys.exit("torch sees no GPU. To rehearse without one, add --cpu.")
    gpu = torch.cuda.get_device_properties(0)
    return machine | {
        "gpu": gpu.name,
        "gpu_gib": gpu.total_memory >> 30,
        "cuda": torch.version.cuda,
    }


class Part:
    def __init__(self, name, output, machine, limit_s):
        self.on_gpu, self.gpu_gib = machine["gpu"] is not None, machine.get("gpu_gib")
        self._name, self._path = name, output / f"{name}.json"
        output.mkdir(parents=True, exist_ok=True)
        # A search would resume in the folder of an earlier one.
        self.folder = Path(tempfile.mkdtemp(prefix=f"{name}-", dir=output))
        self._began = time.monotonic()
        self._deadline = self._began + limit_s * (1 if self.on_gpu else CPU_SLOWER) - GRACE_S
        self._results = {"part": name, "passed": False, "machine": machine}
        self._results |= {"seconds": {}, "checks": {}, "figures": {}}

    def carry_out(self, check):
        try:
            check(self)
        except Failed as failure:
            self._results["error"] = str(failure)
            print(f"{self._name}: {failure}", flush=True)
        failed = "error" in self._results or False in self._results["checks"].values()
        self._results["passed"] = not failed
        self._results["seconds"]["all"] = round(time.monotonic() - self._began, 1)
        self._save()
        print(f"{self._name}: {'FAILED' if failed else 'passed'}, see {self._path}", flush=True)
        return not failed

    def note(self, name, figures):
        self._results["figures"][name] = msgspec.to_builtins(figures)
        self._save()

    def check(self, claim, holds, timed=False):
        judged = bool(holds) if self.on_gpu or not timed else None
        self._results["checks"][claim] = judged
        word = {True: "ok", False: "FAILED", None: "not judged"}[judged]
        print(f"{self._name}: {claim}: {word}", flush=True)
        self._save()

    def autotune(self, step, kind, command, *words):
        """The command's document, as a `kind`. Its output folder is named after the step."""
        words = [command, "--json", "--output", self.folder / step, *words]
        # `verify` has a document also when it finds a difference.
        printed = self.python(step, "-P", "-m", "autotune", *words, may_fail=command == "verify")
        try:
            return msgspec.json.decode(printed, type=kind)
        except msgspec.DecodeError:
            raise Failed(f"{step} printed no result: {self._log_end(step)}") from None

    def read(self, path, kind):
        return msgspec.json.decode(path.read_bytes(), type=kind)

    def python(self, step, *words, may_fail=False):
        """What it has printed on stdout."""
        print(f"{self._name}: {step} ...", flush=True)
        began, printed = time.monotonic(), self.folder / f"{step}.out"
        env = os.environ | ({} if self.on_gpu else {"CUDA_VISIBLE_DEVICES": ""})
        command = [sys.executable, *map(str, words)]
        with open(printed, "w") as out, open(self.folder / f"{step}.log", "w") as log:
            process = subprocess.Popen(command, stdout=out, stderr=log, env=env, cwd=ROOT)
        try:
            process.wait(max(self._deadline - began, 0))
        except subprocess.TimeoutExpired:
            raise Failed(f"the part's time ran out during {step}: {self._log_end(step)}") from None
        finally:
            _end(process)
            self._results["seconds"][step] = round(time.monotonic() - began, 1)
        if process.returncode and not may_fail:
            raise Failed(f"{step} exited with {process.returncode}: {self._log_end(step)}")
        return printed.read_text()

    def _log_end(self, step):
        return "".join(
            (self.folder / f"{step}.{end}").read_text()[-1500:] for end in ("out", "log")
        )

    def _save(self):
        self._path.write_text(json.dumps(self._results, indent=1) + "\n")


def _end(process):
    process.terminate()
    try:
        process.wait(GRACE_S)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
