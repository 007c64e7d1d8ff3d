"""Takes one script through a plain run, `profile`, `search` and `run`."""

import contextlib
import hashlib
import json
import os
import pkgutil
import shutil
import statistics
import subprocess
import sys
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path

import psutil
from workloads import aborted_at_exit

from autotune.knobs import effect_of

from .clocks import Line
from .jobs import SHIMS

BIN = Path(sys.executable).parent
TORCHRUN = [BIN / "torchrun", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
TORCHRUN += ["--local-addr=127.0.0.1"]
OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_EVALUATE_OFFLINE": "1",
    "WANDB_MODE": "disabled",
}
STAGES = ("plain", "profile", "search", "run")
# A hundredth of what one update of the Trainer jobs moves a weight by.
ROUNDING = 1e-5
# For one command. A hung rank would otherwise hold the others for the 30 minutes that gloo waits.
LIMIT_S = 600


class StageFailed(Exception):
    """Nothing more can be learnt about this script."""


@dataclass
class Result:
    """`result.json`. The dictionaries of times and models are keyed by the name of a run."""

    commit: str
    trials: int | None
    stages: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    top_finding: str | None = None
    # "recommended" and "offered", as in search.json, and the "fastest" trial of a Trainer job.
    configs: dict[str, dict] = field(default_factory=dict)
    launches: int | None = None
    wall_s: dict[str, float] = field(default_factory=dict)
    clock_ms: dict[str, list[float]] = field(default_factory=dict)
    weight_difference: dict[str, float] = field(default_factory=dict)

    def gain(self, name):
        return statistics.median(self.clock_ms["plain"]) / statistics.median(self.clock_ms[name])


def file_states(*folders):
    """Every entry's hash, with its time: a repeatable script overwrites with the same bytes."""
    states = {}
    for folder in folders:
        for parent, subfolders, files in os.walk(folder):
            subfolders[:] = [name for name in subfolders if name != ".git"]
            states[parent] = None
            for path in (Path(parent, name) for name in files):
                content = hashlib.sha256(path.read_bytes()).digest() if path.exists() else None
                states[str(path)] = content, path.lstat().st_mtime_ns
    return states


def changed_files(before, after):
    both = before.keys() & after.keys()
    return sorted((before.keys() ^ after.keys()) | {p for p in both if before[p] != after[p]})


def largest_difference(first, second, auto_class):
    """Between the weights of two saved models. Loading a LoRA adapter loads its base as well."""
    import torch
    import transformers

    weights = []
    for folder in (first, second):
        transformers.AutoTokenizer.from_pretrained(folder, local_files_only=True)
        model = pkgutil.resolve_name(auto_class).from_pretrained(folder, local_files_only=True)
        weights.append(model.state_dict())
    if weights[0].keys() != weights[1].keys():
        raise ValueError("the models have different parameters")
    gaps = [(tensor - weights[1][name]).abs().max() for name, tensor in weights[0].items()]
    return torch.stack(gaps).max().item()


@contextlib.contextmanager
def time_limit(process):
    """Kills its descendants too, since a hung loader worker would keep its output open."""

    def kill():
        root = psutil.Process(process.pid)
        for each in (*root.children(recursive=True), root):
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()

    timer = threading.Timer(LIMIT_S, kill)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


