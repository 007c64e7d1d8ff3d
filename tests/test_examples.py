import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

EXAMPLES = Path(__file__).parents[1] / "examples"
SMALL = {
    "image_classifier.py": ["--images", "128", "--batch-size", "8"],
    "transformer.py": ["--width", "32", "--batch-size", "4", "--accumulate", "2", "--lr", "0.01"],
}
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]


def train(name, *arguments, launcher=(), gpus=False):
    variables = {"OMP_NUM_THREADS": "1"} | ({} if gpus else {"CUDA_VISIBLE_DEVICES": ""})
    done = subprocess.run(
        [sys.executable, *launcher, EXAMPLES / name, *SMALL[name], *arguments],
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout.splitlines()[-1])
    assert result["step_ms"] > 0
    return result


@pytest.mark.slow
def test_the_image_classifier_learns():
    # Guessing scores 0.25.
    assert train("image_classifier.py", "--steps", "50")["accuracy"] > 0.5


def test_the_transformer_learns():
    # Knowing only how common each word is scores about 2.9.
    assert train("transformer.py", "--steps", "60")["loss"] < 2


@pytest.mark.parametrize("name", SMALL)
@pytest.mark.parametrize(
    "ranks",
    [pytest.param("2", marks=pytest.mark.slow), pytest.param("gpu", marks=pytest.mark.gpu)],
)
def test_they_train_and_save_under_torchrun(name, ranks, tmp_path):
    launcher = [*TORCHRUN, "--nproc-per-node", ranks]
    path = tmp_path / "weights.pt"
    result = train(name, "--steps", "6", "--save", path, launcher=launcher, gpus=ranks == "gpu")
    assert result["steps"] == 6
    weights = torch.load(path)
    assert weights
    assert all(tensor.isfinite().all() for tensor in weights.values())
