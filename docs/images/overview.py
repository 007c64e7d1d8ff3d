"""Takes overview.png again, from a new profile of an example: python docs/images/overview.py"""

import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "tests"))

from support.browser import Report, browser_page, plain_tensorboard  # noqa: E402

WIDTH = 1100

with tempfile.TemporaryDirectory() as runs:
    options = ["-o", Path(runs, "transformer"), "--nproc-per-node", "2"]
    command = [sys.executable, "-m", "autotune", "profile", *options, "examples/transformer.py"]
    subprocess.run(command, cwd=ROOT, check=True)
    with browser_page(WIDTH, 1400) as page, plain_tensorboard("--logdir", runs) as url:
        report = Report.of_tab(page, url)
        budget = report.root.locator("section", has_text="mean ms per step").bounding_box()
        clip = {"x": 0, "y": 0, "width": WIDTH, "height": budget["y"] + budget["height"] + 14}
        page.screenshot(path=Path(__file__).with_suffix(".png"), clip=clip)