class Trial:
    """One script's runs. Everything that they write lies in `folder`, which is emptied first."""

    def __init__(self, job, checkouts, folder, trials, repeats, timeout_s=None):
        """With no number of `trials`, the search is a default one, of a job that outlasts it."""
        self.job = job
        self.ceiling = ["--timeout", timeout_s] if timeout_s else []
        self.checkout = checkouts / job.folder
        self.folder = folder
        self.data = folder / "data"
        self.repeats = repeats
        head = ["git", "-C", self.checkout, "rev-parse", "HEAD"]
        commit = subprocess.run(head, capture_output=True, text=True).stdout.strip()
        self.result = Result(commit, trials)

    def carry_out(self, last_stage):
        self._set_up()
        try:
            for stage in STAGES[: STAGES.index(last_stage) + 1]:
                getattr(self, stage)()
                self.result.stages.append(stage)
        except StageFailed as failure:
            self.result.problems.append(str(failure))
        return self.result

    def plain(self):
        self._train("plain")

    def profile(self):
        summary = self._measure("profile", "summary.json")
        if summary["findings"]:
            self.result.top_finding = summary["findings"][0]["kind"]
        if self.job.saved_model:
            if not any(each["kind"] == "evaluation" for each in summary["interruptions"]):
                self.result.problems.append("the profile holds no evaluation")
            saves = [rank["budget_ms"]["checkpoint"] for rank in summary["ranks"]]
            if not any(saves + [each["checkpoint_ms"] for each in summary["interruptions"]]):
                self.result.problems.append("the profile holds no save")

    def search(self):
        found = self._search()
        self.result.launches = found.get("launches")
        for name in ("recommended", "offered"):
            if found.get(name):
                self.result.configs[name] = found[name]
        if self.job.saved_model and not self.result.configs["recommended"]["config"]:
            # An empty config would give the same model whatever the keys do.
            ran = [trial for trial in found["trials"][1:] if trial["state"] == "complete"]
            exact = [trial for trial in ran if effect_of(trial["config"]) != "lossy"]
            config = min(exact, key=lambda trial: trial["step_ms"])["config"]
            (self.folder / "search/fastest.yaml").write_text(json.dumps(config))
            self.result.configs["fastest"] = {"config": config, "speedup": None}

    def search_endless(self):
        """A default search of a job that does not end first. Returns its `search.json`."""
        self._set_up()
        self._workdir("plain")
        return self._search()

    def run(self):
        # The first plain run filled the caches and lies minutes back, so it is not compared.
        self.result.clock_ms.clear()
        for _ in range(self.repeats):
            for name in ("plain", *self.result.configs):
                self._train(name)
        if self.job.saved_model:
            for name in self.result.configs:
                self._compare_model(name)

    def _search(self):
        if trials := self.result.trials:
            return self._measure("search", "search.json", "--trials", trials, *self.ceiling)
        return self._measure("search", "search.json", *self.ceiling, flags=self.job.endless)

    def _set_up(self):
        shutil.rmtree(self.folder, ignore_errors=True)
        self.data.mkdir(parents=True)
        (self.folder / "logs").mkdir()
        self.job.make_data(self.data)

    def _workdir(self, name):
        workdir = self.folder / name
        shutil.rmtree(workdir, ignore_errors=True)
        workdir.mkdir()
        for link, target in self.job.links.items():
            (workdir / link).parent.mkdir(exist_ok=True)
            (workdir / link).symlink_to(self._expand(target))
        return workdir

    def _train(self, name):
        """Trains to the end in a new folder: plainly, or with the search's config of that name."""
        workdir = self._workdir(name)
        launcher = [BIN / "autotune", "run", "--config", self.folder / f"search/{name}.yaml"]
        if name == "plain":
            launcher = TORCHRUN if self.job.ranks else [sys.executable]
        lines = self._launch(name, launcher, workdir)
        took_ms = self.job.clock(lines) if self.job.clock else self.result.wall_s[name] * 1000
        if not took_ms:
            raise StageFailed(f"the {name} run printed no time")
        self.result.clock_ms.setdefault(name, []).append(took_ms)

    def _measure(self, command, document, *options, flags=""):
        """Runs where the plain run did, so that its checkpoints are there to be overwritten."""
        workdir = self.folder / "plain"
        watched = self.checkout, self.data, workdir
        before = file_states(*watched)
        output = self.folder / command
        try:
            launcher = [BIN / "autotune", command, "-o", output, *options]
            self._launch(command, launcher, workdir, flags)
        finally:
            if changed := changed_files(before, file_states(*watched)):
                (self.folder / f"logs/{command}-changed.txt").write_text("\n".join(changed))
                self.result.problems.append(f"{command} changed {len(changed)} files")
        return json.loads((output / document).read_text())

    def _compare_model(self, name):
        saved = self.job.saved_model
        plain, tuned = (self.folder / run / saved.folder for run in ("plain", name))
        try:
            difference = largest_difference(plain, tuned, saved.auto_class)
        except Exception as error:
            raise StageFailed(f"the {name} run's model does not load: {error!r}") from error
        self.result.weight_difference[name] = difference
        # An offered config says that it may train another model.
        if name != "offered" and not difference <= ROUNDING:
            self.result.problems.append("the saved model differs")

    def _launch(self, name, launcher, workdir, flags=""):
        ranks = ["--nproc-per-node", self.job.ranks] if self.job.ranks else []
        script = [self._expand(word) for word in f"{self.job.command} {flags}".split()]
        command = [str(word) for word in (*launcher, *ranks, *script)]
        lines = []
        began = time.monotonic()
        with (
            open(self.folder / f"logs/{name}.log", "a", buffering=1) as log,
            subprocess.Popen(
                command,
                cwd=workdir,
                env=self._environment(name),
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
            ) as process,
            time_limit(process),
        ):
            print("$", *command, file=log)
            for text in process.stdout:
                lines.append(Line(time.monotonic(), text))
                log.write(text)
        self.result.wall_s[name] = time.monotonic() - began
        if self.result.wall_s[name] >= LIMIT_S:
            raise StageFailed(f"{name} was still running after {LIMIT_S} s")
        printed = "".join(line.text for line in lines)
        if process.returncode and not aborted_at_exit(launcher, printed):
            raise StageFailed(f"{name} ended with status {process.returncode}")
        return lines

    def _environment(self, name):
        # Each command has its own cache, so `datasets` really does its work under each.
        variables = {
            "HF_HOME": str(self.folder / "caches" / name),
            "XDG_STATE_HOME": str(self.folder / "state"),
            "PYTHONUNBUFFERED": "1",
        }
        if self.job.python_path:
            variables["PYTHONPATH"] = self._expand(self.job.python_path)
        return os.environ | OFFLINE | variables

    def _expand(self, text):
        return text.format(checkout=self.checkout, data=self.data, shims=SHIMS)
