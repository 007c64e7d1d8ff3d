"""Counts the verdicts of `autotune verify` on torchvision's models, which amplify rounding.

    python benchmarks/verify_deep_nets.py [MODEL...]

Needs torchvision. It times nothing. Prints a Markdown table, and exits with 1 if any verdict is not
the right one.
"""

import re
import sys
import tempfile
from pathlib import Path

from workloads import print_header, print_row

from autotune.launch.target import Target
from autotune.reports.verification_outline import format_error
from autotune.verification import Verifier

MODELS = "resnet18", "resnet50", "mobilenet_v2", "efficientnet_b0", "regnet_y_400mf", "densenet121"
SCRIPT = """
import argparse, torch, torchvision

parser = argparse.ArgumentParser()
parser.add_argument("model")
parser.add_argument("--clear-every", type=int, default=1)
parser.add_argument("--scale", type=float, default=1.0)
args = parser.parse_args()
torch.manual_seed(0)
data = torch.utils.data.TensorDataset(torch.randn(64, 3, 48, 48), torch.randint(100, (64,)))
model = torchvision.models.get_model(args.model, num_classes=100)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
for step, (images, labels) in enumerate(torch.utils.data.DataLoader(data, batch_size=8)):
    if step % args.clear_every == 0:
        optimizer.zero_grad()
    (args.scale * torch.nn.functional.cross_entropy(model(images), labels)).backward()
    optimizer.step()
"""
LAYOUT = {"channels_last": True}
CASES = {
    "`precision: bf16`": ({"precision": "bf16"}, "same"),
    "`channels_last`": (LAYOUT, "same"),
    "Also a loss 2% larger": (LAYOUT | {"script_args": {"scale": 1.02}}, "different"),
    "Also a stale gradient": (LAYOUT | {"script_args": {"clear-every": 2}}, "different"),
}


def cell(result):
    gradient = next((check for check in result.checks if check.name == "gradient"), None)
    figures = [format_error(gradient.error)] if gradient else []
    if unsmoothed := re.search(r"this precision moves by (\S+%)", result.verdict):
        figures.append(f"{unsmoothed[1]} unsmoothed")
    return f"{result.outcome} ({', '.join(figures)})" if figures else result.outcome


def main():
    print_header("Model", *CASES)
    mistakes = 0
    for model in sys.argv[1:] or MODELS:
        with tempfile.TemporaryDirectory() as folder:
            script = Path(folder) / "train.py"
            script.write_text(SCRIPT)
            verifier = Verifier(Target.parse([str(script), model], None), Path(folder) / "runs")
            results = [(verifier.check(config), right) for config, right in CASES.values()]
        mistakes += sum(result.outcome != right for result, right in results)
        print_row(model, *(cell(result) for result, _ in results))
    sys.exit(bool(mistakes))


if __name__ == "__main__":
    main()
